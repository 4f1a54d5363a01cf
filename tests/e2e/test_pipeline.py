"""Stages and several decoders in real servers, on loopback."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from llama_serve.command_line import parse_flags
from llama_serve.errors import FatalError
from llama_serve.launch.launcher import launch
from tests.support import models
from tests.support.ports import free_port
from tests.support.servers import ENDLESS, LLAMA_SERVE, Server, serving, torchrun

PROMPTS = [[5 + (i * step) % 600 for i in range(40 * step)] for step in (1, 2, 7)]


def nodes(*sizes):
    options = [f"--nnodes={len(sizes)}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [torchrun(size, *options, f"--node_rank={node}") for node, size in enumerate(sizes)]


def test_two_models_on_unequal_nodes_serve_idle_and_stop(families, tmp_path):
    """Stage 0 lies on one node, and shares memory. Stage 1 has a rank on each."""
    folders = {"one": families["llama2"], "other": families["qwen3"]}
    config = tmp_path / "team.toml"
    config.write_text(
        f"[models.one]\nmodel = '{folders['one']}'\nkv_cache_tokens = 320\n"
        f"[models.other]\nmodel = '{folders['other']}'\nmax_seq_len = 512\n"
    )
    flags = [
        "--config",
        config,
        "--pipeline",
        2,
        "--collective_timeout",
        5,
        "--shutdown_timeout",
        0,
    ]
    first, second = nodes(3, 1)
    with Server(second, *flags) as other, serving(first, *flags) as server:
        assert "one    chat: 4 ranks in 2 stages, cpu back end, float32, context 320" in server.log
        assert (server.log.count("through gloo"), other.log.count("through gloo")) == (2, 2)
        assert "rank 3 needs" in other.log
        assert max(server.cpu_shares(6)) < 0.02  # and longer than the timeout

        def ask(case):
            return server.complete(model=case[0], prompt=case[1], n_predict=6, ignore_eos=True)

        cases = [(name, prompt) for name in folders for prompt in PROMPTS]
        with ThreadPoolExecutor(len(cases)) as pool:
            for (name, prompt), reply in zip(cases, pool.map(ask, cases), strict=True):
                assert reply["tokens"] == models.oracle_greedy(folders[name], prompt, 6)

        with server.stream(**ENDLESS, model="other") as events:
            next(events)
            server.ranks[0].terminate()
            list(events)
        assert (server.wait_gone(30), other.process.wait(30)) == (0, 0)
        assert server.errors() == other.errors() == []


@pytest.mark.parametrize(
    ("number", "error"),
    [
        (signal.SIGKILL, "rank 1 was killed by SIGKILL"),
        (signal.SIGSTOP, "rank 1, in stage 1, has died or is not answering"),
    ],
    ids=["dead", "frozen"],
)
def test_a_lost_stage_fails_the_streams_and_the_server(tiny, number, error):
    flags = ["--model", tiny, "--pipeline", 2, "--collective_timeout", 3]
    with serving(LLAMA_SERVE, *flags) as server, ExitStack() as stack:
        server.http.timeout = 3 + 5
        streams = [stack.enter_context(server.stream(**ENDLESS)) for _ in range(2)]
        server.ranks[1].send_signal(number)
        assert [list(events)[-1]["error"]["code"] for events in streams] == [503, 503]
        if number == signal.SIGSTOP:
            server.ranks[1].resume()
        assert server.wait_gone() == 1
        (line,) = server.errors()
        assert line.startswith(error)
        assert "Traceback" not in server.log


def test_nodes_with_different_models_say_so(families):
    first, second = nodes(1, 1)
    with (
        Server(first, "--model", families["llama2"]) as server,
        Server(second, "--model", families["qwen3"]) as other,
    ):
        for node in (server, other):
            assert node.process.wait(120) == 1
            assert "ranks 0 and 1 differ in the model's files" in node.errors()[0]


@pytest.mark.parametrize(
    ("flags", "table", "message"),
    [
        ("--ranks 3 --pipeline 2", "", r"^3 rank\(s\) cannot form --pipeline 2 stages"),
        ("--pipeline 4", "", "^model good: --pipeline 4 has more stages than the model's 3 layers"),
        ("--ranks 14 --pipeline 2", "", "^model good: 7 ranks outnumber"),
        ("", "model = 'nowhere'", "^model bad: nowhere is not a folder"),
        ("", "model = '{tiny}'\ndevice = 'cuda:0'", "^model bad: --device cuda:0 is for"),
    ],
)
def test_the_launcher_refuses_what_cannot_run(tiny, tmp_path, flags, table, message):
    config = tmp_path / "team.toml"
    bad = table and f"[models.bad]\n{table.format(tiny=tiny)}"
    config.write_text(f"port = 0\n[models.good]\nmodel = '{tiny}'\n{bad}")
    words = ["--config", str(config), *flags.split()]
    # The launcher sets variables for its ranks, which later tests' servers must not inherit.
    with mock.patch.dict(os.environ), pytest.raises(FatalError, match=message):
        launch(parse_flags(words), words)
