"""The back-end interface in plain torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from llama_serve.backends.base import NO_TOKEN, Backend, Draws, Replay
from llama_serve.backends.packed import BLOCK, Matrix, Stack
from llama_serve.backends.reference import recurrent
from llama_serve.backends.reference.attention import (
    attend_all,
    rms_norm,
    rotate,
    rotate_pairs,
    select_keys,
)
from llama_serve.backends.reference.batch import Batch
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
)
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.quant.format import Weights
from llama_serve.quant.ngram_table import NgramTable


class ReferenceBackend(Backend[Matrix, Batch]):
    name = "reference"
    quantized_input_unit = BLOCK

    def __init__(
        self, group: Group, dtype: torch.dtype, kv_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(group, dtype, kv_dtype)
        # cuDNN's attention plans anew for each length, and is reported to go wrong with few KV
        # heads (pytorch/pytorch#193893).
        torch.backends.cuda.enable_cudnn_sdp(False)

    def matrix(self, parts: Sequence[Weights], bias: Tensor | None = None) -> Matrix:
        return Matrix.of(parts, bias, self.device, self.dtype)

    def stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        return Stack.of(read, num_experts, self.device, self.dtype)

    def host_stack(self, read: Callable[[int], Sequence[Weights]], num_experts: int) -> Stack:
        return Stack.of(read, num_experts, self.device, self.dtype, is_in_host_memory=True)

    def cache_shape(self, spec: AttentionSpec, num_blocks: int) -> tuple[int, ...]:
        return num_blocks * BLOCK_SIZE, spec.num_parts, spec.num_kv_heads, spec.head_dim

    def read_cache(self, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        return cache.blocks

    def capture(self, forward: Callable[[Batch], Tensor], max_tokens: int) -> Replay:
        return lambda step, token_ids, _: forward(Batch.of(step, token_ids))

    def embed(self, batch: Batch, table: Matrix, first_id: int) -> Tensor:
        return table.rows(batch.token_ids - first_id)

    def embed_images(self, batch: Batch, x: Tensor, scale: float) -> Tensor:
        if images := batch.images:
            x[images.tokens] = (images.rows * scale).to(x.dtype) if len(images.rows) else 0
        return x

    def read_token_ids(self, batch: Batch, width: int, origin: int) -> Tensor:
        return (batch.token_ids[:, None] - origin).float().expand(-1, width)

    def embed_ngrams(self, ids: Tensor, table: NgramTable, end_id: int) -> Tensor:
        """Like `experts`, this waits for the device."""
        heads_per_size, rows = len(table.sizes) // (ids.shape[1] - 1), []
        for tokens in (ids.long() + end_id).tolist():
            hashed, has_ended = tokens[0] * table.multipliers[0], False
            for age, token in enumerate(tokens[1:], 1):
                has_ended |= token == end_id
                hashed ^= (end_id if has_ended else token) * table.multipliers[age]
                heads = range((age - 1) * heads_per_size, age * heads_per_size)
                rows += [table.offsets[head] + hashed % table.sizes[head] for head in heads]
        return table.read(rows).view(len(ids), -1).to(self.device)

    def read_stage_input(self, batch: Batch, stage_input: Tensor) -> Tensor:
        return stage_input[: len(batch.positions)]

    def rope_table(
        self, batch: Batch, frequencies: Tensor, amplitude: float, axes: Tensor | None = None
    ) -> Tensor:
        chosen = frequencies[batch.rope_variants] if len(batch.rope_variants) else frequencies[0]
        positions = batch.positions[:, None]
        if axes is not None and batch.images and len(batch.images.rope_shifts):
            positions = positions + batch.images.rope_shifts[:, axes]
        angles = positions * chosen
        return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.multiply(x)

    def linear_by_head(self, x: Tensor, matrices: Stack) -> Tensor:
        heads = x.chunk(matrices.num_experts, dim=1)
        return torch.cat([matrices[index].multiply(head) for index, head in enumerate(heads)], 1)

    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
        return x.float().add(other, alpha=scale)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x.float(), norm)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm | None, join: Join = PLAIN_SUM
    ) -> tuple[Tensor, Tensor]:
        x = rms_norm(x.float(), join.norm)
        total = x * join.scale if residual is None else residual.add(x, alpha=join.scale)
        if join.gain is not None:
            total *= join.gain
        return rms_norm(total, norm), total

    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        rope_table: Tensor | None,
        cache: LayerCache,
        spec: AttentionSpec,
        selection: Tensor | None = None,
    ) -> Tensor:
        heads = qkv.float().unflatten(1, (-1, spec.head_dim))  # [tokens, heads, head_dim]
        q = rotate(rms_norm(heads[:, : spec.num_heads], spec.query_norm), rope_table)
        if scaling := spec.query_scaling:
            intervals = batch.positions[:, None, None] // scaling.interval
            q = q * (1 + scaling.beta * intervals.float().log1p())
        if spec.writes_cache:
            k, v = heads[:, spec.num_heads :].chunk(2, dim=1)
            k = rotate(rms_norm(k, spec.key_norm), rope_table)
            batch.write(cache, torch.stack([k, rms_norm(v, spec.value_norm)], dim=1), spec)
        return attend_all(batch, q, cache, spec, self.dtype, selection)

    def select_keys(
        self, batch: Batch, inputs: IndexInputs, cache: LayerCache, spec: IndexerSpec
    ) -> Tensor:
        return select_keys(batch, inputs, cache, spec)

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
        k = torch.cat([rms_norm(latent, spec.key_norm), rotate_pairs(rope_k, rope_table)], dim=2)
        if spec.writes_cache:
            batch.write(cache, k[:, None], spec)
        q = torch.cat([q, rotate_pairs(rope_q, rope_table)], dim=2)
        return attend_all(batch, q, cache, spec, self.dtype)

    def causal_conv(self, batch: Batch, x: Tensor, state: LayerState, spec: ConvSpec) -> Tensor:
        return recurrent.causal_conv(batch.state_plans, x, state, spec)

    def delta_rule(
        self, batch: Batch, qkv: Tensor, ba: Tensor, z: Tensor, state: LayerState, spec: DeltaSpec
    ) -> Tensor:
        heads = recurrent.delta_rule(batch.state_plans, qkv, ba, state, spec)
        y = rms_norm(heads, spec.norm).flatten(1)
        z = z[:, -y.shape[1] :].float()
        return y * (z.sigmoid() if spec.gate_is_sigmoid else functional.silu(z))

    def add_norm_streams(
        self,
        x: Tensor,
        streams: Tensor | None,
        weights: Tensor | None,
        norm: Norm | None,
        count: int,
        width: int,
    ) -> tuple[Tensor, Tensor]:
        total = x.float().unflatten(1, (-1, width)).expand(-1, count, -1)
        if weights is not None:
            total = total * 2 * torch.sigmoid(weights[:, -count:, None].float() / count)
        if streams is not None:
            total = total + streams.view(total.shape)
        by_stream = norm and Norm(norm.weight.view(count, width), norm.eps)
        return rms_norm(total, by_stream).flatten(1), total.flatten(1)

    def mix_streams(self, streams: Tensor, gates: Tensor, count: int) -> Tensor:
        return (streams * gates.float().sigmoid()).view(len(streams), count, -1).mean(dim=1)

    def gate_streams(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        num_tokens, width = value.shape
        match = (queries * keys).view(num_tokens, -1, width).sum(dim=2, keepdim=True) / width**0.5
        gates = torch.sigmoid(match.sign() * match.abs().clamp(min=1e-6).sqrt())
        return (gates * value[:, None]).flatten(1)

    def silu(self, x: Tensor, width: int, scale: float) -> Tensor:
        return functional.silu(x[:, :width].float() * scale)

    def sigmoid_gate(self, values: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return values * torch.sigmoid(x.float() @ weight[:, None])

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
            gate_up = _project(x[rows], mlps.gate_up, mlps.gate_up_bias, mlps.gate_up_term, expert)
            active = self.act_and_mul(gate_up, mlps.activation)
            result = _project(active, mlps.down, mlps.down_bias, mlps.down_term, expert)
            total[rows] += result * weights[rows, places, None]
        return total if base is None else total + base

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
        is_banned = bits.flatten(1)[:, : logits.shape[1]] == 0
        logits[rows] = logits[rows].masked_fill(is_banned, -torch.inf)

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


def _project(
    x: Tensor, stack: Stack, biases: Tensor | None, term: tuple[Stack, Stack] | None, expert: int
) -> Tensor:
    y = stack[expert].multiply(x)
    if term:
        y = y + term[1][expert].multiply(term[0][expert].multiply(x))
    return y if biases is None else y + biases.view(stack.num_experts, -1)[expert]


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
