"""The threads that answer requests. The one that has rested least goes next.

A thread keeps the stack that it has touched, and glibc keeps up to 240 KiB of freed memory for it.
waitress's own threads take turns, so a few clients would in time fatten hundreds of them.
"""

import logging
import threading
from collections import deque
from queue import SimpleQueue
from typing import NoReturn, Protocol

log = logging.getLogger("waitress")  # whose tracebacks are shown without their messages


class Task(Protocol):
    def service(self) -> None: ...


class Threads:
    """In place of waitress's task dispatcher."""

    def __init__(self, num_threads: int) -> None:
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[Task]] = []  # inboxes, the longest idle first
        self._waiting: deque[Task] = deque()  # only while no thread is idle
        # All at once: starting one waits for the interpreter, which takes long beside busy streams.
        for number in range(num_threads):
            threading.Thread(target=self._work, name=f"request-{number}", daemon=True).start()

    def add_task(self, task: Task) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
            else:
                self._waiting.append(task)

    def _work(self) -> NoReturn:
        inbox: SimpleQueue[Task] = SimpleQueue()
        while True:
            with self._lock:
                if self._waiting:
                    inbox.put(self._waiting.popleft())
                else:
                    self._idle.append(inbox)
            try:
                inbox.get().service()
            except BaseException:  # No other thread would take this one's place.
                log.exception("a request failed")
