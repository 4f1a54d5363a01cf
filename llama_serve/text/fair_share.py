"""Shares the tokenizer, the templates and the grammar checkers among the owners of requests."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

POLL_S = 0.1
LONG_WORK_CHARS = 50_000
CHARS_PER_ITEM = 200  # Handling a message or an input takes about as long as this much text.


class Requester(NamedTuple):
    owner: str = ""  # a key, or without keys a client's address
    check: Callable[[], None] = lambda: None  # Raises if the request should wait no longer.


_NOBODY = Requester()
requester = ContextVar("requester", default=_NOBODY)  # whom the current thread works for


class FairSemaphore:
    """A semaphore that serves owners in rotation, and each owner's threads in order of arrival.

    Anyone may enter while fewer than `num_shared` threads are inside. After that, `num_spare` more
    may, but only for owners that have no thread inside.
    """

    def __init__(self, num_shared: int, num_spare: int = 0) -> None:
        self._num_shared, self._num_places = num_shared, num_shared + num_spare
        self._inside: Counter[str] = Counter()  # by owner
        self._waiting: dict[str, deque[threading.Event]] = {}  # by owner, next in rotation first
        self._lock = threading.Lock()

    @contextmanager
    def hold(self) -> Iterator[None]:
        owner, check = requester.get()
        admitted = threading.Event()
        with self._lock:
            self._waiting.setdefault(owner, deque()).append(admitted)
            self._admit()
        try:
            while not admitted.wait(POLL_S):
                check()
            yield
        finally:
            with self._lock:
                if admitted.is_set():
                    self._inside -= Counter([owner])
                    self._move_to_back(owner)
                    self._admit()
                else:
                    self._stop_waiting(owner, admitted)

    def _admit(self) -> None:
        while (num_inside := self._inside.total()) < self._num_places:
            owners = (
                o for o in self._waiting if num_inside < self._num_shared or not self._inside[o]
            )
            if (owner := next(owners, None)) is None:
                return
            self._stop_waiting(owner, admitted := self._waiting[owner][0])
            self._move_to_back(owner)
            self._inside[owner] += 1
            admitted.set()

    def _stop_waiting(self, owner: str, admitted: threading.Event) -> None:
        self._waiting[owner].remove(admitted)
        if not self._waiting[owner]:
            del self._waiting[owner]

    def _move_to_back(self, owner: str) -> None:
        if owner in self._waiting:
            self._waiting[owner] = self._waiting.pop(owner)


_LONG_WORK = FairSemaphore(1, num_spare=sys.maxsize)


def one_per_owner(num_chars: int, num_items: int = 0) -> AbstractContextManager[None]:
    """To be held, but never twice, around work in Python whose time grows with these numbers.

    Each busy thread lengthens every other thread's wait for the GIL, so an owner gets only one.
    """
    is_long = num_chars + num_items * CHARS_PER_ITEM > LONG_WORK_CHARS
    return _LONG_WORK.hold() if is_long else nullcontext()
