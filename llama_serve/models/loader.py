"""Carries this rank's slices from a checkpoint into a back end's own form."""

from typing import Any

import torch

from llama_serve.backends.base import AnyBackend, Norm
from llama_serve.parallel.plan import Shard
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.config import ModelConfig


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: AnyBackend, prefix: str = "") -> None:
        self.config = checkpoint.config
        self.ops = ops
        self.shard = Shard(ops.group.rank, ops.group.size)
        self._checkpoint = checkpoint
        self._prefix = prefix

    def within(self, module: str) -> "Loader":
        return Loader(self._checkpoint, self.ops, f"{self._prefix}{module}.")

    def norm(self, name: str) -> Norm:
        return Norm(self.ops.vector(self._read(f"{name}.weight")), self.config.norm_eps)

    def rows(self, **spans: range) -> Any:
        """Some outputs of each named projection, merged so that one product serves them all."""
        weights = [self._read(f"{name}.weight", rows) for name, rows in spans.items()]
        biases = [self._read(f"{n}.bias", rows) for n, rows in spans.items() if self._has_bias(n)]
        return self.ops.matrix(weights, torch.cat(biases) if biases else None)

    def columns(self, name: str, span: range) -> Any:
        """Some inputs of a projection. The ranks' results are summed, so only one adds the bias."""
        adds_bias = self._has_bias(name) and self.shard.rank == 0
        bias = self._read(f"{name}.bias") if adds_bias else None
        return self.ops.matrix([self._read(f"{name}.weight", None, span)], bias)

    def _has_bias(self, name: str) -> bool:
        return (self._prefix + name).endswith(tuple(self.config.biased))

    def _read(self, name: str, *spans: range | None) -> torch.Tensor:
        return self._checkpoint.read(self._prefix + name, *spans)


def count_parameters(config: ModelConfig, shard: Shard) -> int:
    """The size of the matrices that a rank will hold, known before it reads any."""
    rows = len(shard.vocabularies(config.vocab_size)[shard.rank])
    rows *= 1 if config.tied_embeddings else 2
    for layer in range(config.num_layers):
        heads = shard.heads(layer, config.num_heads, config.num_kv_heads)
        rows += 2 * (len(heads.query) + len(heads.kv)) * config.head_dim
        rows += 3 * len(shard.ffn(layer, config.ffn_size))
    return rows * config.hidden_size
