"""Paged attention with an online softmax, for prefill and decode alike.

The query heads that share a KV head become extra rows of a tile, so one pass over the keys serves
them all. Tiles that are too few to fill a GPU have their keys split among programs, and a second
kernel merges the parts. For short tiles, no grid depends on a context's length, as graphs need.
In sparse attention each token is a tile, whose positions count its chosen keys (indexer.py).
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llama_serve.backends.cuda.kernels.int8_cache import MAX_CODE
from llama_serve.backends.cuda.metadata import LONG_TILE, SHORT_TILE, TILE_FIELDS, Batch
from llama_serve.backends.specs import AttentionSpec, LayerCache
from llama_serve.parallel.step import BLOCK_SIZE

MAX_HEAD_DIM = 512
MIN_SPLITS = 4  # even in a full batch, where one long context would hold up the rest
MAX_SPLITS = 64
MAX_SPLIT_TOKENS = 128  # In sparse attention, a step with more has enough tiles.
MIN_SPLIT_KEYS = 512  # of a long tile. With fewer, writing the part would take much of the time.
MERGED_SPLITS = 16  # at a time
MERGED_TOKENS = SHORT_TILE  # by one program
NO_WINDOW = 1 << 30
TILE_WORDS = tl.constexpr(TILE_FIELDS)
LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are in powers of two.
LEAST = tl.constexpr(-1e30)  # below any score, but finite, so that differences are never NaN


class Tiling(NamedTuple):
    """One program's share. All sizes are powers of two, and at least the 16 that tl.dot needs."""

    rows: int
    keys: int  # at a time
    columns: int
    num_warps: int
    num_stages: int
    # Left to itself, the assembler spills a little in some tilings, to fit one more program.
    max_registers: int | None = None


@cache
def choose_tiling(
    tokens: int, group: int, head_dim: int, dtype: torch.dtype, is_int8: bool
) -> Tiling:
    """The largest tiling that fits the registers and 99 KiB, the least shared memory of any GPU."""
    rows, columns = (max(triton.next_power_of_2(n), 16) for n in (tokens * group, head_dim))
    if dtype == torch.float32:  # True fp32 cannot use the tensor cores.
        return Tiling(
            min(rows, 32 if columns <= 128 else 16), 16 if columns > 64 else 32, columns, 8, 1, 255
        )
    if columns > 256:
        return Tiling(min(rows, 32), 16, columns, 8, 3)
    if columns > 128:
        return Tiling(min(rows, 64), 32, columns, 8 if rows > 32 else 4, 3)
    rows = min(rows, 128)
    # On Ampere, these tiles would spill registers if they took 64 keys at a time.
    spills = rows == (64 if group % 16 else 128) or (is_int8 and rows == columns == 128)
    keys = 32 if spills else 64
    # Triton's pipeline stages after the first are split between loading block ids and loading keys.
    # Small programs hide latency by sharing an SM; a large one must prefetch two rounds of keys.
    tiling = Tiling(rows, keys, columns, 8 if rows > 64 else 4, 5 if rows > 32 else 3)
    return (
        tiling._replace(max_registers=168) if is_int8 and rows <= 32 and columns <= 64 else tiling
    )


def attend(
    queries: Tensor,
    cache: LayerCache,
    batch: Batch,
    spec: AttentionSpec,
    num_programs: int,
    selection: Tensor | None = None,
) -> Tensor:
    """Keys are split to make about `num_programs`. Padding rows of the result stay unwritten."""
    heads, kv_heads, dim = spec.num_heads, spec.num_kv_heads, spec.value_dim
    group, window = heads // kv_heads, min(spec.window or NO_WINDOW, NO_WINDOW)
    out = queries.new_empty(len(queries), heads * dim)
    tail, indexer, is_int8 = spec.head_dim - dim, spec.indexer, cache.scales is not None
    sparsity = selection, *((indexer.top_k + 1, indexer.group_size) if indexer else (0, 0))
    lookaheads = None
    if spec.bidirectional_images and batch.images and len(batch.images.lookaheads):
        lookaheads = batch.images.lookaheads

    def launch(tiles: Tensor, tokens: int) -> None:
        tiling = choose_tiling(tokens, group, dim, queries.dtype, is_int8)
        num_tiles, chunks = tiles.shape[0] // TILE_FIELDS, -(-tokens * group // tiling.rows)
        if tokens == LONG_TILE:
            num_keys = min(batch.max_context, window)
            splits = count_long_splits(num_tiles * kv_heads * chunks, num_keys, num_programs)
        elif indexer and num_tiles > MAX_SPLIT_TOKENS:
            splits = 1
        else:
            splits = min(max(num_programs // (num_tiles * kv_heads), MIN_SPLITS), MAX_SPLITS)
        num_parts = num_tiles * tokens * heads * splits if splits > 1 else 0
        logs = out.new_empty(num_parts, dtype=torch.float32)
        parts = logs.new_empty(num_parts, dim)
        _attend[kv_heads * chunks, num_tiles, splits](
            *(queries, cache.blocks, cache.scales, tiles, batch.block_tables, cache.group),
            *(out, parts, logs, window, lookaheads if tokens == LONG_TILE else None),
            *(LOG2_E.value * spec.softmax_scale, spec.softcap and LOG2_E.value * spec.softcap),
            *(spec.sinks, *sparsity, kv_heads, group, dim, tail, BLOCK_SIZE, tokens),
            *(tiling.rows, tiling.keys, tiling.columns, max(triton.next_power_of_2(tail), 16)),
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            maxnreg=tiling.max_registers,
        )
        if splits > 1:
            _merge[heads, num_tiles, triton.cdiv(tokens, MERGED_TOKENS)](
                *(parts, logs, tiles, out, window, splits, tokens, tiling.keys),
                *(heads, dim, MERGED_TOKENS, MERGED_SPLITS, tiling.columns),
            )

    if selection is not None:
        launch(selection[: len(queries) * TILE_FIELDS], 1)
        return out
    for tiles, tokens in ((batch.long_tiles, LONG_TILE), (batch.short_tiles, SHORT_TILE)):
        if tiles.shape[0]:
            launch(tiles, tokens)
    return out


def count_long_splits(num_unsplit_programs: int, num_keys: int, num_programs: int) -> int:
    """How many programs share a long tile's keys.

    They aim at half of `num_programs`, since few of them fit an SM at once. Each writes a part of
    at most 64 KiB, so the parts never take more than 33 MiB on a card with 132 SMs.

    >>> [count_long_splits(32 * num_tiles, 30_000, 8 * 132) for num_tiles in (1, 2, 4, 16)]
    [16, 8, 4, 1]
    """
    splits = min(num_programs // 2 // num_unsplit_programs, num_keys // MIN_SPLIT_KEYS, MAX_SPLITS)
    return max(splits, 1)


@triton.jit
def _split_keys(
    position: tl.tensor, num_tokens: tl.tensor, window: int, num_splits: int, keys: int
) -> tuple[tl.tensor, ...]:
    """A tile's first key, the keys in each split, and the splits that get any.

    A split has whole rounds of `keys` keys.
    """
    first = tl.maximum(position + 1 - window, 0) // keys * keys
    rounds = (position + num_tokens - first + keys - 1) // keys
    share = (rounds + num_splits - 1) // num_splits
    return first, share * keys, (rounds + share - 1) // share


@triton.jit(do_not_specialize=["cache_group", "window"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,  # or None, unless the cache is int8
    tiles: tl.tensor,
    tables: tl.tensor,
    cache_group: int,
    out: tl.tensor,
    parts: tl.tensor,
    logs: tl.tensor,
    window: tl.tensor,
    lookaheads: tl.tensor,  # or None
    scale: float,
    softcap: float | None,
    sinks: tl.tensor,  # or None
    selection: tl.tensor,  # or None
    CHOSEN: tl.constexpr,  # how many groups of keys it lists for each token
    CHOSEN_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,  # Latent keys have this many more dimensions, and are the values too.
    BLOCK_TOKENS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL_COLUMNS: tl.constexpr,
) -> None:
    """The grid is (KV heads * chunks of a tile's rows, tiles, splits).

    A lone split writes to `out`. Several write to `parts`, and the log2 of their softmax's
    denominators to `logs`.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    PARTS: tl.constexpr = 1 if TAIL else 2
    kv_head, chunk = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    split, num_splits = tl.program_id(2), tl.num_programs(2)
    tile = tiles + tl.program_id(1) * TILE_WORDS
    first_row, num_tokens = tl.load(tile), tl.load(tile + 1)
    position, table = tl.load(tile + 2), tl.load(tile + 3) + cache_group * tl.load(tables)
    if chunk * ROWS >= num_tokens * GROUP:
        return
    first_key, share, num_busy = _split_keys(position, num_tokens, window, num_splits, KEYS)
    if split >= num_busy:
        return
    start = first_key + split * share
    tokens_so_far = tl.minimum(((chunk + 1) * ROWS - 1) // GROUP + 1, num_tokens)
    stop = tl.minimum(start + share, position + tokens_so_far)

    rows, columns = chunk * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    inside = (tokens < num_tokens)[:, None] & (columns < DIM)
    if lookaheads is not None:
        ahead = tl.load(lookaheads + first_row + tokens, tokens < num_tokens, 0)
        end = position + tokens_so_far + tl.load(lookaheads + first_row + tokens_so_far - 1)
        # The last split also takes the keys after the tile.
        stop = tl.where(split == num_busy - 1, end, tl.minimum(start + share, end))
    at = (first_row + tokens) * HEADS + heads
    queries += at[:, None] * (DIM + TAIL)
    q = tl.load(queries + columns, inside, 0.0)
    if TAIL:
        tail = DIM + tl.arange(0, TAIL_COLUMNS)[None, :]
        q_tail = tl.load(queries + tail, (tokens < num_tokens)[:, None] & (tail < DIM + TAIL), 0.0)

    best = tl.full([ROWS], LEAST, tl.float32)
    total = tl.full([ROWS], 1.0, tl.float32)  # The first visible key rescales it to 0.
    if sinks is not None:  # One split starts as if it had seen a key with this score.
        best = tl.where(split == 0, tl.load(sinks + heads) * LOG2_E, best)
    mixed = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for first in range(start, stop, KEYS):
        keys = first + tl.arange(0, KEYS)
        places = keys
        if selection is not None:
            chosen = selection + tl.num_programs(1) * TILE_WORDS + first_row * CHOSEN
            places = tl.load(chosen + keys // CHOSEN_SIZE, keys < stop, 0) * CHOSEN_SIZE
            places += keys % CHOSEN_SIZE
        blocks = tl.load(tables + table + places // BLOCK_TOKENS, keys < stop, 0).to(tl.int64)
        lines = (blocks * KV_HEADS + kv_head) * (PARTS * BLOCK_TOKENS) + places % BLOCK_TOKENS
        source = cache + lines[:, None] * (DIM + TAIL)
        # Unwritten slots and freed blocks may hold NaN, and 0 * NaN is NaN, so they are not loaded.
        is_written = (keys > position - window) & (keys < stop)
        if scales is not None:
            scale_at = (blocks * KV_HEADS + kv_head) * (2 * BLOCK_TOKENS) + places % BLOCK_TOKENS
            key_scales = tl.load(scales + scale_at, is_written, 0.0)[None, :]
            value_scales = tl.load(scales + scale_at + BLOCK_TOKENS, is_written, 0.0)[None, :]
        is_written = is_written[:, None]
        k = tl.load(source + columns, is_written & (columns < DIM), 0.0).to(q.dtype)
        if TAIL:
            v, k_tail = k, tl.load(source + tail, is_written & (tail < DIM + TAIL), 0.0).to(q.dtype)
            scores = tl.dot(q_tail, tl.trans(k_tail), input_precision="ieee")
            if scales is None:
                scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
            else:
                scores *= key_scales
                scores += tl.dot(q, tl.trans(k), input_precision="ieee") * value_scales
        else:
            v = tl.load(source + BLOCK_TOKENS * DIM + columns, is_written & (columns < DIM), 0.0)
            v = v.to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if scales is not None:
                scores *= key_scales
        scores *= scale
        if softcap is not None:  # softcap * tanh(scores / softcap)
            scores = softcap - 2 * softcap / (1 + tl.exp(scores * (2 / softcap)))
        distance = (position + tokens)[:, None] - keys[None, :]
        if lookaheads is None:  # Unsigned, a key in the future is further away than any window.
            is_visible = distance.to(tl.uint32) < window.to(tl.uint32)
        else:
            is_visible = (distance < window) & (distance >= -ahead[:, None])
        scores = tl.where(is_visible, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        fade, weights = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
        total = total * fade + tl.sum(weights, 1)
        if scales is not None:  # Without MAX_CODE, the product could be too small for fp16.
            weights *= value_scales * MAX_CODE
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        best = new_best

    if scales is not None:
        mixed *= 1 / MAX_CODE
    mixed /= total[:, None]
    if num_splits == 1:
        tl.store(out + at[:, None] * DIM + columns, mixed, inside)
    else:
        part = ((tl.program_id(1) * TOKENS + tokens) * HEADS + heads) * num_splits + split
        tl.store(logs + part, best + tl.log2(total), tokens < num_tokens)
        tl.store(parts + part[:, None] * DIM + columns, mixed, inside)


@triton.jit(do_not_specialize=["window", "num_splits", "tile_size", "round_keys"])
def _merge(
    parts: tl.tensor,
    logs: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    window: int,
    num_splits: int,
    tile_size: int,
    round_keys: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The mean of the splits' parts, weighted by their denominators.

    The grid is (heads, tiles, runs of TOKENS tokens in a tile).
    """
    head, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    tile = tiles + tl.program_id(1) * TILE_WORDS
    first_row, num_tokens, position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_token = tl.program_id(2) * TOKENS
    if first_token >= num_tokens:
        return
    num_busy = _split_keys(position, num_tokens, window, num_splits, round_keys)[2]
    for token in range(first_token, tl.minimum(first_token + TOKENS, num_tokens)):
        best, total = tl.full([], LEAST, tl.float32), tl.full([], 0.0, tl.float32)
        mixed = tl.full([COLUMNS], 0.0, tl.float32)
        for first in range(0, num_busy, SPLITS):
            splits = first + tl.arange(0, SPLITS)
            at = ((tl.program_id(1) * tile_size + token) * HEADS + head) * num_splits + splits
            log = tl.load(logs + at, splits < num_busy, -float("inf"))
            inside = (splits < num_busy)[:, None] & (columns < DIM)[None, :]
            part = tl.load(parts + at[:, None] * DIM + columns[None, :], inside, 0.0)
            new_best = tl.maximum(best, tl.max(log, 0))
            fade, weights = tl.exp2(best - new_best), tl.exp2(log - new_best)
            total = total * fade + tl.sum(weights, 0)
            mixed = mixed * fade + tl.sum(part * weights[:, None], 0)
            best = new_best
        target = out + ((first_row + token) * HEADS + head) * DIM + columns
        tl.store(target, mixed / total, columns < DIM)
