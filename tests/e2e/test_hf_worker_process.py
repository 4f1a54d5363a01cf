"""The transformers worker, started as the API server starts it."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from llama_serve.api.core.engine_client import MIN_SWITCH_S, EngineLink
from llama_serve.api.core.worker_client import start_worker_model
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import FromWorker, Job, Load, Outputs, Start, ToWorker
from llama_serve.ipc.pipe import Pipe
from tests.support.servers import LLAMA_SERVE, Server
from tests.support.waiting import wait_until


def test_it_ends_with_the_pipe_even_when_it_is_stuck(tmp_path):
    os.mkfifo(tmp_path / "config.json")  # Reading it never ends.
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "llama_serve.hf_worker", str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    pipe = Pipe(ours.detach(), FromWorker)
    pipe.send(Start(Settings()))
    pipe.send(Load("stuck", str(tmp_path), "causal"))
    pipe.close()
    try:
        assert process.wait(60) == 0
    finally:
        process.kill()


def test_a_server_that_is_stopped_does_not_wait_for_the_model_to_load(tmp_path):
    def has_started():
        server.family = server.process.children(recursive=True)
        with suppress(psutil.NoSuchProcess):
            return any("llama_serve.hf_worker" in process.cmdline() for process in server.family)

    (tmp_path / "config.json").write_text('{"model_type": "bert", "architectures": ["BertModel"]}')
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.Transformer"}]')
    os.mkfifo(tmp_path / "sentence_bert_config.json")  # Only the worker reads it.
    with Server(LLAMA_SERVE, "--model", tmp_path) as server:
        wait_until(has_started, 120)
        server.process.terminate()
        assert (server.wait_gone(30), server.errors()) == (0, [])
        assert all(line.startswith("llama-serve: ") for line in server.log.splitlines())


def test_a_large_batch_is_one_reader_to_the_interpreter(monkeypatch):
    intervals, (ours, theirs) = [], socket.socketpair()
    monkeypatch.setattr(sys, "setswitchinterval", intervals.append)
    monkeypatch.setattr("llama_serve.api.core.engine_client._READERS_BY_LINK", {})
    link, side = EngineLink(Pipe(ours.detach(), FromWorker)), Pipe(theirs.detach(), ToWorker)
    with link.submit([Job(0, [5], 0)] * 20), pytest.raises(EOFError):
        side.send(Outputs([]))
        side.close()
        link.deliver_outputs()
    assert intervals == [MIN_SWITCH_S]


def test_its_reason_for_not_starting_is_the_facades(tmp_path, capfd):
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    with pytest.raises(FatalError, match="does not know the architecture 'novel'"):
        start_worker_model(Load("novel", str(tmp_path), "causal"), Settings(), pytest.fail, bool)
    assert capfd.readouterr() == ("", "")
