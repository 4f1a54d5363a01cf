"""Chooses each token's experts. cuBLAS computes the router's logits, and one kernel the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from llama_serve.backends.cuda import metadata
from llama_serve.backends.specs import Router

NO_SLOT = tl.constexpr(metadata.NO_SLOT)
NO_EXPERT = tl.constexpr(-1)  # A graph's padding rows choose it, so no weights are read for them.


def route(x: Tensor, router: Router, slots: Tensor) -> Tensor:
    routing, logits = router.routing, functional.linear(x.float(), router.weight, router.logit_bias)
    routes = logits.new_empty(len(x), 2 * routing.top_k, dtype=torch.float32)
    # Without a limit on groups, all experts are one group.
    num_groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    group_size = routing.num_experts // num_groups
    _route[(len(x),)](
        logits,
        router.bias,
        router.expert_scales,
        slots,
        routes,
        float(routing.scale),
        NUM_GROUPS=num_groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k,
        IS_SIGMOID=routing.is_sigmoid,
        RENORMALIZES=routing.renormalizes,
        GROUPS=triton.next_power_of_2(num_groups),
        MEMBERS=triton.next_power_of_2(group_size),
        PLACES=triton.next_power_of_2(routing.top_k),
        num_warps=1,
    )
    return routes


@triton.jit
def _route(
    logits: tl.tensor,  # [rows, experts]
    bias: tl.tensor,  # or None
    expert_scales: tl.tensor,  # or None
    slots: tl.tensor,
    routes: tl.tensor,  # [rows, 2 * TOP_K]
    scale: float,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,  # NUM_GROUPS, GROUP_SIZE and TOP_K, as powers of two
    MEMBERS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row, groups, members = tl.program_id(0), tl.arange(0, GROUPS), tl.arange(0, MEMBERS)
    is_real = (groups < NUM_GROUPS)[:, None] & (members < GROUP_SIZE)[None, :]
    ids = groups[:, None] * GROUP_SIZE + members[None, :]
    scores = tl.load(logits + row * NUM_GROUPS * GROUP_SIZE + ids, is_real, -float("inf"))
    if IS_SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = scores if bias is None else scores + tl.load(bias + ids, is_real, 0.0)
    ranks = tl.where(tl.abs(ranks) < float("inf"), ranks, 0.0)  # NaN must choose real experts too.
    ranks = tl.where(is_real, ranks, -float("inf"))

    if NUM_GROUPS > 1:
        is_best = members[None, :] == tl.argmax(ranks, 1)[:, None]
        sums = tl.max(ranks, 1) + tl.max(tl.where(is_best, -float("inf"), ranks), 1)
        is_kept = groups < 0
        for _ in range(TOP_GROUPS):
            is_kept |= groups == tl.argmax(tl.where(is_kept, -float("inf"), sums), 0)
        ranks = tl.where(is_kept[:, None], ranks, -float("inf"))

    places = tl.arange(0, PLACES)
    chosen, weights = tl.zeros((PLACES,), tl.int32), tl.zeros((PLACES,), tl.float32)
    for place in range(TOP_K):
        best = tl.min(tl.where(ranks == tl.max(ranks), ids, NUM_GROUPS * GROUP_SIZE))
        is_chosen = is_real & (ids == best)
        chosen = tl.where(places == place, best, chosen)
        weights = tl.where(places == place, tl.sum(tl.where(is_chosen, scores, 0.0)), weights)
        ranks = tl.where(is_chosen, -float("inf"), ranks)
    if RENORMALIZES:
        weights /= tl.sum(weights) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen)
    chosen = tl.where(tl.load(slots + row) == NO_SLOT, NO_EXPERT, chosen)
    routes += row * 2 * TOP_K + places
    tl.store(routes, chosen.to(tl.float32), places < TOP_K)
    tl.store(routes + TOP_K, weights * scale, places < TOP_K)
