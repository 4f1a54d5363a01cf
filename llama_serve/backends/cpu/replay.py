"""Calls into the kernel library: one at a time, or recorded once and replayed natively."""

import ctypes
import struct
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from llama_serve.errors import FatalError

Argument = Tensor | int | float | None

# Thread pools, by size. Models share one, so that two pools' idle threads never compete for cores.
_pools: dict[int, int] = {}
# The pools and the kernels' working memory serve one call at a time, and a model may be loading in
# one thread while another runs steps.
_lock = threading.Lock()


class Library:
    def __init__(self, path: Path, num_threads: int) -> None:
        self.path = path
        self._dll = ctypes.CDLL(str(path))
        self._dll.run.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p]
        self._dll.run.restype = ctypes.c_char_p
        self._dll.make_pool.restype = ctypes.c_void_p
        for size in {1, num_threads} - _pools.keys():
            _pools[size] = self._dll.make_pool(ctypes.c_int64(size))
        self._pool = _pools[num_threads]

    def constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._dll, name).value

    def padded(self, count: int, unit_name: str) -> int:
        return count + -count % self.constant(unit_name)

    def encode(self, kernel: str, arguments: tuple[Argument, ...]) -> "array[int]":
        address = ctypes.c_void_p.from_buffer(getattr(self._dll, f"kernel_{kernel}")).value
        return array("q", map(_word, (address, *arguments)))

    def run(self, calls: "array[int]", rows: int) -> None:
        with _lock:
            self._run_on(self._pool, calls, rows)

    def call(self, kernel: str, rows: int, *arguments: Argument) -> None:
        self.run(self.encode(kernel, arguments), rows)

    def call_beside_steps(self, kernel: str, rows: int, *arguments: Argument) -> None:
        """Call a kernel that has no working memory. During a step, it runs on this thread alone."""
        has_pool = _lock.acquire(blocking=False)
        try:
            self._run_on(
                self._pool if has_pool else _pools[1], self.encode(kernel, arguments), rows
            )
        finally:
            if has_pool:
                _lock.release()

    def _run_on(self, pool: int, calls: "array[int]", rows: int) -> None:
        if failure := self._dll.run(*calls.buffer_info(), rows, pool):
            raise FatalError(failure.decode())


def _word(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous()
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<d", argument), "little", signed=True)
    return argument or 0


def round_width(width: int) -> int:
    """Round a buffer's width up to a power of two. The excess is unwritten, so takes no memory."""
    return 1 << (width - 1).bit_length()


class Program:
    """A recorded step. Its buffers have room for `max_rows`, and a replay says how many count."""

    def __init__(self, library: Library, max_rows: int) -> None:
        self._library = library
        self._max_rows = max_rows
        self._parts: list[array[int] | Callable[[int], object]] = []
        self._storages: list[torch.UntypedStorage] = []  # all that the calls point to
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)

    def buffer(self, width: int) -> Tensor:
        """Once the model drops a buffer, later calls reuse it, which keeps a step in cache.

        Similar widths share buffers, since a rank's part may be a head wider in some layers.
        """
        room = round_width(width)
        spare = self._spare[room]
        memory = spare.pop() if spare else torch.empty(self._max_rows * room)
        lent = memory[: self._max_rows * width].view(self._max_rows, width)
        weakref.finalize(lent, spare.append, memory)
        return lent

    def add_call(self, kernel: str, *arguments: Argument) -> None:
        self._storages += [a.untyped_storage() for a in arguments if isinstance(a, Tensor)]
        words = self._library.encode(kernel, arguments)
        if self._parts and isinstance(last := self._parts[-1], array):
            last.extend(words)
        else:
            self._parts.append(words)

    def add_python(self, action: Callable[[int], object]) -> None:
        self._parts.append(action)

    def run(self, rows: int) -> None:
        assert 0 < rows <= self._max_rows
        for part in self._parts:
            if isinstance(part, array):
                self._library.run(part, rows)
            else:
                part(rows)
