"""The API server's end of the pipe to a vision tower. A tower that has died starts again."""

import itertools
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from llama_serve.api.core.engine_client import POLL_S
from llama_serve.api.core.worker_process import WorkerProcess
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.ipc.images import (
    Encode,
    FromTower,
    ImageAnswer,
    Layout,
    Measure,
    Refusal,
    TowerReady,
)
from llama_serve.ipc.messages import Cancel, Load, Rows

Check = Callable[[], None]  # It is called during a wait, and raises to give up.

log = logging.getLogger(__name__)


class Tower:
    """The constructor raises FatalError if the tower cannot load. Any thread may ask it."""

    def __init__(self, load: Load, settings: Settings, is_abandoned: Callable[[], bool]) -> None:
        self._load, self._settings = load, settings
        self._session = _Session(load, settings, is_abandoned)
        self.ready = self._session.ready
        self._is_closed = False
        self._restart_lock = threading.Lock()

    def measure(self, data: bytes, check: Check) -> Layout | Refusal:
        result = self._ask(Measure, data, check)
        assert not isinstance(result, Rows)
        return result

    def encode(self, data: bytes, check: Check) -> Rows | Refusal:
        result = self._ask(Encode, data, check)
        assert not isinstance(result, Layout)
        return result

    def close(self) -> None:
        """End the worker, and wait until its memory is free."""
        self._is_closed = True
        with self._restart_lock:
            self._session.close()

    def _ask(
        self, kind: type[Measure | Encode], data: bytes, check: Check
    ) -> Layout | Rows | Refusal:
        try:
            with self._restart_lock:
                if self._session.failure and not self._is_closed:
                    self._session = _Session(self._load, self._settings, lambda: self._is_closed)
        except FatalError as error:
            log.error("error: cannot start the vision tower of %s: %s", self._load.name, error)
            return Refusal("cannot be encoded: the vision tower fails to start", "server")
        return self._session.ask(kind, data, check)


class _Session:
    """One worker process, from its start to its death."""

    def __init__(self, load: Load, settings: Settings, is_abandoned: Callable[[], bool]) -> None:
        self._worker = WorkerProcess(f"the vision tower of {load.name}", FromTower)
        with self._worker.loading(load, settings):
            self.ready = self._worker.expect(TowerReady, is_abandoned)
        self.failure = ""
        self._is_closed = False
        self._ids = itertools.count()
        self._inboxes: dict[int, SimpleQueue[ImageAnswer]] = {}  # by the question's id
        self._delivery = threading.Thread(target=self._deliver, name="tower", daemon=True)
        self._delivery.start()

    def ask(
        self, kind: type[Measure | Encode], data: bytes, check: Check
    ) -> Layout | Rows | Refusal:
        question = kind(next(self._ids), data)
        inbox = self._inboxes[question.id] = SimpleQueue()
        try:
            self._send(question)
            while not self.failure:
                with suppress(Empty):
                    return inbox.get(timeout=POLL_S).result
                check()
            return Refusal(f"cannot be encoded: {self.failure}", "server")
        except BaseException:
            self._send(Cancel(question.id))
            raise
        finally:
            del self._inboxes[question.id]

    def close(self) -> None:
        self._is_closed = True
        self._worker.kill()
        self._delivery.join()

    def _send(self, message: Measure | Encode | Cancel) -> None:
        with suppress(EOFError):  # `_deliver` reports the death.
            self._worker.pipe.send(message)

    def _deliver(self) -> None:
        with suppress(EOFError):
            while True:
                answer = self._worker.pipe.receive()
                if inbox := self._inboxes.get(answer.id):
                    inbox.put(answer)
        self.failure = self._worker.wait()
        if not self._is_closed:
            log.error("error: %s; the next image starts it again", self.failure)
