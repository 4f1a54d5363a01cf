"""What a decoder is made of: blocks of residual layers, and the embedding and head around them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.specs import (
    PLAIN_SUM,
    AttentionSpec,
    ConvSpec,
    Join,
    LayerCache,
    LayerState,
    Norm,
    StateSpec,
)
from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.loader import Frequencies, Loader, Split


class Layer(Protocol):
    """Attention, an MLP or the like. It reads the whole hidden state, as every rank has it.

    A layer only passes activations from one op of `step.ops` to the next, since a back end may
    record the calls once and replay them. Arithmetic of its own is an error (tracing.py).
    """

    @property
    def cache_spec(self) -> AttentionSpec | None:
        """What the layer keeps of each token, if anything. Recurrent state is `Loader.state`'s."""

    def __call__(self, x: Tensor, step: "ForwardPass") -> Tensor:
        """This rank's share of the output: [tokens, hidden]. The decoder sums the ranks' shares."""


@dataclass(frozen=True)
class ForwardPass:
    """What the layers share during one pass over a batch."""

    ops: AnyBackend
    batch: object  # in the back end's own form
    caches: Mapping[int, LayerCache]  # by hidden layer
    states: Mapping[StateSpec, LayerState]
    embed: Callable[[], Tensor]
    _rope_tables: dict[object, Tensor] = field(default_factory=dict)

    @cached_property
    def embeddings(self) -> Tensor:
        """The tokens' embeddings, before the model's scale. Only the first stage has them."""
        return self.embed()

    def rope_table(self, frequencies: Frequencies) -> Tensor:
        """Computed once in a pass for each distinct RoPE."""
        rope, values, axes = frequencies
        if rope not in self._rope_tables:
            self._rope_tables[rope] = self.ops.rope_table(self.batch, values, rope.amplitude, axes)
        return self._rope_tables[rope]

    def causal_conv(self, x: Tensor, spec: ConvSpec) -> Tensor:
        return self.ops.causal_conv(self.batch, x, self.states[spec], spec)


class Carried(NamedTuple):
    """The hidden state, and an update that it has yet to gain. The next norm's kernel adds that."""

    hidden: Tensor | None  # None until the first update has been added
    update: Tensor
    join: Join = PLAIN_SUM
    stream_weights: Tensor | None = None  # for `add_norm_streams`, if there are several streams


class Connection(Protocol):
    """A layer, and how it reads and updates the hidden state."""

    @property
    def layer(self) -> Layer: ...

    def __call__(self, carried: Carried, step: ForwardPass) -> Carried: ...


@dataclass(frozen=True)
class Residual:
    """hidden += layer(norm(hidden)), which costs one all-reduce. `join` may vary that sum."""

    norm: Norm | None
    layer: Layer
    join: Join = PLAIN_SUM
    is_summed: bool = False  # The layer returns the sum over the ranks, not this rank's share.

    def __call__(self, carried: Carried, step: ForwardPass) -> Carried:
        x, hidden = step.ops.add_norm(carried.update, carried.hidden, self.norm, carried.join)
        x = self.layer(x, step)
        return Carried(hidden, x if self.is_summed else step.ops.all_reduce(x), self.join)


Block = Sequence[Connection]  # what config.json counts as one hidden layer


def pre_norm_block(
    load: Loader, config: DecoderConfig, attention: Layer, mlp: Layer, scale: float = 1.0
) -> Sequence[Residual]:
    """Llama's arrangement: attention and then an MLP, each behind an RMS norm."""
    return (
        Residual(load.norm("input_layernorm", config.hidden_size), attention, Join(scale=scale)),
        Residual(load.norm("post_attention_layernorm", config.hidden_size), mlp, Join(scale=scale)),
    )


def sandwich_block(
    load: Loader, config: DecoderConfig, attention: Layer, mlp: Layer, post_eps: float | None = None
) -> Sequence[Residual]:
    """Gemma's arrangement: each of the two layers has a norm after it too."""
    width, post = config.hidden_size, replace(load, norm_eps=post_eps or load.norm_eps)
    first = Join(post.norm("post_attention_layernorm", width))
    second = Join(post.norm("post_feedforward_layernorm", width))
    return (
        Residual(load.norm("input_layernorm", width), attention, first),
        Residual(load.norm("pre_feedforward_layernorm", width), mlp, second),
    )


class Ends:
    """The embedding, the final norm and the head. Ranks split the vocabulary between them."""

    def __init__(
        self,
        config: DecoderConfig,
        load: Loader,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_softcap: float | None = None,  # A logit x becomes softcap * tanh(x / softcap).
        embedding_norm: bool = False,  # one without weights
        norm_name: str | None = "model.norm",
    ) -> None:
        self.hidden_width = config.hidden_size  # as it passes between pipeline stages
        norm = load.norm(None, config.hidden_size) if embedding_norm else None
        self.embedding_join = Join(norm, embedding_scale)
        self.logit_softcap = logit_softcap
        self.vocabularies = load.shard.vocabularies(config.vocab_size)  # every rank's
        self.vocabulary = self.vocabularies[load.shard.rank]
        if load.shard.stage == 0:  # In a pipeline the first stage runs the head too.
            width, rows = config.hidden_size, [Split(self.vocabulary, config.vocab_size)]
            self.embedding = self.head = load.column_parallel("model.embed_tokens", width, rows)
            if not config.tie_word_embeddings:
                self.head = load.column_parallel("lm_head", width, rows)
        # The head is linear, so scaling its input scales the logits.
        self.norm = load.norm(norm_name, config.hidden_size, logit_scale)

    def settle(self, ops: AnyBackend, carried: Carried) -> Tensor:
        """Return the hidden state in fp32, for the next pipeline stage."""
        return ops.add_norm(carried.update, carried.hidden, None, carried.join)[1]

    def finish(self, ops: AnyBackend, carried: Carried) -> Tensor:
        """Return the head's input."""
        return ops.add_norm(carried.update, carried.hidden, self.norm, carried.join)[0]
