"""The operations that a model is written against.

Activations are [tokens, width] tensors in whichever dtype the back end likes. The model hands
them from one operation to the next and never computes on them itself, so that a back end can
record a step once and replay it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llama_serve.backends.specs import (
    PLAIN_SUM,
    SILU,
    Activation,
    AttentionSpec,
    ConvSpec,
    DeltaSpec,
    ExpertMlps,
    IndexerSpec,
    IndexInputs,
    Join,
    LatentInputs,
    LayerCache,
    LayerState,
    Norm,
    Router,
    Stack,
    StateSpec,
)
from llama_serve.backends.transfer import Download
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Ints, Step
from llama_serve.quant.format import Weights
from llama_serve.quant.ngram_table import NgramTable

Matrix = TypeVar("Matrix")  # weights, in the back end's own layout
Batch = TypeVar("Batch")  # a Step, in the form that its kernels read

Table = Any  # an NgramTable, as a back end's `embed_ngrams` takes it

# (a step, its token ids on the device, its `lay_out` on the device) -> hidden states
Replay = Callable[[Step, Tensor, Tensor], Tensor]

# One row of logits' sampling settings. A temperature or top_k of 0 switches that stage off.
DRAW = np.dtype(
    [("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4"), ("key", "u4")]
)
Draws = NDArray[np.void]
NO_TOKEN = -1  # sampled where the logits are not finite, or every token is banned


class Backend(ABC, Generic[Matrix, Batch]):
    name: str
    quantized_input_unit = 1  # A quantized matrix's inputs are padded to a multiple of this.

    def __init__(
        self, group: Group, dtype: torch.dtype, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.group = group
        self.device = group.device
        self.dtype = dtype  # of weights that are not quantized
        self.kv_dtype = kv_dtype or dtype  # of a model's KV cache: `dtype`, or int8

    def find_unsupported(self, spec: AttentionSpec | StateSpec) -> str | None:
        """Why the kernels cannot run this layer, or None if they can. Asked before loading."""
        return None

    def vector(self, values: Tensor) -> Tensor:
        """Keep a small tensor, such as a norm's weights, in fp32."""
        return values.to(self.device, torch.float32, copy=True).contiguous()

    @abstractmethod
    def matrix(self, parts: Sequence[Weights], bias: Tensor | None = None) -> Matrix:
        """Keep a copy of `parts`, each [outputs, inputs], stacked. Quantized ones stay so."""

    @abstractmethod
    def stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        """Keep one matrix for each expert, whose parts `read` gives. All are of the same form."""

    def host_stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        """As `stack`, in host memory. A back end that may run on a GPU overrides this."""
        return self.stack(read, num_experts)

    @abstractmethod
    def cache_shape(self, spec: AttentionSpec, num_blocks: int) -> tuple[int, ...]: ...

    def cache(
        self, spec: AttentionSpec, num_blocks: int, group: int = 0, dtype: torch.dtype | None = None
    ) -> LayerCache:
        """One layer's KV cache, in `kv_dtype` by default. The ops take a cache of either type.

        It is left unwritten, so the OS commits memory only on use.
        """
        empty, dtype = partial(torch.empty, device=self.device), dtype or self.kv_dtype
        index_keys = scales = None
        if spec.indexer:
            index_keys = empty(spec.indexer.cache_shape(num_blocks), dtype=self.dtype)
        if dtype == torch.int8:
            scales = empty(spec.scales_shape(num_blocks), dtype=torch.float32)
        blocks = empty(self.cache_shape(spec, num_blocks), dtype=dtype)
        return LayerCache(blocks, group, index_keys, scales)

    def state_size(self, spec: StateSpec) -> int:
        """The numbers in one state slot of a layer, with any padding."""
        return spec.state_size

    def state(self, spec: StateSpec, num_slots: int, num_log_rows: int) -> LayerState:
        """One recurrent layer's state slots and draft log, unwritten like a KV cache."""
        shapes = (num_slots, self.state_size(spec)), (num_log_rows, spec.log_width)
        return LayerState(*(torch.empty(shape, device=self.device) for shape in shapes))

    def ngram_table(self, table: NgramTable) -> Table:
        """Prepare to look up rows in a table, which stays where it is."""
        return table

    @abstractmethod
    def read_cache(self, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        """A cache's `blocks` as [slots, num_parts, kv_heads, head_dim], for comparisons."""

    def stage_input(self, max_tokens: int, width: int) -> Tensor:
        """An fp32 buffer from which a captured step reads the previous pipeline stage's output."""
        return torch.ones(max_tokens, width, device=self.device)

    @abstractmethod
    def capture(self, forward: Callable[[Batch], Tensor], max_tokens: int) -> Replay:
        """Prepare to run `forward` on any step. A result is valid until the next replay."""

    def lay_out(self, step: Step) -> Ints:
        """What a replay needs on the device besides token ids. It is uploaded with them."""
        return np.empty(0, np.int32)

    def download(self, words: Tensor) -> Download:
        return Download(words)

    @abstractmethod
    def embed(self, batch: Batch, table: Matrix, first_id: int) -> Tensor:
        """Each token's row of a table that starts at `first_id`; zeros for ids outside it."""

    @abstractmethod
    def embed_images(self, batch: Batch, x: Tensor, scale: float) -> Tensor:
        """x with `scale` times `Step.image_rows` at `Step.image_tokens`. It may overwrite x.

        A rank that lacks the rows writes zeros, so that the sum over the ranks has them once.
        """

    @abstractmethod
    def read_token_ids(self, batch: Batch, width: int, origin: int) -> Tensor:
        """Each token's id minus `origin`, in fp32 and `width` times over."""

    @abstractmethod
    def embed_ngrams(self, ids: Tensor, table: Table, end_id: int) -> Tensor:
        """Each head's row for the n-gram that a token ends: [tokens, heads * width].

        `ids` is fp32 [tokens, ngram_size]: the token's id and then the earlier ones, each minus
        `end_id`. Tokens before an earlier `end_id` count as `end_id` too.
        """

    @abstractmethod
    def read_stage_input(self, batch: Batch, stage_input: Tensor) -> Tensor:
        """The first rows of `stage_input`, one for each token."""

    @abstractmethod
    def rope_table(
        self, batch: Batch, frequencies: Tensor, amplitude: float, axes: Tensor | None = None
    ) -> Tensor:
        """Cosines, then sines, of each token's RoPE angles: [tokens, 2 * pairs].

        `frequencies` is [variants, pairs]. A token takes the row that `Step.rope_variants` names.
        `axes` is int32 [pairs]: which of a token's `Step.rope_shifts` each pair's position gains.
        """

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrices: Stack) -> Tensor:
        """Each head of x times its own matrix: [tokens, heads * outputs]."""

    @abstractmethod
    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        """x + scale * other."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, join: Join = PLAIN_SUM
    ) -> tuple[Tensor, Tensor]:
        """Join x to the residual. Return that sum's RMS norm, if any, and the sum in fp32.

        It may overwrite both inputs.
        """

    @abstractmethod
    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        rope_table: Tensor | None,
        cache: LayerCache,
        spec: AttentionSpec,
        selection: Tensor | None = None,  # from `select_keys`, if the spec has an indexer
    ) -> Tensor:
        """Rotate queries and keys, cache keys and values, and attend. It may overwrite `qkv`.

        If `rope_table` is narrower than a head, only the head's first dimensions are rotated.
        Without one, none is.
        All of a step's writes come before its reads, because a sequence may share KV blocks that
        another one fills in the same step. Blocks wholly behind a window may hold anything.
        """

    @abstractmethod
    def select_keys(
        self, batch: Batch, inputs: IndexInputs, cache: LayerCache, spec: IndexerSpec
    ) -> Tensor:
        """Cache the keys of the groups that the step completes, and choose each token's groups.

        Queries and keys are normed and rotated first. The result is in the back end's own form.
        """

    @abstractmethod
    def latent_attention(
        self,
        batch: Batch,
        inputs: LatentInputs,
        rope_table: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
    ) -> Tensor:
        """As `attention`, over the compressed cache of multi-head latent attention (MLA).

        The result is each head's mixture of latents: [tokens, heads * latent_rank].
        """

    @abstractmethod
    def causal_conv(self, batch: Batch, x: Tensor, state: LayerState, spec: ConvSpec) -> Tensor:
        """Convolve the first `spec.width` columns of x over each sequence's tokens.

        Like `delta_rule`, it reads, replays, saves and logs as `Step.state_plan` says. A sequence
        starts from zeros, and a slot that no step has saved to may hold anything.
        """

    @abstractmethod
    def delta_rule(
        self, batch: Batch, qkv: Tensor, ba: Tensor, z: Tensor, state: LayerState, spec: DeltaSpec
    ) -> Tensor:
        """The gated delta rule: [tokens, value heads * value_dim]. It may overwrite qkv and ba.

        `qkv` has all queries, all keys and all values, and `ba` all b and all a. Only the last
        columns of `z` are read.
        """

    @abstractmethod
    def add_norm_streams(
        self,
        x: Tensor,
        streams: Tensor | None,
        weights: Tensor | None,
        norm: Norm | None,
        count: int,
        width: int,
    ) -> tuple[Tensor, Tensor]:
        """As `add_norm`, for `count` residual streams of `width`, each of which is normed alone.

        x is as wide as all the streams, or else is added to each. The last `count` columns of
        `weights` are logits: a stream takes x times 2 * sigmoid(logit / count). It may overwrite
        `streams`, but not x.
        """

    @abstractmethod
    def mix_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        """The mean over the `count` streams of stream * sigmoid(gate)."""

    @abstractmethod
    def gate_streams(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        """For each stream, the value times sigmoid(signed root of query . key / sqrt(width))."""

    @abstractmethod
    def silu(self, x: Tensor, width: int, scale: float) -> Tensor:
        """SiLU of `scale` times the first `width` columns of x."""

    @abstractmethod
    def sigmoid_gate(self, values: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Each row of `values` times sigmoid(its row of x . weight). It may overwrite `values`."""

    @abstractmethod
    def act_and_mul(
        self, gate: Tensor, activation: Activation = SILU, up: Tensor | None = None
    ) -> Tensor:
        """A gated activation. Without `up`, `gate` holds both, side by side."""

    @abstractmethod
    def route(self, batch: Batch, x: Tensor, router: Router) -> Tensor:
        """Each token's experts, best first, then their weights: fp32 [tokens, 2 * top_k].

        Routes are data, so a recorded step or a graph holds whichever experts are chosen.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, routes: Tensor, mlps: ExpertMlps, base: Tensor | None = None
    ) -> Tensor:
        """`base` plus the weighted sum of each token's experts, which are gated MLPs."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        return self.group.all_reduce(x)

    def gather(self, x: Tensor, columns: Sequence[range]) -> Tensor:
        """Every rank's `columns`, side by side. Only rank 0's result has a meaning."""
        return self.group.gather(x, columns)

    @abstractmethod
    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In these `rows` of fp32 `logits`, set each token that the row's mask bans to -inf.

        `masks` is int32, [len(rows), ceil(vocabulary / 32)]. Token t is allowed if bit t % 32 of
        word t // 32 is set, as llguidance has it.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, uploaded: Tensor) -> Tensor:
        """One int32 token for each row of fp32 `logits`, which it may overwrite.

        `uploaded` is `draws` on the device, as int32 words: [rows, fields].

        After temperature, top_k, top_p and min_p, the token with the greatest probability / noise
        wins, where the noise is exponential and a hash of (key, token). Unlike a search of the
        cumulative sum, that race is hardly ever decided by rounding.
        """


AnyBackend = Backend[Any, Any]
