"""A thread that ends this rank even while the main thread is stuck in native code."""

import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# torchrun forwards a second Ctrl-C as SIGTERM. The same signal twice is no request to hurry,
# because systemd signals both torchrun and the ranks.
SECOND_CTRL_C = bytes([signal.SIGINT, signal.SIGTERM])
GRACE_S = 4.0  # after --shutdown_timeout, for rank 0 to lead an orderly shutdown
POLL_S = 0.2


class Watchdog:
    """Acts on stop signals and on torchrun's death, and enforces deadlines.

    `end(None)` must exit quietly, and `end(reason)` as a failure.
    """

    def __init__(self, end: Callable[[str | None], NoReturn], drain_s: float = 0) -> None:
        self.is_serving = False  # While False, a stop signal ends the rank at once.
        self.drain: Callable[[], None] = lambda: None  # begins a graceful shutdown
        self.hurried = False  # True: stop at once, without waiting for requests
        self._end = end
        self._drain_s = drain_s
        self._deadline: tuple[float, str] | None = None  # seconds allowed, and the reason
        self._started_at = 0.0
        self._parent = os.getppid()
        self._heard = b""  # the numbers of the signals received, in order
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

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Lift the deadline, for a wait on other ranks that have one of their own."""
        deadline, self._deadline = self._deadline, None
        try:
            yield
        finally:
            self.renew()
            self._deadline = deadline

    def renew(self) -> None:
        """Restart the deadline's clock, because work is advancing."""
        self._started_at = time.monotonic()

    def _watch(self) -> NoReturn:
        self._wait(math.inf, until=lambda: bool(self._heard) or self._must_hurry())
        if not self.is_serving:
            self._end(None)
        if not self._must_hurry():
            threading.Thread(target=self.drain, daemon=True).start()  # `drain` may block.
        self._wait(self._drain_s, until=self._must_hurry)
        self.hurried = self._must_hurry()
        time.sleep(GRACE_S)
        self._end("told to stop, but rank 0 did not lead a shutdown in time")

    def _must_hurry(self) -> bool:
        return os.getppid() != self._parent or SECOND_CTRL_C in self._heard

    def _wait(self, timeout_s: float, until: Callable[[], bool]) -> None:
        ends_at = time.monotonic() + timeout_s
        while not until() and time.monotonic() < ends_at:
            if select.select([self._signals], [], [], POLL_S)[0]:
                self._heard += os.read(self._signals, 64)
            if (deadline := self._deadline) and time.monotonic() - self._started_at > deadline[0]:
                self._end(deadline[1])
