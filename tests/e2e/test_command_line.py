import os
import re
import shutil
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from torch.distributed.run import get_args_parser

from llama_serve import cli
from llama_serve.cli import usage
from llama_serve.command_line import parse_flags
from llama_serve.config.cache_types import PARTS
from llama_serve.config.llama_cpp_flags import HUB_FILE, IGNORED, OURS, TOGGLES
from llama_serve.config.settings import FLAGS as NAMES
from llama_serve.config.settings import Settings
from llama_serve.engine.startup.discover import find_model
from llama_serve.engine.startup.placement import Ranks
from llama_serve.errors import FatalError
from tests.support.servers import LLAMA_SERVE, serving

FLAGS = [f"--{name}" for name in NAMES]


def test_values_keep_their_types_however_they_are_spelt():
    words = ["--max-seq-len=512", "--top_p", "1", "--model", "1e5", "--api-key", "007"]
    assert parse_flags(words) == Settings(max_seq_len=512, top_p=1.0, model="1e5", api_key=("007",))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--eager", {"eager": True}),
        ("--eager --port 1", {"eager": True, "port": 1}),
        ("--eager -ngl 9 -c 8", {"eager": True, "max_seq_len": 8}),
        ("--eager true", {"eager": True}),
        ("--eager false", {}),
        ("--share-cache --role infill", {"share_cache": True, "role": "infill"}),
        ("--log-dialogs --database a", {"log_dialogs": True, "database": "a"}),
        ("--aliases a,b-*", {"aliases": ("a", "b-*")}),
        ("--upstreams http://a,http://[::1]", {"upstreams": ("http://a", "http://[::1]")}),
        ('--chat-template-kwargs {"a":[false]}', {"chat_template_kwargs": {"a": [False]}}),
        ("--device cuda:1", {"device": "cuda:1"}),
        ("--device CUDA0,CUDA1", {}),
        ("--device none -dev Vulkan0", {}),
        ("--embeddings --pooling mean", {"role": "embedding", "pooling": "mean"}),
        ("--pooling mean --pooling cls", {"pooling": "cls"}),
        ("--reranking --embedding --pooling rank", {"role": "rerank"}),
        ("--draft-max 16", {"draft_tokens": 16}),
        ("--draft 4 --spec-draft-n-max 9000", {"draft_tokens": 256}),
        ("--draft-max 16 --spec-type none", {"draft_tokens": 0}),
        ("--spec-type none --spec-type ngram-mod", {}),
        ("--spec-type none --draft-tokens 5", {"draft_tokens": 5}),
        ("--draft --draft-max -1", {}),
        ("-md -devd CUDA0 -ctkd q8_0 --spec-ngram-size-n 8", {}),
        ("-md c.gguf --model-draft d.gguf", {"model_draft": "d.gguf"}),
        ("-hfd a/b:Q8_0", {"model_draft": "a/b:Q8_0"}),
        ("-md d.gguf -hfrd a/b", {"model_draft": "a/b:d.gguf"}),
        ("-C ff --cpu-strict 1 --repack --slot-save-path slots --log-verbose", {}),
        ("-hf a/b:Q4_K_M", {"model": "a/b:Q4_K_M"}),
        ("-hff big/c.gguf -hf a/b:Q8_0", {"model": "a/b:c.gguf"}),
    ],
)
def test_switches_and_flags_that_add_up(words, expected):
    parsed = get_args_parser().parse_args(["-m", "llama_serve", *words.split()])
    assert parse_flags(parsed.training_script_args) == Settings(**expected)


def test_check_gets_its_own_flags_and_gives_the_exit_status(monkeypatch):
    monkeypatch.setattr("llama_serve.check.main", lambda words: 3 if words == ["--help"] else 0)
    monkeypatch.setattr("sys.argv", ["llama-serve", "check", "--help"])
    monkeypatch.setattr("llama_serve.logs.start_log", lambda: None)
    with pytest.raises(SystemExit, match="3"):
        cli.main()
    assert "llama-serve check" in usage()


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
        ("-c 8 --max_seq_len 9", "--max_seq_len is given twice"),
        ("-m", "--model needs a value"),
        ("-np many", "bad --max_batch_size"),
        ("--control-vector a.gguf", "unknown flag --control-vector"),
        ("--lora", "--lora needs a value"),
        ("--lora a,", "bad --lora"),
        ("--lora-scaled a.gguf", "bad --lora_scaled: a.gguf is not ADAPTER:SCALE"),
        ("--lora a --upstreams http://a", "--lora has no effect beside --upstreams"),
        ("--reasoning-format none", "unknown flag --reasoning-format"),
        ("--device gpu", "bad --device"),
        ("--pooling none", "bad --pooling"),
        ("--tables a", "unknown flag --tables"),
        ("--chat_template_kwargs {a:1}", "bad --chat_template_kwargs.*JSON"),
        ("--chat_template_kwargs []", "bad --chat_template_kwargs"),
        ("--register http://a", "--register needs --registration_secret"),
        ("--eager maybe", "bad --eager"),
        ("--eager --eager", "--eager is given twice"),
        ("--memory_fraction 90", "bad --memory_fraction"),
        ("--draft_tokens -1", "bad --draft_tokens"),
        ("--quantize q4", "bad --quantize.*int4"),
        ("-hff a.gguf", "--hf-file needs .* --hf-repo"),
        ("-hf a/b -hff", "--hf-file needs the name"),
        ("--config ~nobody-here/a", "bad --config.*no user"),
        ("--model ~nobody-here/a", "bad --model.*no user"),
        ("--database sqlite:///~nobody-here/a", "bad --database.*no user"),
        ("-x", "unknown flag -x"),
        ("folder", "unexpected 'folder'"),
        ("-- --interactive", "unexpected '--'"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(FatalError, match=message):
        parse_flags(words.split())


def test_a_llama_server_command_line(caplog):
    caplog.set_level("INFO", "llama_serve")
    line = "-hf org/my_model -ngl 99 -c 4096 -fa --jinja -np 2 -t -1 -n -1 --temp 0.6 --top-k 20"
    line += " -fa on --alias coder --api-key k --chat-template chatml --cache-reuse=256 --port 8012"
    line += " --seed -1 --reasoning-format deepseek"
    assert parse_flags(line.split()) == Settings(
        model="org/my_model",
        max_seq_len=4096,
        max_batch_size=2,
        temperature=0.6,
        top_k=20,
        alias="coder",
        api_key=("k",),
        chat_template="chatml",
        port=8012,
    )
    (message,) = caplog.messages
    assert message.endswith("-ngl -fa --jinja -fa --cache-reuse --seed --reasoning-format")


def test_the_help_has_every_flag_under_a_topic():
    _, topics = usage().split("\n\nThe model:\n")
    assert {*FLAGS, *OURS} <= set(re.findall(r"-[\w-]+", topics))
    assert re.search(r"\nNetwork:\n(  .*\n)*  --port ", topics)
    assert max(map(len, usage().splitlines())) <= 100


@pytest.mark.parametrize(
    ("flag", "opening"),
    [("--help", "usage: "), ("--version", f"llama-serve {version('llama-serve')}\n")],
)
def test_help_and_version_import_nothing_slow(flag, opening):
    command = [sys.executable, "-X", "importtime", "-m", "llama_serve", flag]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(opening)
    imported = set(re.findall(r"\| +(\w+)\n", result.stderr))
    assert imported & {"msgspec", "torch", "numpy", "flask", "sqlalchemy"} == {"msgspec"}


# torchrun takes --numa for its own --numa-binding, as the manual says.
@pytest.mark.parametrize(
    "flag", [*FLAGS, *OURS, *HUB_FILE, *PARTS, *TOGGLES, *sorted(IGNORED - {"--numa"})]
)
def test_every_flag_survives_torchruns_parser(flag):
    for words in ([flag, "1"], [flag.replace("_", "-") + "=1"]):
        parsed = get_args_parser().parse_args(["-m", "llama_serve", *words])
        assert parsed.training_script_args == words


def test_llama_servers_environment_names_the_model_and_closes_the_server(tiny, tmp_path):
    (tmp_path / "keys").write_text("from-the-file\n")
    variables = {
        "LLAMA_API_KEY": "from-the-variable",
        "LLAMA_ARG_API_KEY_FILE": str(tmp_path / "keys"),
        "LLAMA_ARG_MODEL": str(tiny),
        "LLAMA_ARG_ALIAS": "mine",
        "LLAMA_ARG_N_GPU_LAYERS": "99",
    }
    with serving(LLAMA_SERVE, env=os.environ | variables) as server:
        assert server.http.get("/v1/models").status_code == 401
        for key in ("from-the-variable", "from-the-file"):
            listed = server.http.get("/v1/models", headers={"Authorization": f"Bearer {key}"})
            assert listed.json()["data"][0]["id"] == "mine"
        assert sorted(re.findall(r"LLAMA_\w+", server.log)) == sorted(variables)
        assert "from-the" not in server.log


def failure_of(*flags):
    command = [*LLAMA_SERVE, *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    first, *steps, last = result.stderr.splitlines()
    assert first.endswith(" is starting") and last.startswith("llama-serve: error: ")
    assert all(re.match("llama-serve: (?!error)", line) for line in steps)
    assert len(set(steps)) == len(steps)
    return last


def test_a_taken_port_fails_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"--port {port}: Address already in use" in failure_of(
            "--port", port, "--model", "x"
        )


def test_a_model_that_cannot_be_looked_for_is_named():
    """As in a folder that is closed to us, which root cannot test."""
    with pytest.raises(FatalError, match=r"^cannot read x+: File name too long"):
        find_model(Settings(model="x" * 300), Ranks(1, 1))


def test_the_launchers_own_checks_give_one_line(tiny, tmp_path):
    assert "it is empty" in failure_of("--port", 0, "--model", tmp_path)
    assert "6 query heads" in failure_of("--port", 0, "--model", tiny, "--ranks", 7)


def test_a_failure_inside_the_ranks_gives_one_line_too(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    os.truncate(folder / "tokenizer.model", 100)
    flags = "--port", 0, "--ranks", 2, "--max_restarts", 2  # A failed start is not tried again.
    assert "tokenizer.model" in failure_of("--model", folder, *flags)
