"""The in-memory form of quantized weights, which readers produce and back ends consume.

It is group-wise quantization: small integer codes, with a scale and perhaps an offset per group.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

UNIT = 32  # A quantized matrix's number of input features is a multiple of this.
CHUNK_WEIGHTS = 1 << 19  # weights converted at a time, so that temporaries fit in the CPU's cache
# The unquantized types, as both safetensors and GGUF name them.
STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Format(NamedTuple):
    bits: int
    group_size: int  # how many adjacent input features share a scale
    has_offsets: bool

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 * (1 + self.has_offsets) / self.group_size


# Keyed by the GGUF type that each can hold. Every back end has kernels for all of them.
FORMATS = {
    "Q8_0": Format(8, 32, False),
    "Q6_K": Format(6, 16, False),
    "Q5_K": Format(5, 32, True),
    "Q5_0": Format(5, 32, False),
    "Q4_K": Format(4, 32, True),
    "Q4_0": Format(4, 32, False),
}


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix.

    A weight is scale * code + offset, or without offsets, scale * (code - 2 ** (bits - 1)). Each
    code takes a byte here; a back end packs codes as tightly as `bits` allows.
    """

    format: Format
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # fp16 [outputs, groups]
    offsets: Tensor | None  # fp16 [outputs, groups]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def dequantize(self) -> Tensor:
        """Return the weights in fp32."""
        codes: Tensor = self.codes.unflatten(1, (-1, self.format.group_size)).float()
        if self.offsets is None:
            return codes.sub_(1 << self.format.bits - 1).mul_(self.scales[..., None]).flatten(1)
        return codes.mul_(self.scales[..., None]).add_(self.offsets[..., None]).flatten(1)

    def columns(self, span: range, first: int) -> "Weights":
        """Return the columns in `span`, where this matrix's first column is number `first`.

        The result is dequantized unless `span` starts and stops on multiples of UNIT.
        """
        start, stop = span.start - first, span.stop - first
        if not is_aligned(span):
            return self.dequantize()[:, start:stop]
        groups = slice(start // self.format.group_size, stop // self.format.group_size)
        offsets = None if self.offsets is None else self.offsets[:, groups]
        return Quantized(self.format, self.codes[:, start:stop], self.scales[:, groups], offsets)


Weights = Tensor | Quantized


def quantize(weights: Tensor, format: Format) -> Quantized:
    """Quantize a matrix by round-to-nearest, on its own device. Groups are independent."""
    groups = weights.float().unflatten(1, (-1, format.group_size))
    levels = 1 << format.bits
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    if format.has_offsets:
        scales, offsets = ((high - low) / (levels - 1)).half(), low.half()
        steps = (groups - offsets) / scales
    else:  # The codes reach further below zero than above, so map the peak to the lowest.
        scales, offsets = torch.where(high > -low, high, low) / -(levels // 2), None
        scales = (scales if format.bits == 8 else _refit(groups, scales, levels // 2)).half()
        steps = groups / scales + levels // 2
    codes = steps.nan_to_num_().round_().clamp_(0, levels - 1).to(torch.uint8).flatten(1)
    return Quantized(format, codes, scales[..., 0], None if offsets is None else offsets[..., 0])


def _refit(groups: Tensor, scales: Tensor, half_range: int) -> Tensor:
    """Return better scales: try a few grids near the given one, and fit each by least squares."""
    best, best_gain = scales, torch.zeros_like(scales)
    for extra_steps in (-0.6, 0.0, 0.6):
        steps = (
            (groups * ((1 + extra_steps / half_range) / scales))
            .round_()
            .clamp_(-half_range, half_range - 1)
        )
        overlap = (steps * groups).sum(2, keepdim=True)
        fitted = overlap / steps.mul_(steps).sum(2, keepdim=True)
        gain = fitted * overlap  # the drop in squared error; NaN for a group of zeros
        best, best_gain = torch.where(gain > best_gain, fitted, best), best_gain.fmax(gain)
    return best


def by_rows(make: Callable[[range], Weights], rows: range, width: int, unit: int) -> Weights:
    """Return `make(rows)`, built in chunks of whole `unit`s of rows to keep temporaries small."""
    stride = max(CHUNK_WEIGHTS // (width * unit), 1) * unit
    buffers: list[Tensor] = []
    for start in range(0, len(rows), stride):
        part = make(rows[start : start + stride])
        tensors = [part] if isinstance(part, Tensor) else [part.codes, part.scales, part.offsets]
        pieces = [tensor for tensor in tensors if tensor is not None]
        buffers = buffers or [piece.new_empty(len(rows), piece.shape[1]) for piece in pieces]
        for buffer, piece in zip(buffers, pieces, strict=True):
            buffer[start : start + stride] = piece
    if isinstance(part, Tensor):
        return buffers[0]
    codes, scales, *offsets = buffers
    return Quantized(part.format, codes, scales, offsets[0] if offsets else None)


def is_aligned(columns: range) -> bool:
    return columns.start % UNIT == columns.stop % UNIT == 0


def enclosing(span: range, unit: int) -> range:
    """Return the smallest range that contains `span` and has both ends on multiples of `unit`."""
    return range(span.start - span.start % unit, span.stop + -span.stop % unit)


def format_of(weights: Weights) -> Format | None:
    return weights.format if isinstance(weights, Quantized) else None


def runs_of_one_format(parts: Sequence[Weights]) -> Iterator[tuple[Format | None, list[Weights]]]:
    """Group adjacent parts by format, since only parts of one format can be fused.

    A GGUF file may store the query, key and value projections in different formats.
    """
    return ((format, list(run)) for format, run in groupby(parts, format_of))
