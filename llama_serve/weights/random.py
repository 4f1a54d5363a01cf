"""Random weights of any shape, for checks that need no files."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from llama_serve.weights.checkpoint import Checkpoint, Shape, index_of


class RandomCheckpoint(Checkpoint):
    """The same in every process. A GPU draws other values than the CPU, far faster."""

    def __init__(
        self, shapes: Mapping[str, Shape], dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> None:
        self.dtype = dtype
        self._device = device
        self._shapes = shapes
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
        return whole.mul_(shape[-1] ** -0.5).add_(float("norm" in name)).to(self.dtype)
