"""What a layer tells the ops of backends/base.py: the form of its norms, caches and experts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llama_serve.parallel.step import BLOCK_SIZE

Stack = Any  # one projection of all experts, in a back end's own layout

MAX_CODE = 127  # the largest magnitude in an int8 KV cache
MIN_PEAK = 1e-20  # A vector of zeros is scaled as if this were its largest magnitude.
MAX_HADAMARD_SIZE = 128


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # fp32
    eps: float


@dataclass(frozen=True)
class Join:
    """How a layer's output x joins the residual stream: gain * (residual + scale * norm(x))."""

    norm: Norm | None = None  # a post-norm, as in Gemma
    scale: float = 1.0
    gain: Tensor | None = None  # fp32 [1]


PLAIN_SUM = Join()


class Activation(NamedTuple):
    """A gated activation: g * sigmoid(slope * g + cubic * g ** 3) * (up + up_offset).

    g is the gate, at most `limit`, and `up` is held within `limit` of zero. One formula covers
    SiLU, the tanh form of GELU, and gpt-oss's clamped SwiGLU.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0
    is_sigmoid: bool = False  # leaves out the first factor, g


SILU, SIGMOID = Activation(), Activation(is_sigmoid=True)
GELU_TANH = Activation(math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature, which keeps attention sharp late in a long context.

    A query is multiplied by 1 + beta * ln(1 + floor(position / interval)).
    """

    beta: float
    interval: int


@dataclass(frozen=True)
class IndexerSpec:
    """Sparse attention: a query sees its best `top_k` whole groups of keys, and its unfinished one.

    A group's score is the sum over the heads of ReLU(query . the group's key).
    """

    num_heads: int
    head_dim: int
    top_k: int
    group_size: int  # in tokens; it divides BLOCK_SIZE
    query_norm: Norm
    key_norm: Norm

    def cache_shape(self, num_blocks: int) -> tuple[int, ...]:
        """The groups' keys lie in blocks of their own, which have the KV blocks' numbers."""
        return num_blocks, BLOCK_SIZE // self.group_size, self.head_dim


class IndexInputs(NamedTuple):
    """The last two count only for a token that ends a group."""

    queries: Tensor  # [tokens, head_dim + heads * head_dim], whose first part is not read
    rope_table: Tensor
    keys: Tensor  # [tokens, head_dim]: the mean of the group's raw keys
    key_rope_table: Tensor  # the row of the group's first token


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, as far as this rank holds it."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # how many keys a query sees, its own included
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_dim)
    query_scaling: QueryScaling | None = None
    value_norm: Norm | None = None
    softcap: float | None = None  # A scaled score s becomes softcap * tanh(s / softcap).
    sinks: Tensor | None = None  # fp32 [heads]: the score of one more key, whose value is zero
    writes_cache: bool = True  # If not, `qkv` has only queries, for another layer's cache.
    # In latent attention, there is one KV head, and a key's first dimensions are also its value.
    latent_rank: int = 0
    indexer: IndexerSpec | None = None
    # Whether a query also sees the keys of `Step.lookaheads`. A window limits only earlier keys.
    bidirectional_images: bool = False

    @property
    def value_dim(self) -> int:
        return self.latent_rank or self.head_dim

    @property
    def num_parts(self) -> int:
        """The vectors that the cache holds of a token in each KV head: a key, and often a value."""
        return 1 if self.latent_rank else 2

    @property
    def num_kv_values(self) -> int:
        """The numbers that one token adds to the KV cache."""
        return self.writes_cache * self.num_parts * self.num_kv_heads * self.head_dim

    @property
    def hadamard_size(self) -> int:
        """How many neighbouring dimensions of a key an int8 cache mixes. See LayerCache."""
        return math.gcd(self.head_dim, self.value_dim, MAX_HADAMARD_SIZE)

    def scales_shape(self, num_blocks: int) -> tuple[int, ...]:
        """An int8 cache's scales lie alike in every back end: the keys', then the values'."""
        return num_blocks, self.num_kv_heads, 2, BLOCK_SIZE

    def count_block_bytes(
        self, dtype: torch.dtype, kv_dtype: torch.dtype, num_values: int | None = None
    ) -> int:
        """The memory that a block of this layer's cache takes. Index keys stay in `dtype`.

        `num_values` counts the block's keys and values, if a back end pads them.
        """
        size = BLOCK_SIZE * self.num_kv_values if num_values is None else num_values
        size *= kv_dtype.itemsize
        if kv_dtype == torch.int8 and self.writes_cache:
            size += math.prod(self.scales_shape(1)) * torch.float32.itemsize
        if self.indexer:
            size += math.prod(self.indexer.cache_shape(1)) * dtype.itemsize
        return size

    def check_size(self, max_head_dim: int) -> str | None:
        """Why kernels with this limit cannot run it. Latent keys may have an eighth more."""
        if self.value_dim > max_head_dim or self.head_dim - self.value_dim > max_head_dim // 8:
            return f"its kernels take heads of up to {max_head_dim}, not {self.head_dim}"
        if self.indexer and self.indexer.head_dim > max_head_dim // 2:
            return f"its kernels take indexer heads of up to {max_head_dim // 2}"
        return None

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale


class LatentInputs(NamedTuple):
    """RoPE turns `rope_dim` = head_dim - latent_rank dimensions, in pairs of neighbours."""

    queries: Tensor  # [tokens, heads * latent_rank], with the keys' projection absorbed
    rope_queries: Tensor  # [tokens, heads * rope_dim]
    keys: Tensor  # [tokens, head_dim]: the latent, which `key_norm` applies to, then RoPE's part


class LayerCache(NamedTuple):
    """One layer's KV cache.

    If `blocks` is int8, each token's key and value in each head has a scale, which takes its
    largest magnitude to MAX_CODE. A few outlier channels would leave a key's other channels few
    levels, so keys first go through an orthonormal Hadamard transform, which spreads the outliers.
    Queries go through it too, which keeps their products with the keys.

    In latent attention the values' scale is the latent's, and the keys' is that of RoPE's part.
    The values are then transformed keys, so the result is transformed again, which undoes that.
    """

    blocks: Tensor  # in the back end's own layout
    group: int = 0  # the cache group whose block tables lead to them
    index_keys: Tensor | None = None  # of the layer's indexer
    scales: Tensor | None = None  # fp32, if `blocks` is int8


@dataclass(frozen=True, eq=False)
class ConvSpec:
    """A depthwise causal convolution, whose state is a sequence's last inputs."""

    filters: Tensor  # fp32 [taps, width], the oldest input's first
    width: int
    num_taps: int
    dilation: int = 1
    has_silu: bool = False  # after the sum

    @property
    def num_past(self) -> int:
        """How many earlier tokens an output depends on."""
        return (self.num_taps - 1) * self.dilation

    def check_size(self, max_head_dim: int) -> str | None:
        return None

    @property
    def state_size(self) -> int:
        return self.num_past * self.width

    @property
    def log_width(self) -> int:
        return self.width


@dataclass(frozen=True, eq=False)
class DeltaSpec:
    """The gated delta rule, as far as this rank holds it. A value head's state S is [key, value].

    With k and q of unit length, and q then divided by sqrt(key_dim), each token does:

        S *= exp(-exp(log_rate) * softplus(a + time_bias))
        S += k * (sigmoid(b) * (v - k @ S))
        output = norm(q @ S) * silu(z)
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    log_rates: Tensor  # fp32 [value heads]
    time_biases: Tensor
    norm: Norm
    # Whether value head j has key head j % num_key_heads, as in GGUF files. Otherwise neighbours
    # share a key head.
    is_tiled: bool = False
    gate_is_sigmoid: bool = False  # in place of SiLU

    def check_size(self, max_head_dim: int) -> str | None:
        """Why kernels with this limit for attention cannot run it. They take half as much here."""
        if (size := max(self.key_dim, self.value_dim)) > max_head_dim // 2:
            return f"its kernels take recurrent heads of up to {max_head_dim // 2}, not {size}"
        return None

    @property
    def state_size(self) -> int:
        return self.num_value_heads * self.key_dim * self.value_dim

    @property
    def log_width(self) -> int:
        """A row of the draft log has a token's k, v, b and a, or what a back end makes of them."""
        return self.num_key_heads * self.key_dim + self.num_value_heads * (self.value_dim + 2)


StateSpec = ConvSpec | DeltaSpec  # Each object has its own LayerState, so none equals another.


class LayerState(NamedTuple):
    slots: Tensor  # fp32 [slots, Backend.state_size]
    log: Tensor  # fp32 [rows, log_width]: the inputs of draft tokens (parallel/state_plan.py)


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts chooses each token's `top_k` experts, and weighs them."""

    num_experts: int
    top_k: int
    is_sigmoid: bool = False  # of each logit, as its score; otherwise the softmax of all
    renormalizes: bool = True  # The chosen scores are divided by their sum.
    scale: float = 1.0  # of the weights, after that
    has_bias: bool = False  # which is added to the scores for choosing, but not for weighing
    # The experts lie in equal groups, each ranked by the sum of its best two. Only the experts of
    # the best `top_groups` may be chosen.
    num_groups: int = 1
    top_groups: int = 1
    has_logit_bias: bool = False
    has_expert_scales: bool = False  # a last factor on each expert's weight


@dataclass(frozen=True)
class Router:
    routing: Routing
    weight: Tensor  # fp32 [experts, hidden]. Rounding it would change which experts are chosen.
    bias: Tensor | None = None  # This and the rest are fp32 [experts], if the Routing has them.
    logit_bias: Tensor | None = None
    expert_scales: Tensor | None = None


@dataclass(frozen=True)
class ExpertMlps:
    gate_up: Stack
    down: Stack
    activation: Activation = SILU
    gate_up_bias: Tensor | None = None  # fp32 [experts * outputs]
    down_bias: Tensor | None = None
    # LoRA: a projection's result gains its input times the first stack and then the second.
    gate_up_term: tuple[Stack, Stack] | None = None
    down_term: tuple[Stack, Stack] | None = None
