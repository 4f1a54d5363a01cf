"""Carries this rank's slices from a checkpoint into a back end's own form."""

import math
from typing import Any

import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend, Norm
from llama_serve.parallel.sharding import Shard, scale, split_layers
from llama_serve.quant.format import FORMATS, Weights, by_rows, is_aligned
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.config import EMBEDDING, HEAD, ModelConfig


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: AnyBackend, prefix: str = "") -> None:
        self.config = checkpoint.config
        self.ops = ops
        self.shard = ops.group.shard
        self._checkpoint = checkpoint
        self._prefix = prefix

    def within(self, module: str) -> "Loader":
        return Loader(self._checkpoint, self.ops, f"{self._prefix}{module}.")

    def norm(self, name: str) -> Norm:
        return Norm(self.ops.vector(self._vector(f"{name}.weight")), self.config.norm_eps)

    def rows(self, **spans: range) -> Any:
        """Some outputs of each named projection, merged so that one product serves them all."""
        weights = [self._read(f"{name}.weight", rows) for name, rows in spans.items()]
        biases = [self._vector(f"{n}.bias", span) for n, span in spans.items() if self._has_bias(n)]
        return self.ops.matrix(weights, torch.cat(biases) if biases else None)

    def columns(self, name: str, span: range) -> Any:
        """Some inputs of a projection. The ranks' results are summed, so only one adds the bias."""
        adds_bias = self._has_bias(name) and self.shard.rank == 0
        bias = self._vector(f"{name}.bias") if adds_bias else None
        return self.ops.matrix([self._read(f"{name}.weight", None, span)], bias)

    def _has_bias(self, name: str) -> bool:
        return (self._prefix + name).endswith(tuple(self.config.biased))

    def _read(self, name: str, rows: range | None, columns: range | None = None) -> Weights:
        name = self._prefix + name
        if name not in self._checkpoint.converted:
            return self._checkpoint.read(name, rows, columns)

        def read_narrow(rows: range) -> Weights:  # A whole embedding in fp32 can take gigabytes.
            part = self._checkpoint.read(name, rows, columns)
            return part.to(self.ops.dtype) if isinstance(part, Tensor) else part

        num_rows, width = self.config.tensor_shapes()[name]
        return by_rows(read_narrow, rows or range(num_rows), width, self.config.head_dim)

    def _vector(self, name: str, span: range | None = None) -> Tensor:
        vector = self._read(name, span)
        assert isinstance(vector, Tensor), "only matrices are quantized"
        return vector


def layers_of(config: ModelConfig, shard: Shard) -> range:
    """Those of this rank's stage. A matrix's cost in time is taken to follow its size."""
    heads = 2 * (config.num_heads + config.num_kv_heads)
    layer_rows = heads * config.head_dim + 3 * config.ffn_size
    head_cost = config.vocab_size / layer_rows
    return split_layers(config.num_layers, shard.num_stages, head_cost)[shard.stage]


def count_weight_bytes(checkpoint: Checkpoint, shard: Shard, dtype: torch.dtype) -> int:
    """The size of the matrices that a rank will hold, known before it reads any."""
    config = checkpoint.config

    def size(name: str, span: range, is_of_columns: bool = False) -> float:
        format = checkpoint.format_of(name)
        if format is None or (is_of_columns and not is_aligned(span)):
            return len(span) * config.hidden_size * dtype.itemsize
        return len(span) * config.hidden_size * format.bytes_per_weight

    vocabulary = shard.vocabularies(config.vocab_size)[shard.rank]
    ends = [EMBEDDING] if config.tied_embeddings else [EMBEDDING, HEAD]
    total = sum(size(name, vocabulary) for name in ends if shard.stage == 0)
    for layer in layers_of(config, shard):
        heads = shard.heads(layer, config.num_heads, config.num_kv_heads)
        queries, keys = scale(heads.query, config.head_dim), scale(heads.kv, config.head_dim)
        units = shard.ffn(layer, config.ffn_size)
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        total += size(f"{attention}.q_proj.weight", queries)
        total += sum(size(f"{attention}.{part}_proj.weight", keys) for part in "kv")
        total += size(f"{attention}.o_proj.weight", queries, is_of_columns=True)
        total += sum(size(f"{mlp}.{part}_proj.weight", units) for part in ("gate", "up"))
        total += size(f"{mlp}.down_proj.weight", units, is_of_columns=True)
    return round(total)


def describe_conversions(checkpoint: Checkpoint, dtype: torch.dtype) -> str:
    """What the matrices that cannot stay as they are in the file cost, over all ranks."""
    shapes, names = checkpoint.config.tensor_shapes(), {f: name for name, f in FORMATS.items()}
    targets, needed = set(), 0.0
    for name in checkpoint.converted:
        format = checkpoint.format_of(name)
        targets.add(names[format] if format else str(dtype).removeprefix("torch."))
        needed += math.prod(shapes[name]) * (format.bytes_per_weight if format else dtype.itemsize)
    types, sizes = zip(*checkpoint.converted.values(), strict=True)
    return (
        f"{len(types)} tensor(s) in {', '.join(sorted(set(types)))} have no kernels and are "
        f"converted to {', '.join(sorted(targets))}: {needed / 2**20:.1f} MiB of memory for "
        f"{sum(sizes) / 2**20:.1f} MiB of the file"
    )
