"""The back-end interface over the C++ kernels. Activations are fp32 whatever the weights are."""

import logging
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llama_serve.backends.base import Backend, Draws, Replay
from llama_serve.backends.cpu.build import build
from llama_serve.backends.cpu.memory import map_huge_pages, map_shared
from llama_serve.backends.cpu.packing import Matrix, Packer, Stack
from llama_serve.backends.cpu.read_pattern import ReadTuner
from llama_serve.backends.cpu.replay import Argument, Library, Program
from llama_serve.backends.mapped_table import MappedTable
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
    StateSpec,
)
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE, Step
from llama_serve.quant.format import Weights
from llama_serve.quant.ngram_table import NgramTable

log = logging.getLogger(__name__)


class CpuBackend(Backend[Matrix, Tensor]):
    """The kernels' structs (Batch, Matrix and so on) are passed as tensors of 64-bit words."""

    name = "cpu"

    def __init__(
        self,
        group: Group,
        dtype: torch.dtype,
        num_threads: int,
        timeout_s: float,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group, dtype, kv_dtype)
        self.library = Library(build(dtype), num_threads)
        self._read_tuner = ReadTuner(self.library)
        self._packer = Packer(self.library, dtype, self._read_tuner)
        self._recording: Program | None = None
        self._peers = self._meet_peers(timeout_s) if group.size > 1 else None

    def _meet_peers(self, timeout_s: float) -> Tensor | None:
        group = self.group
        # Every stage takes part in these, even one whose own ranks share no memory.
        pids, ranks = map(group.all_gather_int_in_stage, (os.getpid(), group.world_rank))
        self._mailboxes = map_shared(group, group.size * self.library.constant("mailbox_bytes"))
        if self._mailboxes is None:
            log.info("the ranks share no memory, so their collectives go through gloo")
            return None
        self._ids = torch.tensor([pids, ranks])
        mailboxes, timeout_ms = self._mailboxes.data_ptr(), int(timeout_s * 1000)
        ids = (row.data_ptr() for row in self._ids)
        return torch.tensor([mailboxes, group.rank, group.size, timeout_ms, *ids])

    def matrix(self, parts: Sequence[Weights], bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(parts, None if bias is None else self.vector(bias))

    def stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        return self._packer.pack_stack(read, num_experts)

    def ngram_table(self, table: NgramTable) -> MappedTable:
        return MappedTable.of(table, self.device)

    def state_size(self, spec: StateSpec) -> int:
        if isinstance(spec, ConvSpec):
            return spec.state_size
        width = self.library.padded(spec.value_dim, "panel_size")
        return spec.num_value_heads * spec.key_dim * width

    def state(self, spec: StateSpec, num_slots: int, num_log_rows: int) -> LayerState:
        slots, log = super().state(spec, num_slots, num_log_rows)
        if slots.nbytes:  # A first write to small pages would take longer than the step itself.
            slots = map_huge_pages(slots.nbytes).view(slots.dtype).view(slots.shape)
        return LayerState(slots, log)

    def find_unsupported(self, spec: AttentionSpec | StateSpec) -> str | None:
        return spec.check_size(self.library.constant("max_head_dim"))

    def cache_shape(self, spec: AttentionSpec, num_blocks: int) -> tuple[int, ...]:
        width = self.library.padded(spec.head_dim, "panel_size")
        return spec.num_kv_heads, num_blocks, spec.num_parts * BLOCK_SIZE, width

    def read_cache(self, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        keys, *values = cache.blocks.split(BLOCK_SIZE, dim=2)  # kv_cache.h has the layout.
        keys = keys.reshape(*keys.shape[:2], -1, BLOCK_SIZE).mT
        # tile.h interleaves the two halves of each panel of bf16.
        if self.dtype == torch.bfloat16 and cache.scales is None:
            lanes = self.library.constant("panel_size") // 2
            values = [v.unflatten(3, (-1, lanes, 2)).mT.flatten(3) for v in values]
        return torch.stack([keys, *values])[..., : spec.head_dim].flatten(2, 3).permute(2, 0, 1, 3)

    def capture(self, forward: Callable[[Tensor], Tensor], max_tokens: int) -> Replay:
        self._read_tuner.tune()
        batch = torch.zeros(14, dtype=torch.int64)  # batch.h's struct, which each replay fills in
        program = self._recording = Program(self.library, max_tokens)
        try:
            hidden = forward(batch)
        finally:
            self._recording = None
        words = batch.numpy()

        def replay(step: Step, token_ids: Tensor, _layout: Tensor) -> Tensor:
            counts = len(step.token_starts) - 1, step.group_stride, len(step.image_tokens)
            arrays = (
                *(step.positions, step.token_starts, step.block_tables, step.table_starts),
                *(step.rope_variants, step.rope_shifts, step.lookaheads),
                *(step.image_tokens, step.image_rows, step.state_plan),
            )
            words[:] = *counts, token_ids.data_ptr(), *(len(a) and a.ctypes.data for a in arrays)
            program.run(len(step.positions))
            return hidden[: len(step.positions)]

        return replay

    def embed(self, batch: Tensor, table: Matrix, first_id: int) -> Tensor:
        (run,) = table.runs
        y = self._output(batch, table.num_inputs)
        return self._emit(f"embed{run.suffix}", batch, run.header, first_id, y=y)

    def embed_images(self, batch: Tensor, x: Tensor, scale: float) -> Tensor:
        return self._emit("embed_images", batch, float(scale), x.shape[1], y=x)

    def read_token_ids(self, batch: Tensor, width: int, origin: int) -> Tensor:
        return self._emit("read_token_ids", batch, width, origin, y=self._output(batch, width))

    def embed_ngrams(self, ids: Tensor, table: MappedTable, end_id: int) -> Tensor:
        shape, scale = table.source.shape, float(table.source.scale)
        y = self._output(ids, shape.num_heads * shape.width)
        return self._emit("embed_ngrams", ids, end_id, table.header, table.levels, scale, y=y)

    def read_stage_input(self, batch: Tensor, stage_input: Tensor) -> Tensor:
        return stage_input  # Each replay says how many rows count.

    def rope_table(
        self, batch: Tensor, frequencies: Tensor, amplitude: float, axes: Tensor | None = None
    ) -> Tensor:
        num_pairs = frequencies.shape[1]
        y = self._output(batch, 2 * num_pairs)
        return self._emit("rope_table", batch, frequencies, axes, float(amplitude), num_pairs, y=y)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        y = self._output(x, matrix.num_outputs)
        for run in matrix.runs:
            place = run.first_output, matrix.num_outputs
            self._emit(f"linear{run.suffix}", x, run.header, run.bias, *place, y=y)
        return y

    def linear_by_head(self, x: Tensor, matrices: Stack) -> Tensor:
        num_heads, width = matrices.header[:2].tolist()
        return self._emit(
            "linear_by_head", x, matrices.header, y=self._output(x, num_heads * width)
        )

    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        width = x.shape[1]
        return self._emit("add", x, other, float(scale), width, y=self._output(x, width))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        width = x.shape[1]
        return self._emit("norm_rows", x, *_unpack(norm), width, y=self._output(x, width))

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, join: Join = PLAIN_SUM
    ) -> tuple[Tensor, Tensor]:
        total, width = x if residual is None else residual, x.shape[1]
        y = self._output(x, width) if norm else total
        how = *_unpack(join.norm), float(join.scale), join.gain
        return self._emit("add_norm", x, *how, total, *_unpack(norm), width, y=y), total

    def attention(
        self,
        batch: Tensor,
        qkv: Tensor,
        rope_table: Tensor | None,
        cache: LayerCache,
        spec: AttentionSpec,
        selection: Tensor | None = None,
    ) -> Tensor:
        header = _describe_cache(cache, spec)
        rope = rope_table, 0 if rope_table is None else rope_table.shape[1]
        norms = *_unpack(spec.query_norm), *_unpack(spec.key_norm), *_unpack(spec.value_norm)
        scaling = spec.query_scaling
        growth = (float(scaling.beta), scaling.interval) if scaling else (0.0, 0)
        self._emit("rotate_and_cache", batch, header, *rope, *norms, *growth, qkv.shape[1], y=qkv)
        return self._attend(batch, header, qkv, spec, selection)

    def select_keys(
        self, batch: Tensor, inputs: IndexInputs, cache: LayerCache, spec: IndexerSpec
    ) -> Tensor:
        sizes = spec.num_heads, spec.head_dim, spec.top_k, spec.group_size
        header = torch.tensor([cache.group, *sizes, inputs.rope_table.shape[1]])
        norms = *_unpack(spec.query_norm), *_unpack(spec.key_norm)
        y = self._output(inputs.keys, 1 + 2 * (spec.top_k + 1))  # indexer.h's Selection
        return self._emit("select_keys", batch, header, cache.index_keys, *inputs, *norms, y=y)

    def latent_attention(
        self,
        batch: Tensor,
        inputs: LatentInputs,
        rope_table: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
    ) -> Tensor:
        header, norm = _describe_cache(cache, spec), _unpack(spec.key_norm)
        queries = self._output(inputs.keys, spec.num_heads * spec.head_dim)
        self._emit("rotate_and_cache_latent", batch, header, rope_table, *norm, *inputs, y=queries)
        return self._attend(batch, header, queries, spec)

    def _attend(
        self,
        batch: Tensor,
        cache: Tensor,
        queries: Tensor,
        spec: AttentionSpec,
        selection: Tensor | None = None,
    ) -> Tensor:
        y = self._output(queries, spec.num_heads * spec.value_dim)
        mask = spec.window, spec.bidirectional_images
        scoring = *mask, float(spec.softmax_scale), float(spec.softcap or 0), spec.sinks
        chosen = selection, 0 if selection is None else selection.shape[1]
        return self._emit("attend", batch, cache, queries, queries.shape[1], *scoring, *chosen, y=y)

    def causal_conv(self, batch: Tensor, x: Tensor, state: LayerState, spec: ConvSpec) -> Tensor:
        header = torch.tensor([spec.width, spec.num_taps, spec.dilation, spec.has_silu])
        y = self._output(x, spec.width)
        return self._emit("causal_conv", batch, header, spec.filters, *state, x, x.shape[1], y=y)

    def delta_rule(
        self, batch: Tensor, qkv: Tensor, ba: Tensor, z: Tensor, state: LayerState, spec: DeltaSpec
    ) -> Tensor:
        sizes = spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim
        header = torch.tensor([*sizes, spec.is_tiled, spec.gate_is_sigmoid])
        weights = spec.log_rates, spec.time_biases, *_unpack(spec.norm)
        y = self._output(qkv, spec.num_value_heads * spec.value_dim)
        return self._emit(
            "delta_rule", batch, header, *weights, *state, qkv, ba, z, z.shape[1], y=y
        )

    def add_norm_streams(
        self,
        x: Tensor,
        streams: Tensor | None,
        weights: Tensor | None,
        norm: Norm | None,
        count: int,
        width: int,
    ) -> tuple[Tensor, Tensor]:
        total = self._output(x, count * width) if streams is None else streams
        y = self._output(x, count * width) if norm else total
        update = x, x.shape[1], weights, 0 if weights is None else weights.shape[1]
        sums = streams, total, *_unpack(norm), count, width
        return self._emit("add_norm_streams", *update, *sums, y=y), total

    def mix_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        width = streams.shape[1] // count
        return self._emit("mix_streams", streams, gates, count, width, y=self._output(gates, width))

    def gate_streams(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        width, y = value.shape[1], self._output(keys, keys.shape[1])
        return self._emit("gate_streams", queries, keys, value, y.shape[1] // width, width, y=y)

    def silu(self, x: Tensor, width: int, scale: float) -> Tensor:
        return self._emit("silu", x, x.shape[1], float(scale), width, y=self._output(x, width))

    def sigmoid_gate(self, values: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._emit("sigmoid_gate", x, weight, x.shape[1], values.shape[1], y=values)

    def act_and_mul(
        self, gate: Tensor, activation: Activation = SILU, up: Tensor | None = None
    ) -> Tensor:
        y = self._output(gate, gate.shape[1] // 2 if up is None else gate.shape[1])
        return self._emit("act_and_mul", gate, up, _struct(activation), y.shape[1], y=y)

    def route(self, batch: Tensor, x: Tensor, router: Router) -> Tensor:
        routing, y = router.routing, self._output(x, 2 * router.routing.top_k)
        sizes = routing.num_experts, routing.top_k, routing.num_groups, routing.top_groups
        header = torch.tensor([*sizes, routing.is_sigmoid, routing.renormalizes])
        weights = router.weight, router.logit_bias, router.bias, router.expert_scales
        return self._emit("route", x, x.shape[1], *weights, header, float(routing.scale), y=y)

    def experts(
        self, x: Tensor, routes: Tensor, mlps: ExpertMlps, base: Tensor | None = None
    ) -> Tensor:
        top_k, y = routes.shape[1] // 2, self._output(x, x.shape[1])
        weights = mlps.gate_up.header, mlps.gate_up_bias, mlps.down.header, mlps.down_bias
        terms = _describe_term(mlps.gate_up_term), _describe_term(mlps.down_term)
        return self._emit(
            "experts", x, routes, top_k, *weights, *terms, _struct(mlps.activation), base, y=y
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._peers is not None:
            return self._emit("all_reduce", self._peers, x.shape[1], y=x)
        if self._recording and self.group.size > 1:
            memory = x.detach()  # Holding x itself would keep its buffer from being reused.
            self._recording.add_python(lambda rows: self.group.all_reduce(memory[:rows]))
            return x
        return super().all_reduce(x)

    def gather(self, x: Tensor, columns: Sequence[range]) -> Tensor:
        if self._peers is None:
            return super().gather(x, columns)
        edges = torch.tensor([0, *(span.stop for span in columns)])
        y = self._output(x, columns[-1].stop) if self.group.rank == 0 else None
        self.library.call("gather", len(x), self._peers, x, edges, y)
        return x if y is None else y

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        self.library.call("mask_logits", len(rows), rows, masks, logits.shape[1], logits)

    def sample(self, logits: Tensor, draws: Draws, uploaded: Tensor) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        return self._emit("sample", logits, logits.shape[1], uploaded, y=tokens)

    def _output(self, like: Tensor, width: int) -> Tensor:
        return self._recording.buffer(width) if self._recording else torch.empty(len(like), width)

    def _emit(self, kernel: str, *arguments: Argument, y: Tensor) -> Tensor:
        """Run or record a kernel. Its last argument, `y`, is what it writes."""
        if self._recording:
            self._recording.add_call(kernel, *arguments, y)
        else:
            self.library.call(kernel, len(y), *arguments, y)
        return y


def _describe_cache(cache: LayerCache, spec: AttentionSpec) -> Tensor:
    """kv_cache.h's struct."""
    _, num_blocks, _, width = cache.blocks.shape
    heads = spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.latent_rank
    addresses = cache.blocks.data_ptr(), 0 if cache.scales is None else cache.scales.data_ptr()
    return torch.tensor([*addresses, cache.group, num_blocks, *heads, width, spec.hadamard_size])


def _describe_term(term: tuple[Stack, Stack] | None) -> Tensor | None:
    """experts.h's LowRank."""
    return torch.tensor([stack.header.data_ptr() for stack in term]) if term else None


def _struct(activation: Activation) -> Tensor:
    return torch.tensor(activation, dtype=torch.float32)


def _unpack(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, float(norm.eps)) if norm else (None, 0.0)
