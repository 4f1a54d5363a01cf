"""Idling, stopping and failing, against real processes."""

import os
import signal
from contextlib import ExitStack

import pytest

from tests.server.harness import (
    ENDLESS,
    LLAMA_SERVE,
    Server,
    free_port,
    serving,
    torchrun,
    wait_until,
)


def test_idle_ranks_outlast_the_collective_timeout_and_use_no_processor(tiny):
    flags = ["--model", tiny, "--ranks", 2, "--collective_timeout", 5]
    with serving(["nohup", *LLAMA_SERVE], *flags) as server:
        server.process.send_signal(signal.SIGHUP)
        before = server.complete(prompt=[5], n_predict=4)["tokens"]
        assert max(server.cpu_shares(20)) < 0.02
        assert server.complete(prompt=[5], n_predict=4)["tokens"] == before
        server.process.terminate()
        assert server.wait_gone() == 0
        assert all(line.startswith("llama-serve: ") for line in server.log.splitlines())
        assert server.errors() == []


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_no_rank_outlives_torchrun(tiny, number, is_busy):
    with serving(torchrun(2), "--model", tiny) as server, ExitStack() as stack:
        if is_busy:
            next(events := stack.enter_context(server.stream(**ENDLESS)))
        server.process.send_signal(number)
        if is_busy:
            assert list(events)[-1]["error"]["code"] == 503
        server.wait_gone(10)
        assert server.errors() == []


def test_a_signal_while_loading_stops_everything(tiny):
    with Server(LLAMA_SERVE, "--model", tiny, "--ranks", 2) as server:
        wait_until(lambda: server.health() == 503, 60)
        server.family = server.process.children(recursive=True)
        server.process.send_signal(signal.SIGINT)
        assert server.wait_gone() == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_dead_rank_fails_the_stream_and_the_server(tiny, backend):
    with serving(LLAMA_SERVE, "--model", tiny, "--ranks", 2, "--backend", backend) as server:
        with server.stream(**ENDLESS) as events:
            next(events)
            server.ranks[1].kill()
            assert list(events)[-1]["error"]["code"] == 503
        assert server.health() != 200
        assert server.wait_gone() == 1
        assert server.errors() == ["rank 1 was killed by SIGKILL; was memory short?"]
        assert "Traceback" not in server.log


def test_a_dead_facade_takes_the_ranks_with_it(tiny):
    with serving(LLAMA_SERVE, "--model", tiny, "--ranks", 2) as server:
        server.facade.kill()
        assert server.wait_gone() == 1
        assert server.errors() == ["the HTTP process has died"]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_frozen_rank_fails_the_request_soon_after_the_timeout(tiny, backend):
    flags = ["--model", tiny, "--ranks", 2, "--backend", backend, "--collective_timeout", 3]
    with serving(LLAMA_SERVE, *flags) as server:
        server.http.timeout = 3 + 5
        with server.stream(**ENDLESS) as events:
            next(events)
            server.ranks[1].suspend()
            assert list(events)[-1]["error"]["code"] == 503
        server.ranks[1].resume()
        assert server.wait_gone() == 1
        assert "answer" in server.errors()[0]


def test_a_rank_whose_peers_never_come_exits_with_a_hint(tiny):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    env = os.environ | place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with Server(LLAMA_SERVE, "--model", tiny, "--startup_timeout", 2, env=env) as server:
        assert server.process.wait(60) == 1
        assert "GLOO_SOCKET_IFNAME" in server.errors()[0]
