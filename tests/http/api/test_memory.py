"""Requests must leave nothing behind in the API server, nor in its threads."""

import queue
import threading
from types import SimpleNamespace

import flask
import psutil
import pytest

from llama_serve.api.http import body
from llama_serve.api.http.waitress import ThreadPool
from llama_serve.errors import InputError
from tests.support.waiting import PATIENCE_S


def test_one_client_does_not_grow_every_threads_memory(new_server):
    """Threads that take turns gain about 13 MiB here."""
    server = new_server().start()
    process = psutil.Process(server.process.pid)

    def memory_after(num_requests):
        for _ in range(num_requests):
            server.post("/v1/chat/completions").raise_for_status()
        return process.memory_info().rss

    before = memory_after(20)
    assert memory_after(500) - before < 5 * 2**20


def test_a_body_that_is_too_deep_never_reaches_a_parser(monkeypatch):
    """Its thread would keep the 300 KiB of stack that the parser touches."""
    monkeypatch.setattr(body, "parse_json", lambda _: pytest.fail("it was parsed"))
    request = flask.Flask(__name__).test_request_context(data=b"[" * 5000)
    with request, pytest.raises(InputError, match="nested too deeply"):
        body.read_body()


def test_tasks_beyond_the_threads_wait_in_order_and_outlive_a_failure(caplog):
    threads, may_fail, done = ThreadPool(1), threading.Event(), queue.Queue()

    def fail():
        may_fail.wait()
        raise SystemExit

    threads.add_task(SimpleNamespace(service=fail))
    for number in range(3):
        threads.add_task(SimpleNamespace(service=lambda number=number: done.put(number)))
    may_fail.set()
    assert [done.get(timeout=PATIENCE_S) for _ in range(3)] == [0, 1, 2]
    assert "a request failed" in caplog.text
