"""Processes that die, freeze or never come, and the restarts that follow."""

import os
import shutil

import psutil
import pytest

from llama_serve.launch import keeper
from tests.support.scripted_server import MESSAGES
from tests.support.servers import (
    ENDLESS,
    LLAMA_SERVE,
    Server,
    free_port,
    listening,
    serving,
    torchrun,
)
from tests.support.waiting import wait_until

KEYS = "key-in-the-config", "key-in-a-file"


def kill_in_mid_stream(server, process):
    with server.stream(**ENDLESS) as events:
        next(events)
        process.kill()
        assert list(events)[-1]["error"]["code"] == 503
    assert server.health() != 200


def answer(server):
    return server.complete(prompt=[5, 6], n_predict=6, ignore_eos=True)["tokens"]


@pytest.fixture
def config(tiny, tmp_path):
    """A config file that names one file of each kind."""
    (tmp_path / "keys").write_text(KEYS[1])
    (tmp_path / "chat.jinja").write_text("Asked: {{ messages[0].content }}")
    shutil.copy(tiny / "tokenizer.model", tmp_path)
    (tmp_path / "team.toml").write_text(
        f"""
        api_key = "{KEYS[0]}"
        api_key_file = "keys"
        [models.chat]
        model = "{tiny}"
        chat_template_file = "chat.jinja"
        tokenizer_path = "tokenizer.model"
        """
    )
    return tmp_path / "team.toml"


def restart_after_edits(server, config, victim):
    """Edit, empty or delete each file, then kill a rank. The server must come back the same."""

    def behaviour():
        prompt = server.http.post("/apply-template", json={"messages": MESSAGES}).json()["prompt"]
        assert prompt == "Asked: Hi"
        return answer(server), server.http.post("/tokenize", json={"content": prompt}).json()

    server.http.headers["Authorization"] = f"Bearer {KEYS[0]}"
    before = behaviour()
    config.write_text(config.read_text().replace("api_key", "# api_key"))
    config.with_name("keys").write_text("")
    config.with_name("chat.jinja").write_text("Other: {{ messages[0].content }}")
    config.with_name("tokenizer.model").unlink()
    kill_in_mid_stream(server, victim)
    server.wait_restarted()
    del server.http.headers["Authorization"]
    assert server.http.get("/v1/models").status_code == 401
    for key in KEYS:
        server.http.headers["Authorization"] = f"Bearer {key}"
        assert behaviour() == before
        for process in [*server.family, *keepers_of(server)]:
            assert key not in f"{process.cmdline()} {process.environ()} {server.log}"


def keepers_of(server):
    """The processes that hold the settings for this torchrun. They are not its descendants."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if keeper.__name__ in (words := process.info["cmdline"] or [])
        and words[-1] == str(server.process.pid)
    ]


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


def test_a_restart_uses_the_settings_and_files_of_the_first_start(config):
    with serving(LLAMA_SERVE, "--config", config, "--ranks", 2, "--max_restarts", 1) as server:
        restart_after_edits(server, config, server.ranks[1])
        assert "chat.jinja has changed since the start" in server.log


def test_plain_torchrun_restarts_the_ranks_which_listen_on_loopback(config):
    command = torchrun(2, "--standalone", "--max_restarts=1", forks=False)
    with serving(command, "--config", config) as server:
        restart_after_edits(server, config, server.ranks[1])
        assert "has died" in server.errors()[0]
        assert "torchrun has started the ranks again (1 of 1)" in server.log
        assert {each.ip for each in listening(*server.family)} == {"127.0.0.1"}
        assert all(rank.environ()["TORCHELASTIC_RESTART_COUNT"] == "1" for rank in server.ranks)
        assert len(keepers_of(server)) == 1
        server.process.kill()
        server.wait_gone()
        wait_until(lambda: not keepers_of(server))


def test_two_nodes_find_each_other_again(config):
    options = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    first, second = (torchrun(1, *options, "--max_restarts=1", f"--node_rank={n}") for n in (0, 1))
    with Server(second, "--config", config) as other, serving(first, "--config", config) as server:
        restart_after_edits(server, config, *other.process.children())


def test_torchrun_does_not_restart_with_other_settings_if_the_first_are_lost(tiny):
    with serving(torchrun(1, "--standalone", "--max_restarts=1"), "--model", tiny) as server:
        for process in [*keepers_of(server), *server.ranks]:
            process.kill()
        assert server.process.wait(60) == 1
        assert "without the first start's settings" in server.errors()[-1]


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
