"""The test cases of RoPE and attention, for the table in cases.py and for the self-test."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.compare import (
    LIMITS,
    NUM_INPUTS,
    Bench,
    Case,
    Schedule,
    add_images,
    capture,
    count_cache_blocks,
    describe,
    make_steps,
    make_tables,
    relative_error,
    to_host,
    truth,
)
from llama_serve.backends.specs import (
    AttentionSpec,
    IndexerSpec,
    IndexInputs,
    LatentInputs,
    LayerCache,
    Norm,
    QueryScaling,
)
from llama_serve.parallel.step import BLOCK_SIZE, NUM_AXES, Step

UNWRITTEN_CODE = -128  # Rounding never gives it.
MAX_TIE_SHARE = 0.02  # of an int8 cache's codes, which may be rounded the other way


@dataclass(frozen=True)
class RopeTable(Case):
    head_size: int
    step_tokens: int
    variants: int = 1

    def run(self, bench: Bench) -> list[Tensor]:
        frequencies = _frequencies(bench, self.head_size, self.variants)
        ops, steps = bench.ops, [[self.step_tokens, 3], [self.step_tokens, 1]] * 2
        return [bench.replay(lambda b: ops.rope_table(b, frequencies, 1.2), steps, self.variants)]

    def limit(self, ops: AnyBackend) -> float:
        return LIMITS[torch.float32]


@dataclass(frozen=True)
class MultiAxisRopeTable(RopeTable):
    """M-RoPE. A step with no shifts follows each step that has them."""

    def run(self, bench: Bench) -> list[Tensor]:
        ops, frequencies = bench.ops, _frequencies(bench, self.head_size, self.variants)
        axes = torch.arange(self.head_size // 2, dtype=torch.int32, device=ops.device) % NUM_AXES
        run = capture(
            ops, lambda b: ops.rope_table(b, frequencies, 1.2, axes), self.step_tokens + 3
        )
        steps = make_steps([[self.step_tokens, 3], [1, 2]], NUM_INPUTS)
        return [torch.cat([to_host(run(form)) for s in steps for form in (add_images(s), s)])]


@dataclass(frozen=True)
class Attention(Case):
    """Compares the outputs and the whole KV cache, whose unwritten slots hold NaN."""

    spec: AttentionSpec = field(repr=False)  # Its norms and sinks get random weights.
    # The first row is no step: it counts the tokens that are in the cache from the start.
    schedule: Schedule = field(repr=False)
    rotary_dim: int | None = None  # if RoPE turns only part of a head
    rope_variants: int = 1
    images: bool = False  # whether the steps have any

    def run(self, bench: Bench) -> list[Tensor]:
        spec, inputs = self._draw_weights(bench), self._draw_inputs(bench)
        cache = bench.ops.cache(spec, count_cache_blocks(self.schedule), 1, bench.ops.dtype)
        return self._run(bench, spec, inputs, cache, lambda: self._fill(bench, cache))

    def _run(
        self,
        bench: Bench,
        spec: AttentionSpec,
        rows: list[Tensor],
        cache: LayerCache,
        fill: Callable[[], None],
    ) -> list[Tensor]:
        """Return the outputs, the cache's blocks, and any index keys."""
        ops, inputs = bench.ops, [bench.inputs(part.flatten(1)) for part in rows]
        rotary_dim = (
            spec.head_dim - spec.latent_rank if self.rotary_dim is None else self.rotary_dim
        )
        frequencies = _frequencies(bench, rotary_dim, self.rope_variants)

        indexer = spec.indexer and _Indexer(bench, spec.indexer)

        def forward(batch: object) -> Tensor:
            table = ops.rope_table(batch, frequencies, 1.1) if rotary_dim else None
            parts = [part(batch) for part in inputs]
            if spec.latent_rank and table is not None:
                return ops.latent_attention(batch, LatentInputs(*parts), table, cache, spec)
            selection = None
            if indexer and table is not None:
                selection = indexer.select(batch, table, cache)
            return ops.attention(batch, parts[0], table, cache, spec, selection)

        run = capture(ops, forward, max(map(sum, self.schedule[1:])))
        fill()  # after the capture, which may write to block 0
        if indexer:
            indexer.fill(cache, self.schedule)
        _, *steps = make_steps(self.schedule, NUM_INPUTS, self.rope_variants)
        steps = [*map(add_images, steps)] if self.images else steps
        outputs = torch.cat([to_host(run(_in_second_group(step, spec.window))) for step in steps])
        caches = [ops.read_cache(cache, spec).flatten(1)]
        caches += [] if cache.index_keys is None else [cache.index_keys.flatten(0, 1)]
        return [outputs, *(to_host(values).nan_to_num(1e9) for values in caches)]

    @property
    def _gain(self) -> float:
        """The queries make up for `spec.scale`, so that the softmax is neither flat nor one-hot."""
        return 1 / (math.sqrt(self.spec.head_dim) * self.spec.softmax_scale)

    def _draw_weights(self, bench: Bench) -> AttentionSpec:
        spec, vector = self.spec, bench.ops.vector

        def draw(norm: Norm | None, size: float = 1) -> Norm | None:
            return norm and Norm(vector((1 + bench.random(spec.value_dim) / 4) * size), norm.eps)

        return replace(
            spec,
            query_norm=draw(spec.query_norm, self._gain),
            key_norm=draw(spec.key_norm),
            value_norm=draw(spec.value_norm),
            sinks=None if spec.sinks is None else vector(3 + bench.random(spec.num_heads)),
        )

    def _draw_inputs(self, bench: Bench) -> list[Tensor]:
        """Return `qkv`, or the three LatentInputs."""
        spec = self.spec
        q = bench.random(NUM_INPUTS, spec.num_heads, spec.head_dim, scale=self._gain)
        kv = bench.random(NUM_INPUTS, spec.num_kv_values)
        if spec.latent_rank:
            return [*q.tensor_split([spec.latent_rank], dim=2), kv]
        return [torch.cat([q.flatten(1), kv], dim=1)]

    def _fill(self, bench: Bench, cache: LayerCache) -> None:
        """Write random KV for the tokens that no step will write, and NaN to every other slot."""
        places = self._find_places(bench.ops, cache)[self._list_given_slots()]
        values = torch.full([cache.blocks.numel()], torch.nan)
        values[places] = bench.random(*places.shape)
        cache.blocks.copy_(values.view(cache.blocks.shape))

    def _list_given_slots(self) -> list[int]:
        totals = [*map(sum, zip(*self.schedule, strict=True))]
        counts = self.schedule[0] if self.spec.writes_cache else totals
        return [
            table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            for table, count in zip(make_tables(self.schedule), counts, strict=True)
            for position in range(count)
        ]

    def _find_places(self, ops: AnyBackend, cache: LayerCache) -> Tensor:
        """Reading a cache of indices tells where the back end keeps each value."""
        indices = torch.arange(cache.blocks.numel()).view(cache.blocks.shape)
        return ops.read_cache(cache._replace(blocks=indices), self.spec)

    def __str__(self) -> str:
        return ", ".join(filter(None, [describe(self.spec), describe(self)]))


@dataclass(frozen=True)
class Int8Attention(Attention):
    """The same over an int8 cache, whose unwritten slots have NaN for scales.

    A number near the middle of two codes may take either, which would move the outputs by more
    than the limit. So `reference` also attends over the very cache that the back end wrote.
    """

    def error(self, ops: AnyBackend) -> float:
        outputs, codes, *rest = self.run(Bench(ops, ops.dtype))
        _, true_codes, *true_rest = self.run(Bench(truth(), ops.dtype))
        true_outputs, *_ = self.run(Bench(truth(), ops.dtype), written=(codes, rest[-1]))
        misses = (codes - true_codes).abs()[true_codes != UNWRITTEN_CODE]
        is_rounded_alike = (codes - true_codes).abs().max() <= 1 and misses.mean() <= MAX_TIE_SHARE
        errors = map(relative_error, [outputs, *rest], [true_outputs, *true_rest])
        return float(np.max([*errors, 0 if is_rounded_alike else 1]))

    def run(self, bench: Bench, written: tuple[Tensor, Tensor] | None = None) -> list[Tensor]:
        """The results end with the scales. With `written` codes and scales, no step writes any."""
        ops, spec, inputs = bench.ops, self._draw_weights(bench), self._draw_inputs(bench)
        cache = ops.cache(spec, count_cache_blocks(self.schedule), 1, torch.int8)
        assert cache.scales is not None
        scales = cache.scales.permute(0, 3, 1, 2)  # [blocks, tokens, kv_heads, 2]
        places, slots = self._find_places(ops, cache), self._list_given_slots()
        codes = torch.full(places.shape, float(UNWRITTEN_CODE))
        codes[slots] = bench.random(*codes[slots].shape, scale=40).round().clamp(-127, 127)
        given = torch.full(scales.shape, torch.nan).flatten(0, 1)
        given[slots] = bench.random(*given[slots].shape, scale=0.3).exp() / 50
        if written:
            codes, given = written[0].view(codes.shape), written[1]
            spec = replace(spec, writes_cache=False)

        def fill() -> None:
            values = torch.full([cache.blocks.numel()], UNWRITTEN_CODE, dtype=torch.int8)
            values[places] = codes.to(torch.int8)
            cache.blocks.copy_(values.view(cache.blocks.shape))
            scales.copy_(given.reshape(scales.shape))

        results = self._run(bench, spec, inputs, cache, fill)
        return [*results, to_host(scales).reshape(-1, 1).nan_to_num(1e9)]

    def __str__(self) -> str:
        return f"int8 cache, {super().__str__()}"


class _Indexer:
    """Random inputs for `select_keys`, and the keys that its cache starts with.

    In 16 bits, rounding would decide among near scores. So there every query is large in its last
    dimension, and a sequence that has enough groups starts with `top_k` whose keys are huge there.
    """

    def __init__(self, bench: Bench, spec: IndexerSpec) -> None:
        dim, self._bench = spec.head_dim, bench
        norms = (Norm(bench.ops.vector(1 + bench.random(dim) / 8), eps) for eps in (0.1, 0.3))
        self._spec = replace(spec, query_norm=next(norms), key_norm=next(norms))
        queries = bench.random(NUM_INPUTS, 1 + spec.num_heads, dim)
        queries[..., -1] = 2
        self._queries = bench.inputs(queries.flatten(1))
        self._keys = bench.inputs(bench.random(NUM_INPUTS, dim))

    def select(self, batch: object, rope_table: Tensor, cache: LayerCache) -> Tensor:
        ops = self._bench.ops
        key_table = ops.add(rope_table, rope_table, -2)
        inputs = IndexInputs(self._queries(batch), rope_table, self._keys(batch), key_table)
        return ops.select_keys(batch, inputs, cache, self._spec)

    def fill(self, cache: LayerCache, schedule: Schedule) -> None:
        assert cache.index_keys is not None
        spec, bench = self._spec, self._bench
        keys = torch.full(cache.index_keys.shape, torch.nan)
        for table, count in zip(make_tables(schedule), schedule[0], strict=True):
            values = bench.random(count // spec.group_size, spec.head_dim)
            if bench.dtype != torch.float32:
                values[values[:, 0].argsort(stable=True)[: spec.top_k], -1] = 512
            blocks, places = np.divmod(np.arange(len(values)), keys.shape[1])
            keys[torch.tensor(table)[blocks], places] = values
        cache.index_keys.copy_(keys)


def _in_second_group(step: Step, window: int | None) -> Step:
    """The first cache group's tables, and blocks behind the window, point to the unused block 0."""
    tables = step.block_tables.copy()
    for row, start in zip(step.token_starts[:-1], step.table_starts[:-1], strict=True):
        num_freed = max(step.positions[row] + 1 - window, 0) // BLOCK_SIZE if window else 0
        tables[start : start + num_freed] = 0
    return replace(step, block_tables=np.concatenate([np.zeros_like(tables), tables]))


def _frequencies(bench: Bench, rotary_dim: int, num_variants: int) -> Tensor:
    plain = 10_000 ** -(torch.arange(0, rotary_dim, 2) / rotary_dim)
    return bench.ops.vector(plain / torch.arange(1, num_variants + 1)[:, None])


def _latent(num_heads: int, rank: int, rope_dim: int) -> AttentionSpec:
    return AttentionSpec(num_heads, 1, rank + rope_dim, key_norm=NORMS[1], latent_rank=rank)


def _bidirectional(
    num_heads: int, num_kv_heads: int, dim: int, window: int | None
) -> AttentionSpec:
    return AttentionSpec(num_heads, num_kv_heads, dim, window, bidirectional_images=True)


def _at_real_sizes(*steps: Sequence[int], window: int | None = None) -> list[Case]:
    """The same steps, from an empty cache, on the heads of four kinds of model."""
    specs = [
        AttentionSpec(9, 3, 64, window),
        AttentionSpec(4, 4, 96, window),
        AttentionSpec(8, 2, 128, window, *NORMS),
        AttentionSpec(4, 1, 256, window, *NORMS),
    ]
    return [Attention(spec, [[0] * len(steps[0]), *steps], is_large=True) for spec in specs]


def _at_small_sizes(*schedule: Sequence[int], window: int | None = None) -> list[Case]:
    specs = AttentionSpec(2, 1, 64, window), AttentionSpec(1, 1, 256, window, *NORMS)
    return [Attention(spec, schedule) for spec in specs]


NORMS = Norm(torch.empty(0), eps=0.1), Norm(torch.empty(0), eps=0.3)  # of queries, and of keys
MIXED = [[0, 21, 190, 62], [1, 49, 1, 6]]  # prefill, chunked prefill, decode and draft tokens
SHORT = [[0, 70], [9, 1], [1, 2]]
PADDED = [[13, 5, 31], [1, 1, 1], [5, 1, 0], [1, 4, 0]]
# An image crosses tiles and rounds of keys, another is a few tokens, and a sequence decodes.
IMAGES = [[0, 21, 70], [200, 9, 1]]
QUERY_SCALING = QueryScaling(beta=0.2, interval=7)

# A GPU compiles attention anew for each shape of heads, and `check` has a time limit, so rows that
# have no large cases share a few shapes.
ATTENTION_CASES: dict[str, list[Case]] = {
    "rope_table": [
        *(RopeTable(size, 20) for size in (64, 256)),
        *(RopeTable(size, 2000, is_large=True) for size in (64, 96, 128, 256)),
    ],
    "rope_table, LongRoPE": [RopeTable(96, 20, 2), RopeTable(96, 4, 2, graph_tokens=8)],
    "rope_table, M-RoPE": [MultiAxisRopeTable(64, 20, graph_tokens=8)],
    "attention, prefill": [
        *_at_small_sizes([0, 0], [70, 1]),
        *(Attention(AttentionSpec(3, 1, 12, window), [[0], [131]]) for window in (None, 40)),
        *_at_real_sizes([300, 1, 16, 77]),
    ],
    "attention, decode": [
        *_at_small_sizes([63, 2], [1, 1], [1, 0]),
        Attention(AttentionSpec(17, 1, 256), [[30], [4]]),  # more heads than a program has rows
        *_at_real_sizes(range(1, 200, 5), *[[1] * 40] * 3),
    ],
    "attention, mixed": [
        *_at_small_sizes([3, 2, 0], [1, 50, 2]),
        Attention(AttentionSpec(6, 2, 64), MIXED),
        Attention(AttentionSpec(1, 1, 256), MIXED),
        *_at_real_sizes([130, 31, 0, 64], [1, 200, 45, 5]),
    ],
    "attention, window": [
        *_at_small_sizes([0], [70], [2], window=37),
        Attention(AttentionSpec(4, 1, 128, 70, *NORMS), MIXED),
        Attention(AttentionSpec(2, 2, 80, 1, *NORMS), MIXED),
        Attention(AttentionSpec(7, 1, 96, 17), MIXED),
        *_at_real_sizes([300, 20], [90, 17], [1, 1], window=37),
    ],
    "attention, long": [
        *_at_small_sizes([140], [1]),
        # On a large GPU, these contexts get more splits than are merged at a time.
        *(Attention(AttentionSpec(2, 1, 32, w), [[1214, 3], [4, 1]]) for w in (None, 1100)),
        # Many short tiles make few splits, each of several rounds of keys, as in a full batch.
        *_at_real_sizes([2000, 9], [2100, 0], [1, 1], [4, 0], [48, 48], [1, 0]),
    ],
    # A few long tiles on a long context, whose keys a GPU splits.
    "attention, short turn": [
        Attention(AttentionSpec(2, 1, 64, softcap=1.5), [[1600], [49]]),
        # A new prompt's first rows see no key of its later splits.
        Attention(AttentionSpec(2, 1, 64), [[1030, 0], [1, 131]]),
        Attention(_bidirectional(2, 1, 64, 1024), [[1088], [140]], images=True),
        Int8Attention(AttentionSpec(6, 2, 64, 1024, sinks=torch.empty(0)), [[1100], [49]]),
        Attention(_latent(3, 40, 6), [[1030], [49]]),
        Attention(AttentionSpec(8, 2, 128), [[9000, 3000], [200, 60]], is_large=True),
        Attention(_latent(20, 512, 64), [[3000], [70]], is_large=True),
    ],
    "attention, scaled": [
        Attention(AttentionSpec(2, 1, 64, scale=1 / 64), MIXED),
        Attention(AttentionSpec(2, 1, 64, query_scaling=QUERY_SCALING), SHORT),
        Attention(AttentionSpec(2, 1, 64, 20, *NORMS, 1 / 128, QUERY_SCALING), SHORT),
    ],
    "attention, partial RoPE": [
        Attention(AttentionSpec(8, 2, 128), SHORT, rotary_dim=96, rope_variants=2),
        Attention(AttentionSpec(4, 4, 96, None, *NORMS), [[70], [2]], rotary_dim=20),
        Attention(AttentionSpec(2, 1, 64, query_norm=NORMS[0]), SHORT, rotary_dim=2),
    ],
    # A graph's padding rows must never write to the cache: in decode steps, and with draft tokens.
    "attention, padded": [
        Attention(AttentionSpec(2, 1, 64), PADDED, graph_tokens=8),
        Attention(
            AttentionSpec(2, 1, 64, query_scaling=QUERY_SCALING), PADDED, 24, 2, graph_tokens=8
        ),
    ],
    "attention, soft cap and sinks": [
        Attention(AttentionSpec(2, 1, 64, softcap=1.5), SHORT),
        Attention(AttentionSpec(6, 2, 64, 100, sinks=torch.empty(0)), [[0, 300], [50, 2]]),
    ],
    "attention, Gemma 4": [
        Attention(AttentionSpec(2, 1, 512, None, *NORMS, value_norm=NORMS[0]), SHORT),
        Attention(AttentionSpec(2, 1, 64, 20, NORMS[0], writes_cache=False), SHORT),
    ],
    "attention, images": [
        Attention(_bidirectional(2, 1, 64, None), [[0, 250], [9, 20]], images=True),
        Attention(_bidirectional(2, 1, 64, 37), IMAGES, images=True),
        Attention(AttentionSpec(2, 1, 64), [[0], [9]], images=True),  # It must stay causal.
        Int8Attention(_bidirectional(2, 1, 64, 20), [[20], [6]], images=True, graph_tokens=8),
        Attention(
            _bidirectional(4, 2, 256, 1024), [[0, 900, 5], [1700, 9, 1]], images=True, is_large=True
        ),
    ],
    "attention, no RoPE": [Attention(AttentionSpec(2, 1, 64, None, *NORMS), SHORT, rotary_dim=0)],
    "latent_attention": [
        Attention(_latent(3, 40, 6), [[0, 300], [50, 2]]),
        Attention(_latent(2, 512, 64), [[0, 20], [3, 1]], graph_tokens=8),
        Attention(_latent(20, 512, 64), [[0, 1000, 62], [200, 1, 6], [1, 1, 1]], is_large=True),
    ],
    "attention, int8 cache": [
        Int8Attention(AttentionSpec(6, 2, 64, 100, sinks=torch.empty(0)), [[0, 300], [50, 2]]),
        Int8Attention(AttentionSpec(2, 1, 64, 20, NORMS[0], writes_cache=False), SHORT),
        Int8Attention(AttentionSpec(2, 1, 12, softcap=1.5), PADDED, 4, graph_tokens=8),
        Int8Attention(AttentionSpec(1, 1, 256, None, *NORMS, value_norm=NORMS[0]), [[20], [3]]),
        Int8Attention(
            AttentionSpec(8, 2, 128), [[0, 2000, 62], [200, 1, 6], [1, 1, 1]], is_large=True
        ),
    ],
    "latent_attention, int8 cache": [
        Int8Attention(_latent(3, 40, 12), [[0, 70], [50, 2]]),
        Int8Attention(_latent(2, 512, 64), [[0, 20], [3, 1]], graph_tokens=8),
    ],
}
