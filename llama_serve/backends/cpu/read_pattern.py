"""Finds the fastest way for this processor to read weights in decode (csrc/read_pattern.h).

Each candidate multiplies one row by some of the model's own matrices, in turn, so that they come
from memory as they will in a step. The pattern that wins holds for the whole process.
"""

import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llama_serve.backends.cpu.replay import Library

log = logging.getLogger(__name__)

MIN_SAMPLE_BYTES = 64 << 20  # A smaller model stays in the caches.
MAX_SAMPLE_BYTES = 256 << 20
MAX_MATRIX_BYTES = 8 << 20  # Of a larger one only the start is read, so that there are many trials.
LEAST_GAIN = 1.01  # Less may be noise, and the default stands.


class ReadPattern(NamedTuple):
    streams: int
    ahead_bytes: int
    into_l2: bool

    def __str__(self) -> str:
        streams = f"{self.streams} streams" if self.streams > 1 else "one stream"
        return f"{streams}, {self.ahead_bytes} bytes ahead into L{2 if self.into_l2 else 1}"


# Together, a thread's streams are prefetched by so many bytes.
CANDIDATES = [
    ReadPattern(streams, total_bytes // streams, into_l2)
    for streams, total_bytes, into_l2 in product((1, 2, 4, 8, 16), (2048, 8192), (False, True))
]

_tuned: set[Path] = set()  # the libraries whose pattern has been measured


class ReadTuner:
    """Collects a sample of the matrices while a model loads, and then times the candidates."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._sample: list[tuple[str, Tensor, Tensor]] = []
        self._sample_bytes = 0

    def add(self, kernel: str, header: Tensor, data: Tensor) -> None:
        """Offer one matrix: the kernel that reads it, matrix.h's struct, and its memory."""
        if self._sample_bytes < MAX_SAMPLE_BYTES:
            address, inputs, outputs, *form, size = header.tolist()
            outputs = max(1, min(outputs, outputs * MAX_MATRIX_BYTES // size))
            start = torch.tensor([address, inputs, outputs, *form, size])
            self._sample.append((kernel, start, data))
            self._sample_bytes += min(size, MAX_MATRIX_BYTES)

    def tune(self) -> None:
        library = self._library
        if self._sample_bytes >= MIN_SAMPLE_BYTES and library.path not in _tuned:
            _tuned.add(library.path)
            default = swap_pattern(library, CANDIDATES[0])
            patterns = list(dict.fromkeys([default, *CANDIDATES]))
            best = patterns[choose_fastest(self._time(patterns))]
            swap_pattern(library, best)
            log.info("decode reads the weights in %s", best)
        self._sample.clear()
        self._sample_bytes = 0

    def _time(self, patterns: Sequence[ReadPattern]) -> NDArray[np.float64]:
        """Return the seconds of each pattern on each matrix.

        The patterns rotate from one matrix to the next, so that a slow spell falls on all alike.
        """
        library = self._library
        # No side of a matrix, and no width of x under act-order, is larger than this.
        width = max(int(header[[1, 2, -2]].max()) for _, header, _ in self._sample)
        x, y = torch.ones(2, width)
        calls = [
            library.encode(name, (x, header, None, 0, 0, y)) for name, header, _ in self._sample
        ]
        seconds = np.empty((len(patterns), len(calls)))
        for turn, index in np.ndindex(seconds.shape):
            choice = (turn + index) % len(patterns)
            swap_pattern(library, patterns[choice])
            started_at = perf_counter()
            library.run(calls[index], 1)
            seconds[choice, index] = perf_counter() - started_at
        return seconds


def swap_pattern(library: Library, pattern: ReadPattern) -> ReadPattern:
    """Make the kernels read by this pattern, and return the one before."""
    words = torch.tensor(pattern)
    library.call("swap_read_pattern", 1, words)
    streams, ahead_bytes, into_l2 = words.tolist()
    return ReadPattern(streams, ahead_bytes, bool(into_l2))


def choose_fastest(seconds: NDArray[np.float64]) -> int:
    """Return the row whose times are typically the least, or 0 if none clearly beats that row."""
    speeds = np.median(np.median(seconds, axis=0) / seconds, axis=1)
    return int(speeds.argmax()) if speeds.max() > LEAST_GAIN * speeds[0] else 0
