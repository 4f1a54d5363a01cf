"""Messages of any length from one rank to another, over gloo. Sending never waits.

gloo transfers nothing until the receiver has posted a receive, so the next receive is always posted
in advance. Its buffer may be longer than the message, and nearly every message fits in one.
"""

from collections import deque
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from llama_serve.parallel.step import Ints

BUFFER_WORDS = 1 << 20
FIRST_PART, OVERFLOW = 1, 2  # tags
UNSET = timedelta(0)  # the timeout that the group was made with


class Sends:
    """Keeps the handles of asynchronous sends, since torch cancels a send whose handle is dropped.

    gloo cannot be asked whether a send is complete (pytorch/pytorch#30723), so each is waited for
    only when `depth` more have followed it, by which time it has long been received.
    """

    def __init__(self, depth: int) -> None:
        self.timeout = UNSET
        self._depth = depth
        self._handles: deque[Any] = deque()

    def start(
        self, data: torch.Tensor, rank: int, group: dist.ProcessGroup | None = None, tag: int = 0
    ) -> None:
        self._handles.append(dist.isend(data, rank, group, tag))
        if len(self._handles) > self._depth:
            self._handles.popleft().wait(self.timeout)


class Outbox:
    def __init__(self, rank: int, depth: int) -> None:
        """The receiver may be up to `depth` messages behind."""
        self.rank = rank
        self.sends = Sends(2 * depth)

    def send(self, words: Ints) -> None:
        data = torch.from_numpy(np.concatenate([[len(words)], words], dtype=np.int32))
        self.sends.start(data[:BUFFER_WORDS], self.rank, tag=FIRST_PART)
        if len(data) > BUFFER_WORDS:
            self.sends.start(data[BUFFER_WORDS:], self.rank, tag=OVERFLOW)


class Inbox:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.timeout = UNSET
        self._buffer = np.empty(BUFFER_WORDS, np.int32)
        self._post()

    def _post(self) -> None:
        self._posted: Any = dist.irecv(torch.from_numpy(self._buffer), self.rank, tag=FIRST_PART)

    def receive(self) -> Ints:
        self._posted.wait(self.timeout)
        data = np.empty(1 + int(self._buffer[0]), np.int32)
        data[:BUFFER_WORDS] = self._buffer[: len(data)]
        self._post()
        if len(data) > BUFFER_WORDS:
            rest: Any = dist.irecv(torch.from_numpy(data[BUFFER_WORDS:]), self.rank, tag=OVERFLOW)
            rest.wait(self.timeout)
        return data[1:]
