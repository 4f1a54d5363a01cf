"""The side process as the facade starts it."""

import os
import socket
import subprocess
import sys

import pytest

from llama_serve.api.side_process import start_side_model
from llama_serve.errors import FatalError
from llama_serve.jobs import FromSide, Load, Pipe, Start
from llama_serve.settings import Settings


def test_it_ends_with_the_pipe_even_when_it_is_stuck(tmp_path):
    os.mkfifo(tmp_path / "config.json")  # Reading it never ends.
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "llama_serve.side", str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    pipe = Pipe(ours.detach(), FromSide)
    pipe.send(Start(Settings()))
    pipe.send(Load("stuck", str(tmp_path), "causal"))
    pipe.close()
    try:
        assert process.wait(60) == 0
    finally:
        process.kill()


def test_its_reason_for_not_starting_is_the_facades(tmp_path, capfd):
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    with pytest.raises(FatalError, match="does not know the architecture 'novel'"):
        start_side_model(Load("novel", str(tmp_path), "causal"), Settings(), pytest.fail)
    assert capfd.readouterr() == ("", "")
