"""One kernel that norms and rotates queries and keys, and writes keys and values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from llama_serve.backends.base import AttentionSpec, Norm
from llama_serve.parallel.step import BLOCK_SIZE

PROGRAM_HEADS = 16


def rotate_and_cache(
    qkv: Tensor, rope_table: Tensor, slots: Tensor, cache: Tensor, spec: AttentionSpec
) -> Tensor:
    """Give the queries. The cache is [pages, kv_heads, keys then values, BLOCK_SIZE, head_dim]."""
    num_rows, heads, kv_heads, dim = qkv.shape[0], spec.num_heads, spec.num_kv_heads, spec.head_dim
    queries = cache.new_empty(num_rows, heads * dim)
    _rotate_and_cache[num_rows, -(-(heads + 2 * kv_heads) // PROGRAM_HEADS)](
        *(
            qkv,
            rope_table,
            slots,
            queries,
            cache,
            *_unpack(spec.query_norm),
            *_unpack(spec.key_norm),
        ),
        *(heads, kv_heads, dim, BLOCK_SIZE, PROGRAM_HEADS, 1 << (dim // 2 - 1).bit_length()),
    )
    return queries


def _unpack(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, norm.eps) if norm else (None, 0.0)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    rope_table: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    query_weight: tl.tensor,
    query_eps: float,
    key_weight: tl.tensor,
    key_eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has some of one token's query, key and value heads, each as two halves."""
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = (heads < HEADS + 2 * KV_HEADS) & (columns < HALF)

    slot = tl.load(slots + token).to(tl.int64)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + columns
    left = tl.load(source, inside, 0.0).to(tl.float32)
    right = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        left, right = _norm(left, right, is_query, query_weight, query_eps, columns, HALF)
    if key_weight is not None:
        left, right = _norm(left, right, ~is_query & ~is_value, key_weight, key_eps, columns, HALF)
    cosines = rope_table + token * DIM + columns
    cos = tl.where(is_value, 1.0, tl.load(cosines, columns < HALF, 0.0))
    sin = tl.where(is_value, 0.0, tl.load(cosines + HALF, columns < HALF, 0.0))
    left, right = left * cos - right * sin, right * cos + left * sin

    target = queries + (token * HEADS + heads) * DIM + columns
    tl.store(target, left, inside & is_query)
    tl.store(target + HALF, right, inside & is_query)
    if slot >= 0:
        sheet = (slot // PAGE * KV_HEADS + (heads - HEADS) % KV_HEADS) * 2 + is_value.to(tl.int32)
        line = cache + (sheet * PAGE + slot % PAGE) * DIM + columns
        tl.store(line, left, inside & ~is_query)
        tl.store(line + HALF, right, inside & ~is_query)


@triton.jit
def _norm(
    left: tl.tensor,
    right: tl.tensor,
    chosen: tl.tensor,
    weight: tl.tensor,
    eps: float,
    columns: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.rsqrt(tl.sum(left * left + right * right, 1) / (2 * HALF) + eps)[:, None]
    left *= tl.where(chosen, scale * tl.load(weight + columns, columns < HALF, 0.0), 1.0)
    right *= tl.where(chosen, scale * tl.load(weight + HALF + columns, columns < HALF, 0.0), 1.0)
    return left, right
