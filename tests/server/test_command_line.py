import os
import shutil
import socket
import subprocess

import pytest
from torch.distributed.run import get_args_parser

from llama_serve.cli import parse_flags, usage
from llama_serve.errors import FatalError
from llama_serve.settings import Settings
from tests.server.harness import LLAMA_SERVE

FLAGS = [f"--{name}" for name in Settings.__struct_fields__]


def test_values_keep_their_types_however_they_are_spelt():
    words = ["--max-seq-len=512", "--top_p", "1", "--model", "1e5", "--api-key", "007"]
    assert parse_flags(words) == Settings(max_seq_len=512, top_p=1.0, model="1e5", api_key=("007",))


@pytest.mark.parametrize("keys", ["a,b", "[a, b]", '["a","b"]'])
def test_several_keys(keys):
    assert parse_flags(["--api_key", keys]).api_key == ("a", "b")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max_seq_length 5", "unknown flag --max_seq_length; did you mean --max_seq_len"),
        ("--port eighty", "bad --port"),
        ("--ranks 0", "bad --ranks"),
        ("--temperature nan", "bad --temperature"),
        ("--dtype int8", "bad --dtype.*bfloat16"),
        ("--api_key=", "bad --api_key"),
        ("--api_key --port 1", "--api_key needs a value"),
        ("--model", "--model needs a value"),
        ("--port 1 --port=2", "--port is given twice"),
        ("--model a --ckpt_dir b", "give one of them"),
        ("folder", "unexpected 'folder'"),
        ("-- --interactive", "unexpected '--'"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(FatalError, match=message):
        parse_flags(words.split())


@pytest.mark.parametrize("flag", FLAGS)
def test_every_flag_is_in_the_help_and_survives_torchruns_parser(flag):
    assert f"  {flag} " in usage()
    for words in ([flag, "1"], [flag.replace("_", "-") + "=1"]):
        parsed = get_args_parser().parse_args(["-m", "llama_serve", *words])
        assert parsed.training_script_args == words


def failure_of(*flags):
    command = [*LLAMA_SERVE, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_a_taken_port_fails_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"--port {port}: Address already in use" in failure_of(
            "--port", port, "--model", "x"
        )


def test_the_launchers_own_checks_give_one_line(tiny, tmp_path):
    assert "it is empty" in failure_of("--port", 0, "--model", tmp_path)
    assert "6 query heads" in failure_of("--port", 0, "--model", tiny, "--ranks", 7)


def test_a_failure_inside_the_ranks_gives_one_line_too(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    os.truncate(folder / "tokenizer.model", 100)
    assert "tokenizer.model" in failure_of("--port", 0, "--model", folder, "--ranks", 2)
