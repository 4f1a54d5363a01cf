"""RoPE, attention over the KV cache, and the choice of keys for sparse attention."""

import torch
from torch import Tensor
from torch.nn import functional

from llama_serve.backends.reference.batch import Batch, Chunk
from llama_serve.backends.reference.int8_cache import hadamard
from llama_serve.backends.specs import AttentionSpec, IndexerSpec, IndexInputs, LayerCache, Norm


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight


def rotate(heads: Tensor, rope_table: Tensor | None) -> Tensor:
    if rope_table is None:
        return heads
    cos, sin = rope_table[:, None].chunk(2, dim=-1)
    num_pairs = cos.shape[-1]
    left, right, rest = heads.tensor_split([num_pairs, 2 * num_pairs], dim=-1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin, rest], dim=-1)


def rotate_pairs(heads: Tensor, rope_table: Tensor) -> Tensor:
    """RoPE on dimensions 2i and 2i + 1, where `rotate` pairs i with i + half."""
    halves = rotate(torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=-1), rope_table)
    return torch.stack(halves.chunk(2, dim=-1), dim=-1).flatten(-2)


def attend_all(
    batch: Batch,
    q: Tensor,
    cache: LayerCache,
    spec: AttentionSpec,
    dtype: torch.dtype,
    selection: Tensor | None = None,
) -> Tensor:
    is_int8, outputs = cache.scales is not None, []
    q = (hadamard(q, spec.hadamard_size) if is_int8 else q).to(dtype)
    for chunk in batch.chunks:
        groups = None if selection is None else selection[chunk.rows]
        kv = batch.read(cache, chunk, spec).to(dtype)
        outputs.append(_attend(q[chunk.rows], kv, chunk, spec, groups))
    mixed = torch.cat(outputs)
    return hadamard(mixed.float(), spec.hadamard_size) if is_int8 and spec.latent_rank else mixed


def _attend(
    q: Tensor, kv: Tensor, chunk: Chunk, spec: AttentionSpec, groups: Tensor | None
) -> Tensor:
    """q: [tokens, heads, head_dim]; kv: [context, parts, kv_heads, head_dim]."""
    keys = torch.arange(len(kv), device=q.device)
    last_keys = queries = keys[chunk.positions.start - chunk.find_keys(spec).start :][
        : len(q), None
    ]
    if spec.bidirectional_images and len(chunk.lookaheads):
        last_keys = queries + torch.from_numpy(chunk.lookaheads).to(q.device)[:, None]
    visible = (keys <= last_keys) & (keys > queries - (spec.window or len(kv)))
    if spec.indexer and groups is not None:
        size = spec.indexer.group_size
        is_chosen = visible.new_zeros(len(q), len(kv) // size + 2).scatter_(1, groups + 1, True)
        visible &= is_chosen[:, keys // size + 1] | (keys // size == (queries + 1) // size)
    q = q.unflatten(1, (kv.shape[2], -1)).permute(1, 2, 0, 3)  # [kv_heads, group, tokens, dim]
    parts = kv.permute(1, 2, 0, 3)[:, :, None].expand(-1, -1, q.shape[1], -1, -1)
    k, v, scale = parts[0], parts[-1][..., : spec.value_dim], spec.softmax_scale
    if spec.softcap is None and spec.sinks is None:
        mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    else:
        scores = q.float() @ k[:, :1].float().mT * scale
        if spec.softcap is not None:
            scores = spec.softcap * (scores / spec.softcap).tanh()
        scores = scores.masked_fill(~visible, -torch.inf)
        log_total = scores.logsumexp(dim=3, keepdim=True)
        if spec.sinks is not None:
            log_total = log_total.logaddexp(spec.sinks.view(*q.shape[:2], 1, 1))
        mixed = (scores - log_total).exp() @ v[:, :1].float()
    return mixed.permute(2, 0, 1, 3).flatten(1)


def select_keys(batch: Batch, inputs: IndexInputs, cache: LayerCache, spec: IndexerSpec) -> Tensor:
    """Each token's chosen groups, by their place in its sequence: [tokens, top_k], or -1."""
    assert cache.index_keys is not None
    size, index_keys = spec.group_size, cache.index_keys.flatten(0, 1)
    q = inputs.queries[:, spec.head_dim :].float().unflatten(1, (spec.num_heads, -1))
    q = rotate(rms_norm(q, spec.query_norm), inputs.rope_table)
    keys = rotate(rms_norm(inputs.keys[:, None].float(), spec.key_norm), inputs.key_rope_table)
    places = [  # of the whole groups so far, in `index_keys`
        batch.slots_of(cache)[chunk.origin :][size - 1 : chunk.positions.stop : size] // size
        for chunk in batch.chunks
    ]
    for chunk, known in zip(batch.chunks, places, strict=True):
        new = keys[chunk.rows][(-1 - chunk.positions.start) % size :: size, 0]
        index_keys[known[len(known) - len(new) :]] = new.to(index_keys.dtype)
    chosen = []
    for chunk, known in zip(batch.chunks, places, strict=True):
        scores = (q[chunk.rows] @ index_keys[known].float().T).relu().sum(dim=1)
        num_whole = (batch.positions[chunk.rows, None] + 1) // size
        scores.masked_fill_(torch.arange(len(known), device=q.device) >= num_whole, -1)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
        best = torch.where(best < num_whole, best, -1)
        chosen.append(functional.pad(best, (0, spec.top_k - best.shape[1]), value=-1))
    return torch.cat(chosen)
