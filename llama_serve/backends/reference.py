"""Every operation in plain torch, on any device: the readable truth, and the fallback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llama_serve.backends.base import NO_TOKEN, Backend, Draws, Replay
from llama_serve.backends.packed import BLOCK, Matrix, Stack
from llama_serve.backends.specs import (
    PLAIN_SUM,
    SILU,
    Activation,
    AttentionSpec,
    ExpertMlps,
    Join,
    LatentInputs,
    LayerCache,
    Norm,
    Router,
)
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE, Step
from llama_serve.quant.format import Weights

QUERY_ROWS = 256  # at a time, which bounds the mask however long the context is


@dataclass(frozen=True)
class Chunk:
    """Neighbouring tokens of one sequence."""

    rows: slice
    positions: range
    origin: int  # the place of the sequence's position 0 in `Batch.slots`


@dataclass(frozen=True)
class Batch:
    chunks: list[Chunk]
    token_ids: Tensor
    positions: Tensor
    rope_variants: Tensor  # [tokens], or empty
    # For each cache group, the slot of every position of every sequence. A sequence's begin at
    # BLOCK_SIZE times the start of its block table.
    slots: Tensor
    places: Tensor  # [tokens], into a group's `slots`

    def write(self, cache: LayerCache, entries: Tensor) -> None:
        cache.blocks[self._slots(cache)[self.places]] = entries.to(cache.blocks.dtype)

    def read(self, cache: LayerCache, chunk: Chunk, window: int | None) -> Tensor:
        """The entries that a chunk's queries see. The last is the last query's own."""
        first = max(chunk.positions.start + 1 - window, 0) if window else 0
        return cache.blocks[self._slots(cache)[chunk.origin :][first : chunk.positions.stop]]

    def _slots(self, cache: LayerCache) -> Tensor:
        return self.slots[cache.group % len(self.slots)]


class ReferenceBackend(Backend[Matrix, Batch]):
    name = "reference"
    quantized_input_unit = BLOCK

    def __init__(self, group: Group, dtype: torch.dtype) -> None:
        super().__init__(group, dtype)
        # cuDNN's attention plans anew for each length, and is reported to go wrong with few KV
        # heads (pytorch/pytorch#193893).
        torch.backends.cuda.enable_cudnn_sdp(False)

    def matrix(self, parts: Sequence[Weights], bias: Tensor | None = None) -> Matrix:
        return Matrix.of(parts, bias, self.device, self.dtype)

    def stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        return Stack.of(read, num_experts, self.device, self.dtype)

    def cache_shape(self, spec: AttentionSpec, num_blocks: int) -> tuple[int, ...]:
        return num_blocks * BLOCK_SIZE, spec.num_parts, spec.num_kv_heads, spec.head_dim

    def read_cache(self, cache: Tensor, spec: AttentionSpec) -> Tensor:
        return cache

    def capture(self, forward: Callable[[Batch], Tensor], max_tokens: int) -> Replay:
        return lambda step, token_ids, _: forward(self._batch(step, token_ids))

    def _batch(self, step: Step, token_ids: Tensor) -> Batch:
        origins = step.table_starts[:-1].astype(np.int64) * BLOCK_SIZE
        chunks = []
        for origin, (start, stop) in zip(origins, pairwise(step.token_starts), strict=True):
            for first in range(start, stop, QUERY_ROWS):
                last = min(first + QUERY_ROWS, stop)
                positions = range(step.positions[first], step.positions[last - 1] + 1)
                chunks.append(Chunk(slice(first, int(last)), positions, int(origin)))
        slots = step.block_tables[:, None].astype(np.int64) * BLOCK_SIZE + np.arange(BLOCK_SIZE)
        by_group = slots.reshape(-1, step.table_starts[-1] * BLOCK_SIZE)
        places = origins.repeat(np.diff(step.token_starts)) + step.positions
        arrays = step.positions, step.rope_variants, by_group, places
        return Batch(chunks, token_ids, *(torch.from_numpy(a).to(self.device) for a in arrays))

    def embed(self, batch: Batch, table: Matrix, first_id: int) -> Tensor:
        return table.rows(batch.token_ids - first_id)

    def read_stage_input(self, batch: Batch, stage_input: Tensor) -> Tensor:
        return stage_input[: len(batch.positions)]

    def rope_table(self, batch: Batch, frequencies: Tensor, amplitude: float) -> Tensor:
        chosen = frequencies[batch.rope_variants] if len(batch.rope_variants) else frequencies[0]
        angles = batch.positions[:, None] * chosen
        return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.multiply(x)

    def linear_by_head(self, x: Tensor, matrices: Stack) -> Tensor:
        heads = x.chunk(matrices.num_experts, dim=1)
        return torch.cat([matrices[index].multiply(head) for index, head in enumerate(heads)], 1)

    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        return x.float().add(other, alpha=scale)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _rms_norm(x.float(), norm)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, join: Join = PLAIN_SUM
    ) -> tuple[Tensor, Tensor]:
        x = _rms_norm(x.float(), join.norm)
        total = x * join.scale if residual is None else residual.add(x, alpha=join.scale)
        if join.gain is not None:
            total *= join.gain
        return _rms_norm(total, norm), total

    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        rope_table: Tensor | None,
        cache: LayerCache,
        spec: AttentionSpec,
    ) -> Tensor:
        heads = qkv.float().unflatten(1, (-1, spec.head_dim))  # [tokens, heads, head_dim]
        q = _rotate(_rms_norm(heads[:, : spec.num_heads], spec.query_norm), rope_table)
        if scaling := spec.query_scaling:
            intervals = batch.positions[:, None, None] // scaling.interval
            q = q * (1 + scaling.beta * intervals.float().log1p())
        if spec.writes_cache:
            k, v = heads[:, spec.num_heads :].chunk(2, dim=1)
            k = _rotate(_rms_norm(k, spec.key_norm), rope_table)
            batch.write(cache, torch.stack([k, _rms_norm(v, spec.value_norm)], dim=1))
        return _attend_all(batch, q, cache, spec)

    def latent_attention(
        self,
        batch: Batch,
        inputs: LatentInputs,
        rope_table: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
    ) -> Tensor:
        q, rope_q = (x.float().unflatten(1, (spec.num_heads, -1)) for x in inputs[:2])
        latent, rope_k = inputs.keys[:, None].float().tensor_split([spec.latent_rank], dim=2)
        k = torch.cat([_rms_norm(latent, spec.key_norm), _rotate_pairs(rope_k, rope_table)], dim=2)
        batch.write(cache, k[:, None])
        q = torch.cat([q, _rotate_pairs(rope_q, rope_table)], dim=2)
        return _attend_all(batch, q, cache, spec)

    def act_and_mul(
        self, gate: Tensor, activation: Activation = SILU, up: Tensor | None = None
    ) -> Tensor:
        gate, up = gate.chunk(2, dim=1) if up is None else (gate, up)
        slope, cubic, limit, up_offset, is_sigmoid = activation
        gate, up = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
        opening = torch.sigmoid(gate * (slope + cubic * gate * gate))
        return (opening if is_sigmoid else gate * opening) * (up + up_offset)

    def route(self, batch: Batch, x: Tensor, router: Router) -> Tensor:
        routing, logits = (
            router.routing,
            functional.linear(x.float(), router.weight, router.logit_bias),
        )
        scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(dim=1)
        ranks = scores if router.bias is None else scores + router.bias
        if routing.top_groups < routing.num_groups:
            groups = ranks.unflatten(1, (routing.num_groups, -1))  # [tokens, groups, experts]
            best = groups.topk(2).values.sum(dim=2).topk(routing.top_groups).indices
            is_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
            ranks = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)
        ids = ranks.topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.renormalizes:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        if router.expert_scales is not None:
            weights = weights * router.expert_scales[ids]
        return torch.cat([ids.float(), weights * routing.scale], dim=1)

    def experts(
        self, x: Tensor, routes: Tensor, mlps: ExpertMlps, base: Tensor | None = None
    ) -> Tensor:
        """Unlike the other ops, this waits for the device, to learn which experts were chosen."""
        ids, weights = routes.chunk(2, dim=1)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(ids.flatten().int().tolist())):
            rows, places = torch.where(ids == expert)
            gate_up = _project(x[rows], mlps.gate_up, mlps.gate_up_bias, expert)
            active = self.act_and_mul(gate_up, mlps.activation)
            result = _project(active, mlps.down, mlps.down_bias, expert)
            total[rows] += result * weights[rows, places, None]
        return total if base is None else total + base

    def sample(self, logits: Tensor, draws: Draws, uploaded: Tensor) -> Tensor:
        _, top_k, _, _, key = uploaded.split(1, dim=1)
        temperature, _, top_p, floor, _ = uploaded.view(torch.float32).split(1, dim=1)
        best, tokens = logits.max(dim=1, keepdim=True)
        if draws["temperature"].any():
            weights = ((logits - best) / temperature).exp()  # The likeliest token has 1.
            if draws["top_k"].any() or (draws["top_p"] < 1).any():
                floor = floor.maximum(_least_kept(weights, top_k, top_p))
            race = weights * (weights >= floor) / _noise(key, logits.shape[1])
            tokens = torch.where(temperature > 0, race.argmax(dim=1, keepdim=True), tokens)
        return torch.where(best.isfinite(), tokens, NO_TOKEN)[:, 0].int()


def _project(x: Tensor, stack: Stack, biases: Tensor | None, expert: int) -> Tensor:
    y = stack[expert].multiply(x)
    return y if biases is None else y + biases.view(stack.num_experts, -1)[expert]


def _rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(heads: Tensor, rope_table: Tensor | None) -> Tensor:
    if rope_table is None:
        return heads
    cos, sin = rope_table[:, None].chunk(2, dim=-1)
    num_pairs = cos.shape[-1]
    left, right, rest = heads.tensor_split([num_pairs, 2 * num_pairs], dim=-1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin, rest], dim=-1)


def _rotate_pairs(heads: Tensor, rope_table: Tensor) -> Tensor:
    """RoPE on dimensions 2i and 2i + 1, where `_rotate` pairs i with i + half."""
    halves = _rotate(torch.cat([heads[..., 0::2], heads[..., 1::2]], dim=-1), rope_table)
    return torch.stack(halves.chunk(2, dim=-1), dim=-1).flatten(-2)


def _attend_all(batch: Batch, q: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
    q = q.to(cache.blocks.dtype)
    outputs = [_attend(q[c.rows], batch.read(cache, c, spec.window), spec) for c in batch.chunks]
    return torch.cat(outputs)


def _attend(q: Tensor, kv: Tensor, spec: AttentionSpec) -> Tensor:
    """q: [tokens, heads, head_dim]; kv: [context, parts, kv_heads, head_dim]."""
    keys = torch.arange(len(kv), device=q.device)
    queries = keys[-len(q) :, None]
    visible = (keys <= queries) & (keys > queries - (spec.window or len(kv)))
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


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight in each row that passes top_k and then top_p. Ties stay together."""
    ranked = weights.sort(dim=1, descending=True).values
    kth = ranked.gather(1, top_k.long().clamp(1, ranked.shape[1]) - 1) * (top_k > 0)
    mass = (ranked * (ranked >= kth)).cumsum(dim=1)
    last = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
    return torch.where(top_p < 1, ranked.gather(1, last), kth)


def _noise(keys: Tensor, vocab_size: int) -> Tensor:
    """Exponential noise, from MurmurHash3's 32-bit finaliser: [rows, vocab_size]."""
    mask = 0xFFFFFFFF
    bits = (torch.arange(vocab_size, device=keys.device) * 0x9E3779B9 ^ keys) & mask
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & mask
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & mask
    uniform = (((bits ^ bits >> 16).float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -torch.log1p(-uniform)
