"""Processes that die, freeze or never come, and the restarts that follow."""

import os

import pytest

from tests.support.servers import (
    ENDLESS,
    LLAMA_SERVE,
    Server,
    free_port,
    listening,
    serving,
    torchrun,
)


def kill_in_mid_stream(server, process):
    with server.stream(**ENDLESS) as events:
        next(events)
        process.kill()
        assert list(events)[-1]["error"]["code"] == 503
    assert server.health() != 200


def answer(server):
    return server.complete(prompt=[5, 6], n_predict=6, ignore_eos=True)["tokens"]


def test_a_dead_rank_fails_the_stream_and_the_server(tiny):
    with serving(LLAMA_SERVE, "--model", tiny, "--ranks", 2, "--backend", "reference") as server:
        kill_in_mid_stream(server, server.ranks[1])
        assert server.wait_gone() == 1
        assert server.errors() == ["rank 1 was killed by SIGKILL; was memory short?"]
        assert "Traceback" not in server.log


def test_the_service_comes_back_on_its_port_until_the_restarts_are_spent(tiny):
    flags = ["--model", tiny, "--ranks", 2, "--backend", "cpu", "--max_restarts", 2]
    with serving(LLAMA_SERVE, *flags, port=0) as server:
        before = answer(server)
        for rank in (1, 0):
            kill_in_mid_stream(server, server.ranks[rank])
            assert answer(server.wait_restarted()) == before
        server.api_server.kill()
        assert server.wait_gone() == 1
        assert server.errors() == [
            "rank 1 was killed by SIGKILL; was memory short?",
            "rank 0 was killed by SIGKILL; was memory short?",
            "the HTTP process has died",
        ]
        assert "starting the ranks again (2 of 2)" in server.log
        assert "Traceback" not in server.log


def test_plain_torchrun_restarts_the_ranks_which_listen_on_loopback(tiny):
    command = torchrun(2, "--standalone", "--max_restarts=1", forks=False)
    with serving(command, "--model", tiny) as server:
        before = answer(server)
        kill_in_mid_stream(server, server.ranks[1])
        assert answer(server.wait_restarted()) == before
        assert "has died" in server.errors()[0]
        assert "torchrun has started the ranks again (1 of 1)" in server.log
        assert {each.ip for each in listening(*server.family)} == {"127.0.0.1"}
        assert all(rank.environ()["TORCHELASTIC_RESTART_COUNT"] == "1" for rank in server.ranks)


def test_two_nodes_find_each_other_again(tiny):
    options = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    first, second = (torchrun(1, *options, "--max_restarts=1", f"--node_rank={n}") for n in (0, 1))
    with Server(second, "--model", tiny) as other, serving(first, "--model", tiny) as server:
        before = answer(server)
        kill_in_mid_stream(server, *other.process.children())
        assert answer(server.wait_restarted()) == before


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


@pytest.mark.parametrize(
    ("flags", "hint"),
    [("--startup_timeout 2", "GLOO_SOCKET_IFNAME"), ("--max_restarts 1", "to it, before -m")],
    ids=["its peers never come", "nobody would restart it"],
)
def test_a_rank_that_cannot_work_exits_with_a_hint(tiny, flags, hint):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    env = os.environ | place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with Server(LLAMA_SERVE, "--model", tiny, *flags.split(), env=env) as server:
        assert server.process.wait(60) == 1
        assert hint in server.errors()[0]
