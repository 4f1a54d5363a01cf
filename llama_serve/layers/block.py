"""What a decoder is made of: blocks of residual layers, and the embedding and head around them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from llama_serve.backends.base import PLAIN_SUM, AnyBackend, AttentionSpec, Join, LayerCache, Norm
from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.loader import Frequencies, Loader, Split


class Layer(Protocol):
    """Attention, an MLP or the like. It reads the whole hidden state, as every rank has it.

    A layer only passes activations from one op of `step.ops` to the next, since a back end may
    record the calls once and replay them. Arithmetic of its own is an error (tracing.py).
    """

    @property
    def cache_spec(self) -> AttentionSpec | None:
        """What the layer keeps of each token, if anything."""

    def __call__(self, x: Tensor, step: "ForwardPass") -> Tensor:
        """This rank's share of the output: [tokens, hidden]. The decoder sums the ranks' shares."""


@dataclass(frozen=True)
class ForwardPass:
    """What the layers share during one pass over a batch."""

    ops: AnyBackend
    batch: object  # in the back end's own form
    caches: Mapping[int, LayerCache]  # by hidden layer
    _rope_tables: dict[object, Tensor] = field(default_factory=dict)

    def rope_table(self, frequencies: Frequencies) -> Tensor:
        """Computed once in a pass for each distinct RoPE."""
        rope, values = frequencies
        if rope not in self._rope_tables:
            self._rope_tables[rope] = self.ops.rope_table(self.batch, values, rope.amplitude)
        return self._rope_tables[rope]


@dataclass(frozen=True)
class Residual:
    """hidden += layer(norm(hidden)), which costs one all-reduce. `join` may vary that sum."""

    norm: Norm | None
    layer: Layer
    join: Join = PLAIN_SUM
    is_summed: bool = False  # The layer returns the sum over the ranks, not this rank's share.


Block = Sequence[Residual]  # what config.json counts as one hidden layer


def pre_norm_block(
    load: Loader, config: DecoderConfig, attention: Layer, mlp: Layer, scale: float = 1.0
) -> Block:
    """Llama's arrangement: attention and then an MLP, each behind an RMS norm."""
    return (
        Residual(load.norm("input_layernorm", config.hidden_size), attention, Join(scale=scale)),
        Residual(load.norm("post_attention_layernorm", config.hidden_size), mlp, Join(scale=scale)),
    )


class Ends:
    """The embedding, the final norm and the head. Ranks split the vocabulary between them."""

    def __init__(
        self,
        config: DecoderConfig,
        load: Loader,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        self.embedding_join = Join(scale=embedding_scale)
        self.vocabularies = load.shard.vocabularies(config.vocab_size)  # every rank's
        self.vocabulary = self.vocabularies[load.shard.rank]
        if load.shard.stage == 0:  # In a pipeline the first stage runs the head too.
            width, rows = config.hidden_size, [Split(self.vocabulary, config.vocab_size)]
            self.embedding = self.head = load.column_parallel("model.embed_tokens", width, rows)
            if not config.tie_word_embeddings:
                self.head = load.column_parallel("lm_head", width, rows)
        # The head is linear, so scaling its input scales the logits.
        self.norm = load.norm("model.norm", config.hidden_size, logit_scale)
