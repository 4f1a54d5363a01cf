"""Has images encoded, and decides which images' rows rank 0 keeps for one model.

Agents send every earlier screenshot again, so rows stay until the room is needed, and the least
recently used go first. Owners take turns at the tower, an image at a time.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from llama_serve.api.core.vision.tower import Tower
from llama_serve.api.http.errors import ApiError
from llama_serve.errors import InputError
from llama_serve.ipc.images import Refusal
from llama_serve.ipc.messages import DropRows, KeepRows, Rows
from llama_serve.text.chat.images import Image


class _UnwantedError(Exception):
    """Every request that needed the image has ended."""


@dataclass(eq=False)
class _Entry:
    image: Image | None  # until it has been encoded
    num_users: int = 0
    num_bytes: int = 0
    refusal: Refusal | None = None

    def check_wanted(self) -> None:
        if not self.num_users:
            raise _UnwantedError


class RowCache:
    def __init__(
        self, tower: Tower, send: Callable[[KeepRows | DropRows], None], model: int, max_bytes: int
    ) -> None:
        self._tower, self._send, self._model = tower, send, model
        self._num_free_bytes = max_bytes  # Running requests may take it below zero.
        self._entries: dict[bytes, _Entry] = {}  # by digest, the least recently used first
        self._queues: dict[str, deque[_Entry]] = {}  # by owner, the next in turn first
        self._is_encoding = False
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, images: Iterable[Image], owner: str) -> Iterator[Callable[[float], bool]]:
        """Have the images encoded, and keep their rows on rank 0 until the block ends.

        It yields a function that waits for up to some seconds, and returns whether all are there.
        """
        with self._changed:
            held = {image.digest: self._find(image, owner) for image in images}
            for entry in held.values():
                entry.num_users += 1
            if self._queues and not self._is_encoding:
                self._is_encoding = True
                threading.Thread(target=self._encode_all, name="images", daemon=True).start()

        def are_ready() -> bool:
            for entry in held.values():
                if entry.refusal:
                    raise as_error(entry.refusal, "an image")
            return not any(entry.image for entry in held.values())

        def wait(timeout_s: float) -> bool:
            with self._changed:
                return self._changed.wait_for(are_ready, timeout_s)

        try:
            yield wait
        finally:
            with self._changed:
                for digest, entry in held.items():
                    self._release(digest, entry)
                self._evict()

    def _find(self, image: Image, owner: str) -> _Entry:
        entry = self._entries.setdefault(image.digest, _Entry(image))
        if entry.image:  # Each owner that waits for it offers its turn.
            self._queues.setdefault(owner, deque()).append(entry)
        return entry

    def _release(self, digest: bytes, entry: _Entry) -> None:
        entry.num_users -= 1
        if not entry.num_users:
            del self._entries[digest]
            if entry.num_bytes:
                self._entries[digest] = entry  # now the most recently used

    def _evict(self) -> None:
        if self._num_free_bytes >= 0:
            return
        for digest, entry in [*self._entries.items()]:
            if self._num_free_bytes < 0 and not entry.num_users:
                self._num_free_bytes += self._entries.pop(digest).num_bytes
                self._send(DropRows(self._model, digest))

    def _encode_all(self) -> None:
        owner = None
        while turn := self._take_turn(after=owner):
            owner, entry, image = turn
            with suppress(_UnwantedError):
                self._keep(entry, image, self._tower.encode(image.read(), entry.check_wanted))

    def _take_turn(self, after: str | None) -> tuple[str, _Entry, Image] | None:
        """The owner `after` has just had a turn, and goes behind all who came meanwhile."""
        with self._changed:
            if after in self._queues:
                self._queues[after] = self._queues.pop(after)
            while self._queues:
                owner, queue = next(iter(self._queues.items()))
                entry = queue.popleft()
                if not queue:
                    del self._queues[owner]
                if entry.image and entry.num_users:
                    return owner, entry, entry.image
            self._is_encoding = False
            return None

    def _keep(self, entry: _Entry, image: Image, result: Rows | Refusal) -> None:
        with self._changed:
            entry.check_wanted()
            entry.image = None
            if isinstance(result, Refusal):
                entry.refusal = result
            else:
                entry.num_bytes = len(result.data)
                self._num_free_bytes -= entry.num_bytes
                self._evict()
                self._send(KeepRows(self._model, image.digest, result))
            self._changed.notify_all()


def as_error(refusal: Refusal, subject: str) -> ApiError | InputError:
    message = f"{subject} {refusal.reason}"
    return InputError(message) if refusal.cause == "image" else ApiError(503, message)
