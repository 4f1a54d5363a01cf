"""A thread that ends this rank when its main thread cannot, being stuck in native code."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GRACE_S = 5.0  # for rank 0 to lead an orderly shutdown
POLL_S = 0.2


class Watchdog:
    """Turns a stop signal, or torchrun's death, into `stopping`, and enforces deadlines.

    `end(None)` must exit quietly, and `end(reason)` as a failure.
    """

    def __init__(self, end: Callable[[str | None], NoReturn]) -> None:
        self.stopping = False
        self.grace_s = 0.0  # Until it serves, a rank has nothing to finish.
        self._end = end
        self._deadline: tuple[float, str] | None = None  # seconds allowed, and the reason
        self._started_at = 0.0
        self._parent = os.getppid()
        # Python runs handlers on the main thread only, but writes to this pipe from any.
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def deadline(self, timeout_s: float, reason: str) -> Iterator[None]:
        self.renew()
        self._deadline = (timeout_s, reason)
        try:
            yield
        finally:
            self._deadline = None

    def renew(self) -> None:
        """Work is advancing, so the deadline starts again."""
        self._started_at = time.monotonic()

    def _watch(self) -> NoReturn:
        while (
            os.getppid() == self._parent and not select.select([self._signals], [], [], POLL_S)[0]
        ):
            if (deadline := self._deadline) and time.monotonic() - self._started_at > deadline[0]:
                self._end(deadline[1])
        self.stopping = True
        time.sleep(self.grace_s)
        reason = f"told to stop, but rank 0 did not lead a shutdown within {self.grace_s:g} s"
        self._end(reason if self.grace_s else None)
