"""Packs weights into the kernels' layouts: linear.h's if dense, quant_panels.h's if quantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from llama_serve.backends.cpu.memory import Arena
from llama_serve.backends.cpu.read_pattern import ReadTuner
from llama_serve.backends.cpu.replay import Library
from llama_serve.quant.format import (
    UNIT,
    Format,
    Quantized,
    Weights,
    runs_of_one_format,
)

Grouped = Sequence[tuple[Format | None, list[Weights]]]  # from `runs_of_one_format`

UNIFORM, TABLE, E4M3 = range(3)  # matrix.h's Coding
NUM_QUANTIZED_FIELDS = 9  # in matrix.h's struct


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
    def __init__(self, library: Library, dtype: torch.dtype, tuner: ReadTuner) -> None:
        self._tuner = tuner
        self._library = library
        self._dtype = dtype
        self._arena = Arena()

    def pack(self, parts: Sequence[Weights], bias: Tensor | None) -> Matrix:
        grouped = [*runs_of_one_format(parts)]
        runs = self._allocate(grouped, bias, count=1)
        self._fill(runs, grouped, index=0)
        return Matrix(runs, parts[0].shape[1], sum(map(len, parts)))

    def pack_stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        runs: list[Run] = []
        for expert in range(num_experts):
            parts = read(expert)
            grouped = [*runs_of_one_format(parts, is_of_expert=True)]
            runs = runs or self._allocate(grouped, None, num_experts)
            self._fill(runs, grouped, expert)
        sizes = num_experts, sum(map(len, parts)), len(runs)
        return Stack(runs, torch.tensor([*sizes, *(run.header.data_ptr() for run in runs)]))

    def _allocate(self, parts: Grouped, bias: Tensor | None, count: int) -> list[Run]:
        """Return zeroed room for `count` matrices of the form of `parts`."""
        runs, start = [], 0
        for format, run in parts:
            first, outputs = run[0], sum(map(len, run))
            inputs, fields = first.shape[1], [0] * NUM_QUANTIZED_FIELDS
            num_rows = self._library.padded(outputs, "panel_size")
            if isinstance(first, Quantized):
                inputs = first.codes.shape[1]
                stride = num_rows * first.format.row_bytes(first.phase, inputs)
                stride += 0 if first.order is None else first.order.nbytes
                fields = [*_describe(first.format), first.phase // UNIT, first.num_ordered_inputs]
            else:
                stride = (
                    num_rows * self._library.padded(inputs, "input_unit") * self._dtype.itemsize
                )
            data = self._arena.take(count * stride)
            self._library.call_beside_steps("touch_pages", len(data), data)
            header = torch.tensor([data.data_ptr(), inputs, outputs, *fields, stride])
            suffix = "_quantized" if format else ""
            runs.append(Run(suffix, data, header, None if bias is None else bias[start:], start))
            start += outputs
        return runs

    def _fill(self, runs: Sequence[Run], parts: Grouped, index: int) -> None:
        for run, (_, own) in zip(runs, parts, strict=True):
            address, *form, stride = run.header.tolist()
            header, first = torch.tensor([address + index * stride, *form, stride]), 0
            for part in own:
                self._write(part, first, header)
                first += len(part)
                if isinstance(part, Quantized) and part.order is not None:
                    end = (index + 1) * stride
                    run.data[end - part.order.nbytes : end] = part.order.view(torch.uint8)
            self._tuner.add(f"linear{run.suffix}", header, run.data)

    def _write(self, part: Weights, first: int, header: Tensor) -> None:
        if not isinstance(part, Quantized):
            self._library.call_beside_steps(
                "pack", len(part), part.to(self._dtype).contiguous(), first, header
            )
            return
        shape = len(part), part.codes.shape[1] // UNIT, -1
        factors = [each.reshape(shape) for each in (part.scales, part.offsets) if each is not None]
        by_block = torch.cat(factors, dim=2) if factors else None
        supers = None if part.super_scales is None else part.super_scales.contiguous()
        self._library.call_beside_steps(
            "pack_quantized", len(part), part.codes.contiguous(), by_block, supers, first, header
        )


def _describe(format: Format) -> list[int]:
    """Return the fields of matrix.h's struct that state a format."""
    coding = TABLE if format.table else E4M3 if format.is_float else UNIFORM
    level_bits = max(map(abs, format.table), default=0).bit_length() + 1
    sizes, table = (format.bits, format.group_size), _keep_table(format.table).data_ptr()
    return [*sizes, format.has_offsets, format.scaling, coding, level_bits, table]


@cache
def _keep_table(levels: tuple[int, ...]) -> Tensor:
    """It must outlive the matrices that point to it."""
    return torch.tensor([*levels, *[0] * (16 - len(levels))], dtype=torch.int8)
