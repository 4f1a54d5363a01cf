"""The API server's part in a gentle stop. Once it has said Drained, it may be killed."""

import json
import queue
import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from llama_serve.ipc.messages import Drain, Drained
from tests.http.accounts.team import ROUTES, WORDS, Person, objects
from tests.support.scripted_server import END, Server
from tests.support.waiting import PATIENCE_S, wait_until


@pytest.fixture
def new_server():
    with ExitStack() as stack:

        def make(**settings):
            server = Server(**settings)
            stack.callback(server.process.communicate)
            stack.callback(server.process.kill)
            return server.start()

        yield make


def kill_once_drained(server):
    assert server.answers.get(timeout=PATIENCE_S) == Drained()
    server.process.kill()


def test_what_outlasts_the_timeout_is_charged_and_gets_its_dialects_error(new_server, tmp_path):
    ann = Person(f"sqlite:///{tmp_path}/team.db")
    server = new_server(database=ann.url, role="infill", shutdown_timeout=0.2)
    connections, jobs = [], []
    for route, body in ROUTES.items():
        connections.append(HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_S))
        connections[-1].request("POST", route, json.dumps(body | {"stream": True}), ann.headers)
        jobs.append(server.next_job())
        server.emit(jobs[-1], WORDS[:3])
    server.pipe.send(Drain())
    kill_once_drained(server)

    assert ann.charged() == (sum(len(job.prompt) for job in jobs), 3 * len(jobs))
    for connection in connections:
        with closing(connection):
            last = objects(connection.getresponse().read().decode())[-1]
        assert "shutting down" in str(last.get("response", last)["error"])


def test_a_slow_reader_gets_the_last_bytes_of_a_finished_reply(new_server, encode):
    server = new_server(shutdown_timeout=600)
    with closing(server.begin("/completion")) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        job = server.next_job()
        server.pipe.send(Drain())
        wait_until(lambda: server.http.get("/health").status_code == 503)
        [token], count = encode("=" * 64), 100_000  # more than the sockets hold
        server.emit(job, [*[token] * count, END], "stop")
        response = connection.getresponse()
        with pytest.raises(queue.Empty):
            server.answers.get(timeout=2.5)  # longer than a farewell
        assert json.load(response)["content"] == "=" * 64 * count
    kill_once_drained(server)
