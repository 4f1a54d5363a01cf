"""The model's operations on an NVIDIA GPU, or on the CPU under Triton's interpreter."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from llama_serve.backends.base import Backend, Draws, Replay
from llama_serve.backends.cuda import metadata
from llama_serve.backends.cuda.graphs import Graphs
from llama_serve.backends.cuda.kernels import (
    conv,
    delta,
    elementwise,
    experts,
    gemm,
    indexer,
    ngram_table,
    route,
    sample,
)
from llama_serve.backends.cuda.kernels import streams as stream_kernels
from llama_serve.backends.cuda.kernels.attention import MAX_HEAD_DIM, attend
from llama_serve.backends.cuda.kernels.int8_cache import transform_latents
from llama_serve.backends.cuda.kernels.rope import rotate_and_cache, rotate_and_cache_latent
from llama_serve.backends.cuda.metadata import Batch, Shape
from llama_serve.backends.cuda.triton_cache import distrust_cache
from llama_serve.backends.mapped_table import MappedTable
from llama_serve.backends.packed import BLOCK, Matrix, Stack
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
from llama_serve.errors import FatalError
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE, NUM_AXES, Ints, Step
from llama_serve.quant.format import Weights
from llama_serve.quant.ngram_table import NgramTable

PROGRAMS_PER_PROCESSOR = 8  # attention's target for each SM; in a graph, many exit at once


class CudaBackend(Backend[Matrix, Batch]):
    name = "cuda"
    quantized_input_unit = BLOCK

    def __init__(
        self,
        group: Group,
        dtype: torch.dtype,
        graph_tokens: int = 0,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        """Steps of up to `graph_tokens` tokens replay as graphs, but for long tiles and images."""
        super().__init__(group, dtype, kv_dtype)
        distrust_cache()
        self.buckets = metadata.list_buckets(graph_tokens)
        self._num_programs = PROGRAMS_PER_PROCESSOR * _count_processors(self.device, dtype)

    def matrix(self, parts: Sequence[Weights], bias: Tensor | None = None) -> Matrix:
        return Matrix.of(parts, bias, self.device, self.dtype)

    def stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        return Stack.of(read, num_experts, self.device, self.dtype)

    def host_stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        return Stack.of(read, num_experts, self.device, self.dtype, is_in_host_memory=True)

    def ngram_table(self, table: NgramTable) -> MappedTable:
        mapped = MappedTable.of(table, self.device)
        if self.device.type == "cuda":
            ngram_table.pin(mapped)
        return mapped

    def find_unsupported(self, spec: AttentionSpec | StateSpec) -> str | None:
        return spec.check_size(MAX_HEAD_DIM)

    def cache_shape(self, spec: AttentionSpec, num_blocks: int) -> tuple[int, ...]:
        return num_blocks, spec.num_kv_heads, spec.num_parts, BLOCK_SIZE, spec.head_dim

    def read_cache(self, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        return cache.blocks.permute(0, 3, 2, 1, 4).flatten(0, 1)

    def stage_input(self, max_tokens: int, width: int) -> Tensor:
        num_rows = max([max_tokens, *self.buckets])  # A graph's padding rows read it too.
        return super().stage_input(num_rows, width)

    def capture(self, forward: Callable[[Batch], Tensor], max_tokens: int) -> Replay:
        if self.device.type != "cpu":  # The interpreter compiles nothing.
            self._compile(forward, max_tokens)
        return Graphs(forward, self.group, self.buckets, max_tokens)

    def _compile(self, forward: Callable[[Batch], Tensor], max_tokens: int) -> None:
        """Compile every kernel now, by dummy steps for each GEMM kernel's row count and images."""
        tallest = min(max_tokens, gemm.MAX_FUSED_ROWS + 1)
        shapes = [Shape(num_rows, 1, 1) for num_rows in range(1, tallest + 1, gemm.FEW_ROWS.rows)]
        for shape in (*shapes, Shape(1, 1, 1, image_sizes=(1, 0, 1))):
            words = torch.from_numpy(shape.padding(1)).to(self.device)
            forward(shape.batch(words.new_zeros(shape.num_rows), words))

    def lay_out(self, step: Step) -> Ints:
        return metadata.lay_out(step, self.buckets)

    def embed(self, batch: Batch, table: Matrix, first_id: int) -> Tensor:
        return table.rows(batch.token_ids - first_id)

    def embed_images(self, batch: Batch, x: Tensor, scale: float) -> Tensor:
        if not batch.images:
            return x
        tokens, rows, _ = batch.images
        if not len(rows):
            return x.index_fill_(0, tokens.long(), 0)
        return x.index_copy_(0, tokens.long(), (rows.view(len(tokens), -1) * scale).to(x.dtype))

    def read_token_ids(self, batch: Batch, width: int, origin: int) -> Tensor:
        return (batch.token_ids[:, None] - origin).float().repeat(1, width)

    def embed_ngrams(self, ids: Tensor, table: MappedTable, end_id: int) -> Tensor:
        return ngram_table.embed_ngrams(ids, table, end_id, self.dtype)

    def read_stage_input(self, batch: Batch, stage_input: Tensor) -> Tensor:
        return stage_input[: len(batch.positions)]

    def rope_table(
        self, batch: Batch, frequencies: Tensor, amplitude: float, axes: Tensor | None = None
    ) -> Tensor:
        if len(frequencies) > 1:
            frequencies = frequencies.index_select(0, batch.rope_variants)
        positions = batch.positions[:, None]
        if axes is not None:
            positions = positions + batch.rope_shifts.view(-1, NUM_AXES).index_select(1, axes)
        angles = positions * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(amplitude)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return gemm.multiply(x, matrix)

    def linear_by_head(self, x: Tensor, matrices: Stack) -> Tensor:
        return experts.multiply_by_head(x, matrices)

    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        return x.add(other, alpha=scale)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return elementwise.rms_norm(x, norm, self.dtype)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, join: Join = PLAIN_SUM
    ) -> tuple[Tensor, Tensor]:
        return elementwise.add_norm(x, residual, norm, join, self.dtype)

    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        rope_table: Tensor | None,
        cache: LayerCache,
        spec: AttentionSpec,
        selection: Tensor | None = None,
    ) -> Tensor:
        queries = rotate_and_cache(qkv, rope_table, batch, cache, spec, self.dtype)
        return attend(queries, cache, batch, spec, self._num_programs, selection)

    def select_keys(
        self, batch: Batch, inputs: IndexInputs, cache: LayerCache, spec: IndexerSpec
    ) -> Tensor:
        return indexer.select_keys(inputs, cache, batch, spec, self._num_programs)

    def latent_attention(
        self,
        batch: Batch,
        inputs: LatentInputs,
        rope_table: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
    ) -> Tensor:
        queries = rotate_and_cache_latent(inputs, rope_table, batch, cache, spec, self.dtype)
        mixed = attend(queries, cache, batch, spec, self._num_programs)
        return mixed if cache.scales is None else transform_latents(mixed, spec)

    def causal_conv(self, batch: Batch, x: Tensor, state: LayerState, spec: ConvSpec) -> Tensor:
        return conv.causal_conv(x, state, batch, spec)

    def delta_rule(
        self, batch: Batch, qkv: Tensor, ba: Tensor, z: Tensor, state: LayerState, spec: DeltaSpec
    ) -> Tensor:
        return delta.delta_rule(qkv, ba, z, state, batch, spec)

    def add_norm_streams(
        self,
        x: Tensor,
        streams: Tensor | None,
        weights: Tensor | None,
        norm: Norm | None,
        count: int,
        width: int,
    ) -> tuple[Tensor, Tensor]:
        return stream_kernels.add_norm_streams(x, streams, weights, norm, count, width, self.dtype)

    def mix_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        return stream_kernels.mix_streams(streams, gates, count)

    def gate_streams(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        return stream_kernels.gate_streams(queries, keys, value)

    def silu(self, x: Tensor, width: int, scale: float) -> Tensor:
        return elementwise.silu(x, width, scale)

    def sigmoid_gate(self, values: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return elementwise.sigmoid_gate(values, x, weight)

    def act_and_mul(
        self, gate: Tensor, activation: Activation = SILU, up: Tensor | None = None
    ) -> Tensor:
        return elementwise.act_and_mul(gate, activation, up)

    def route(self, batch: Batch, x: Tensor, router: Router) -> Tensor:
        return route.route(x, router, batch.slots)

    def experts(
        self, x: Tensor, routes: Tensor, mlps: ExpertMlps, base: Tensor | None = None
    ) -> Tensor:
        return experts.run(x, routes, mlps, base)

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        sample.mask_logits(logits, rows, masks)

    def sample(self, logits: Tensor, draws: Draws, uploaded: Tensor) -> Tensor:
        return sample.sample(logits, uploaded)


def _count_processors(device: torch.device, dtype: torch.dtype) -> int:
    """The device's streaming multiprocessors. One that cannot run the kernels is refused."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if card.major < 8:
            raise FatalError(f"its kernels need compute capability 8.0, which {card.name} lacks")
        return int(card.multi_processor_count)
    if device.type == "cpu" and not triton.knobs.runtime.interpret:
        raise FatalError("its kernels need a GPU, or TRITON_INTERPRET=1")
    if device.type == "cpu" and dtype == torch.bfloat16:
        raise FatalError("Triton's interpreter has no bfloat16; use --dtype float32 or float16")
    return 1
