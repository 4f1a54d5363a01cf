"""What the engine sent before its pipe closed reaches the reader, whoever meets the end first."""

import socket

import pytest

from llama_serve.api.core import engine_client as link_module
from llama_serve.api.http.errors import EngineGoneError
from llama_serve.ipc.messages import Job, Output, Outputs, ToApiServer, ToEngine
from llama_serve.ipc.pipe import Pipe

STEPS = [Output(0, [token], 0, 0.1, None) for token in (7, 8, 9)]


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr("sys.setswitchinterval", lambda seconds: None)
    monkeypatch.setattr(link_module, "_READERS_BY_LINK", {})
    ours, theirs = socket.socketpair()
    pipe = Pipe(ours.detach(), ToApiServer)
    yield link_module.EngineLink(pipe), Pipe(theirs.detach(), ToEngine)
    pipe.close()


def send_steps_and_close(engine):
    for output in STEPS:
        engine.send(Outputs([output]))
    engine.close()


def read_to_the_end(link, handle, taken):
    with pytest.raises(EOFError):
        link.deliver_outputs()
    link.close()
    for _ in range(2):  # the Outputs, then the end
        taken += handle.take()[0]


def test_a_sender_that_meets_the_end_still_gets_its_outputs(ends):
    """It may have been sending other threads' messages, long after its own job went."""
    (link, engine), taken = ends, []
    send_steps_and_close(engine)
    with pytest.raises(EngineGoneError), link.submit([Job(0, [5], 9)]) as handle:
        read_to_the_end(link, handle, taken)
    assert taken == STEPS


def test_steps_gathered_for_lagging_readers_outlive_the_pipe(ends, monkeypatch):
    monkeypatch.setattr(link_module, "MAX_LAGGING_READERS", 0)
    (link, engine), taken = ends, []
    with pytest.raises(EngineGoneError), link.submit([Job(0, [5], 9)]) as handle:
        send_steps_and_close(engine)
        read_to_the_end(link, handle, taken)
    assert taken == STEPS
