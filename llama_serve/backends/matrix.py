"""Weights in plain torch tensors, dense or quantized, as `reference` and `cuda` keep them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llama_serve.quantized import Format, Quantized, Weights, runs_of_one_format

WIDENED_WEIGHTS = 1 << 24  # at a time, which bounds the memory that a product borrows


@dataclass(frozen=True)
class Packed:
    """A Quantized with several codes to a byte, the first input in the lowest bits."""

    format: Format
    low: Tensor  # uint8: whole codes of 8 bits, or else the low 4 bits of each
    high: Tensor | None  # uint8: the 1 or 2 bits that are left of each
    scales: Tensor
    offsets: Tensor | None

    @classmethod
    def of(cls, parts: Sequence[Quantized], device: torch.device) -> "Packed":
        bits = parts[0].format.bits
        codes = torch.cat([part.codes.to(device) for part in parts])
        offsets = [part.offsets.to(device) for part in parts if part.offsets is not None]
        return cls(
            parts[0].format,
            low=codes if bits == 8 else _pack(codes & 15, 4),
            high=_pack(codes >> 4, bits - 4) if bits % 4 else None,
            scales=torch.cat([part.scales.to(device) for part in parts]),
            offsets=torch.cat(offsets) if offsets else None,
        )

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        """Some rows, in fp32."""
        bits = self.format.bits
        codes = self.low[rows] if bits == 8 else _unpack(self.low[rows], 4)
        if self.high is not None:
            codes = codes | _unpack(self.high[rows], bits - 4) << 4
        offsets = None if self.offsets is None else self.offsets[rows]
        return Quantized(self.format, codes, self.scales[rows], offsets).dequantize()


@dataclass(frozen=True)
class Matrix:
    runs: list[Tensor | Packed]  # of outputs, one for each change of format
    bias: Tensor | None
    dtype: torch.dtype

    @classmethod
    def of(
        cls, parts: Sequence[Weights], bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> "Matrix":
        runs = [
            Packed.of([part for part in run if isinstance(part, Quantized)], device)
            if format
            else torch.cat([part.to(device, dtype) for part in run if isinstance(part, Tensor)])
            for format, run in runs_of_one_format(parts)
        ]
        return cls(runs, None if bias is None else bias.to(device, dtype, copy=True), dtype)

    def rows(self, indices: Tensor) -> Tensor:
        """Zeros for an index outside the matrix."""
        (table,) = self.runs
        held = indices.clamp(0, len(table) - 1)
        return table[held].to(self.dtype) * (indices == held)[:, None]

    def multiply(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if len(self.runs) == 1 and isinstance(self.runs[0], Tensor):
            return functional.linear(x, self.runs[0], self.bias)
        stride = max(WIDENED_WEIGHTS // x.shape[1], 1)
        products = [
            functional.linear(x, run[start : start + stride].to(self.dtype))
            for run in self.runs
            for start in range(0, len(run), stride)
        ]
        y = torch.cat(products, dim=1)
        return y if self.bias is None else y + self.bias


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _pack(codes: Tensor, bits: int) -> Tensor:
    shifted: Tensor = codes.unflatten(1, (-1, 8 // bits)) << _shifts(bits, codes.device)
    return shifted.sum(dim=2, dtype=torch.uint8)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    shifted: Tensor = packed[..., None] >> _shifts(bits, packed.device)
    return shifted.flatten(1) & (1 << bits) - 1
