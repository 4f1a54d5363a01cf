"""The one form in which quantized weights pass from the readers to the back ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

UNIT = 32  # A quantized matrix has a multiple of this many inputs.


class Format(NamedTuple):
    bits: int
    group_size: int  # neighbouring inputs that share a scale
    has_offsets: bool

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 * (1 + self.has_offsets) / self.group_size


# Under the names of the GGUF types that they hold. Every back end has kernels for all of them.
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
    """A weight is scale * code + offset, or with no offsets, scale * (code - 2 ** (bits - 1)).

    Codes take a byte each here. A back end packs them as tightly as `bits` allows.
    """

    format: Format
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # fp16 [outputs, groups]
    offsets: Tensor | None  # likewise

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def dequantize(self) -> Tensor:
        """In fp32."""
        codes: Tensor = self.codes.unflatten(1, (-1, self.format.group_size)).float()
        if self.offsets is None:
            return codes.sub_(1 << self.format.bits - 1).mul_(self.scales[..., None]).flatten(1)
        return codes.mul_(self.scales[..., None]).add_(self.offsets[..., None]).flatten(1)


Weights = Tensor | Quantized


def format_of(weights: Weights) -> Format | None:
    return weights.format if isinstance(weights, Quantized) else None


def runs_of_one_format(parts: Sequence[Weights]) -> Iterator[tuple[Format | None, list[Weights]]]:
    """A file may hold queries, keys and values in different formats, which cannot be stacked."""
    return ((format, list(run)) for format, run in groupby(parts, format_of))
