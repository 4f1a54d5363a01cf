"""A transformers worker's process: starting it, reading its first answers, and why it has ended."""

import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from llama_serve.api.core.engine_client import POLL_S
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, LoadError
from llama_serve.ipc.messages import Failed, Load, Start
from llama_serve.ipc.pipe import Pipe

_Answer = TypeVar("_Answer")


class WorkerProcess:
    """It exits when its pipe closes. `what` names its model in errors."""

    def __init__(self, what: str, incoming: Any) -> None:
        self._what = what
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", "llama_serve.hf_worker", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self.pipe: Pipe[Any] = Pipe(ours.detach(), incoming)

    @contextmanager
    def loading(self, load: Load, settings: Settings) -> Iterator[None]:
        """Have the worker load. If the block fails, the worker ends and its memory is free."""
        try:
            self.pipe.send(Start(settings))
            self.pipe.send(load)
            yield
        except EOFError:
            cause = self.wait()
            raise LoadError(cause, self._process.returncode == -signal.SIGKILL) from None
        except BaseException:
            self.kill()
            self.wait()
            raise

    def expect(self, kind: type[_Answer], is_abandoned: Callable[[], bool]) -> _Answer:
        """Wait for the next answer of a load, which may take minutes."""
        while not self.pipe.poll(POLL_S):
            if is_abandoned():
                raise FatalError("it was stopped while it loaded")
        answer = self.pipe.receive()
        if isinstance(answer, Failed):
            raise LoadError(answer.reason, answer.lacks_room)
        assert isinstance(answer, kind)
        return answer

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> str:
        """Close the pipe, wait for the process to exit, and return how it did."""
        self.pipe.close()
        if (status := self._process.wait()) >= 0:
            return f"the process that runs {self._what} has ended with status {status}"
        hint = "; was memory short?" if status == -signal.SIGKILL else ""
        name = signal.Signals(-status).name
        return f"the process that runs {self._what} was killed by {name}{hint}"
