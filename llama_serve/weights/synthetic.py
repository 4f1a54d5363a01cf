"""Random weights of any shape, the same in every process, for checks that need no files."""

import zlib

import torch
from torch import Tensor

from llama_serve.weights.checkpoint import Checkpoint, index_of
from llama_serve.weights.config import ModelConfig


class RandomCheckpoint(Checkpoint):
    def __init__(self, config: ModelConfig, dtype: torch.dtype) -> None:
        self.config = config
        self.dtype = dtype
        self._shapes = config.tensor_shapes()

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        shape = self._shapes[name]
        noise = torch.randn(
            shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        # Scaled so that activations and logits stay near 1.
        whole: Tensor = noise * shape[-1] ** -0.5 + ("norm" in name)
        return whole[index_of(rows, columns)].to(self.dtype)

    def unmap(self) -> None:
        """There is no file."""
