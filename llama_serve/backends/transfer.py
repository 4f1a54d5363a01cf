"""A step's one copy to the device, and its one copy back. Neither makes the host wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llama_serve.parallel.step import Ints

ALIGNMENT = 4  # words. Triton compiles a kernel anew for a pointer off a 16-byte boundary.


class Upload:
    """Arrays of 32-bit words sent in one copy. After `send`, `upload[key]` is one of them."""

    def __init__(self) -> None:
        self._spans: list[tuple[slice, NDArray[Any]]] = []
        self._size = 0

    def add(self, array: NDArray[Any]) -> int:
        """Add a flat array, and return its key."""
        words = array.view(np.int32)
        self._spans.append((slice(self._size, self._size + len(words)), words))
        self._size += len(words) + -len(words) % ALIGNMENT
        return len(self._spans) - 1

    def send(self, device: torch.device) -> None:
        packed = np.empty(self._size, np.int32)
        for span, words in self._spans:
            packed[span] = words
        self._words = torch.from_numpy(packed)
        if device.type == "cuda":
            # torch keeps pinned memory from being reused until its copy has finished.
            self._words = self._words.pin_memory()
        self._words = self._words.to(device, non_blocking=True)

    def __getitem__(self, key: int) -> Tensor:
        """The array on the device, viewed as int32 whatever its dtype was."""
        return self._words[self._spans[key][0]]


class Download:
    """An int32 tensor on its way to the host."""

    def __init__(self, words: Tensor) -> None:
        self._copied = None
        if words.is_cuda:
            words = words.to("cpu", non_blocking=True)  # into pinned memory
            self._copied = torch.cuda.current_stream().record_event()
        self._words = words

    def is_done(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> Ints:
        if self._copied is not None:
            self._copied.synchronize()
        return np.asarray(self._words)
