"""Random weights of any shape, for checks that need no files."""

import re
import zlib
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from llama_serve.quant.format import Format, Weights
from llama_serve.weights.checkpoint import Checkpoint, Shape, index_of

EXPERT = re.compile(r"\.experts\.(\d+)\.(.+)")  # its number, and its tensor's own name
FACTOR = re.compile(r"norm|scale$|scalar$")  # tensors whose usual values are near 1
NUM_DISTINCT_EXPERTS = 4


class RandomCheckpoint(Checkpoint):
    """The same in every process. A GPU draws other values than the CPU, far faster."""

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        zero_centred: Container[str] = (),  # the norms that add 1 to their weights
    ) -> None:
        self.dtype = dtype
        self._device = device
        self._shapes = shapes
        self._zero_centred = zero_centred
        self._latest: dict[str, Tensor] = {}  # --quantize reads one tensor in many pieces.

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        if name not in self._latest:
            self.unmap()
            self._latest[name] = self._draw(name)
        return self._latest[name][index_of(rows, columns)]

    def unmap(self) -> None:
        self._latest.clear()

    def _draw(self, name: str) -> Tensor:
        shape = self._shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        whole = torch.randn(shape, generator=generator, device=self._device)
        # Scaled so that activations and logits stay near 1.
        is_factor = FACTOR.search(name) and name not in self._zero_centred
        return whole.mul_(max(shape[-1], 16) ** -0.5).add_(1 if is_factor else 0).to(self.dtype)


class RepeatedExperts(Checkpoint):
    """Gives the values of a few of another checkpoint's experts to all, in every layer.

    Drawing and quantizing thousands of matrices is slow. A back end copies each expert into memory
    of its own, so a step takes as long as with distinct values.
    """

    def __init__(self, source: Checkpoint) -> None:
        self.dtype, self.quantization = source.dtype, source.quantization
        self._source = source
        self._experts: dict[tuple[int, str, range | None, range | None], Weights] = {}

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weights:
        if not (match := EXPERT.search(name)):
            return self._source.read(name, rows, columns)
        key = int(match[1]) % NUM_DISTINCT_EXPERTS, match[2], rows, columns
        if key not in self._experts:
            self._experts[key] = self._source.read(name, rows, columns)
        return self._experts[key]

    def format_of(self, name: str) -> Format | None:
        return self._source.format_of(name)

    def unmap(self) -> None:
        self._source.unmap()
