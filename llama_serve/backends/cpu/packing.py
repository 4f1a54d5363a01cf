"""Packs weights into the kernels' layouts: linear.h's if dense, quant_blocks.h's if quantized."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llama_serve.backends.cpu.memory import Arena
from llama_serve.backends.cpu.replay import Library
from llama_serve.quant.format import UNIT, Format, Quantized, Weights, runs_of_one_format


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


class Packer:
    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._arena = Arena()

    def pack(self, parts: Sequence[Weights], bias: Tensor | None) -> Matrix:
        runs, start = [], 0
        for format, run in runs_of_one_format(parts):
            inputs, outputs = run[0].shape[1], sum(map(len, run))
            data = self._allocate(format, inputs, outputs)
            kind = (format.bits, format.has_offsets) if format else (0, False)
            header = torch.tensor([data.data_ptr(), inputs, outputs, *kind])
            first = 0
            for part in run:
                self._write(part, first, header)
                first += len(part)
            suffix = "_quantized" if format else ""
            runs.append(Run(suffix, data, header, None if bias is None else bias[start:], start))
            start += outputs
        return Matrix(runs, parts[0].shape[1], start)

    def _allocate(self, format: Format | None, inputs: int, outputs: int) -> Tensor:
        count = self._library.padded(inputs, "input_unit")
        count *= self._library.padded(outputs, "panel_size")
        return self._arena.take(
            int(count * (format.bytes_per_weight if format else self._dtype.itemsize))
        )

    def _write(self, part: Weights, first: int, header: Tensor) -> None:
        if not isinstance(part, Quantized):
            self._library.call("pack", len(part), part.to(self._dtype).contiguous(), first, header)
            return
        factors = [part.scales] if part.offsets is None else [part.scales, part.offsets]
        by_block = torch.cat([f.reshape(len(part), part.shape[1] // UNIT, -1) for f in factors], 2)
        self._library.call(
            "pack_quantized", len(part), part.codes.contiguous(), by_block, first, header
        )
