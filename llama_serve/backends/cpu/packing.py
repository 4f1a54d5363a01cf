"""Packs weights into the kernels' layouts: linear.h's if dense, quant_blocks.h's if quantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llama_serve.backends.cpu.memory import Arena
from llama_serve.backends.cpu.replay import Library
from llama_serve.quant.format import UNIT, Quantized, Weights, runs_of_one_format

SCALE_DTYPES = torch.float16, torch.int8, torch.uint8  # in the order of matrix.h's ScaleType


@dataclass(frozen=True)
class Run:
    """Neighbouring outputs in one format."""

    suffix: str  # of the kernels that read it
    data: Tensor
    header: Tensor  # matrix.h's struct
    bias: Tensor | None
    first_output: int


@dataclass(frozen=True)
class Matrix:
    runs: list[Run]
    num_inputs: int
    num_outputs: int


@dataclass(frozen=True)
class Stack:
    """One projection of all experts. In each run's memory, the experts' matrices follow in turn."""

    runs: list[Run]
    header: Tensor  # experts.h's struct


class Packer:
    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._arena = Arena()

    def pack(self, parts: Sequence[Weights], bias: Tensor | None) -> Matrix:
        runs = self._allocate(parts, bias, count=1)
        self._fill(runs, parts, index=0)
        return Matrix(runs, parts[0].shape[1], sum(map(len, parts)))

    def pack_stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        runs: list[Run] = []
        for expert in range(num_experts):
            parts = read(expert)
            runs = runs or self._allocate(parts, None, num_experts)
            self._fill(runs, parts, expert)
        sizes = num_experts, sum(map(len, parts)), len(runs)
        return Stack(runs, torch.tensor([*sizes, *(run.header.data_ptr() for run in runs)]))

    def _allocate(self, parts: Sequence[Weights], bias: Tensor | None, count: int) -> list[Run]:
        """Return zeroed room for `count` matrices of the form of `parts`."""
        runs, start = [], 0
        for format, run in runs_of_one_format(parts):
            inputs, outputs = run[0].shape[1], sum(map(len, run))
            width = self._library.padded(inputs, "input_unit")
            phase = run[0].phase if isinstance(run[0], Quantized) else 0
            stride = format.row_bytes(phase, width) if format else width * self._dtype.itemsize
            stride *= self._library.padded(outputs, "panel_size")
            data = self._arena.take(count * stride)
            self._library.call("touch_pages", len(data), data)
            kind = (0, 0, 0)
            if format:
                kind = format.bits, format.has_offsets, SCALE_DTYPES.index(format.scale_dtype)
            header = torch.tensor([data.data_ptr(), inputs, outputs, *kind, phase // UNIT, stride])
            suffix = "_quantized" if format else ""
            runs.append(Run(suffix, data, header, None if bias is None else bias[start:], start))
            start += outputs
        return runs

    def _fill(self, runs: Sequence[Run], parts: Sequence[Weights], index: int) -> None:
        for run, (_, own) in zip(runs, runs_of_one_format(parts), strict=True):
            address, *form, stride = run.header.tolist()
            header, first = torch.tensor([address + index * stride, *form, stride]), 0
            for part in own:
                self._write(part, first, header)
                first += len(part)

    def _write(self, part: Weights, first: int, header: Tensor) -> None:
        if not isinstance(part, Quantized):
            self._library.call("pack", len(part), part.to(self._dtype).contiguous(), first, header)
            return
        factors = [part.scales] if part.offsets is None else [part.scales, part.offsets]
        by_block = torch.cat([f.reshape(len(part), part.shape[1] // UNIT, -1) for f in factors], 2)
        supers = None if part.super_scales is None else part.super_scales.contiguous()
        self._library.call(
            "pack_quantized", len(part), part.codes.contiguous(), by_block, supers, first, header
        )
