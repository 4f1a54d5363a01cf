"""The per-layer embeddings of Gemma 4 E2B and E4B, which the hidden state gates into each layer.

A token's row of a second table is mixed with a projection of its ordinary embedding:

    mixture = (norm(projection(embedding)) + sqrt(size) * row) / sqrt(2)

The embedding's scale and the projection's cancel. Ranks split the table's vocabulary. The output is
linear in the mixture, so the layer's one all-reduce also gathers the row.
"""

import math

from torch import Tensor

from llama_serve.layers.block import ForwardPass
from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import find_activation


class PerLayerEmbedding:
    cache_spec = None

    def __init__(self, load: Loader, config: DecoderConfig, size: int, activation: str) -> None:
        width, total = config.hidden_size, config.num_hidden_layers * size
        model, own = load.root / "model", range(load.layer * size, (load.layer + 1) * size)
        ids = load.shard.vocabularies(config.vocab_size)[load.shard.rank]
        self.table = model.part("embed_tokens_per_layer", (config.vocab_size, total), [ids], own)
        self.first_id, self.table_scale = ids.start, math.sqrt(size / 2)
        self.projection = model.part("per_layer_model_projection", (total, width), [own])
        share = math.sqrt(0.5) if load.shard.rank == 0 else 0.0  # once in the ranks' sum
        self.norm = model.norm("per_layer_projection_norm", size, share)
        self.gate = load.replicated("per_layer_input_gate", width, size)
        self.output = load.replicated("per_layer_projection", size, width)
        self.activation = find_activation(activation)

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        ops = step.ops
        projected = ops.rms_norm(ops.linear(step.embeddings, self.projection), self.norm)
        mixed = ops.add(
            projected, ops.embed(step.batch, self.table, self.first_id), self.table_scale
        )
        gated = ops.act_and_mul(ops.linear(x, self.gate), self.activation, mixed)
        return ops.linear(gated, self.output)
