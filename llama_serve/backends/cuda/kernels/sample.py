"""Token masks, and sampling without a sort that chooses the same tokens as ReferenceBackend.sample.

Many programs read a row once, and summarise each group of neighbouring tokens. From that, one
program finds a weight below which no token matters, and reads only the groups that reach it.

A weight is a probability relative to the likeliest token's. Weights are compared by their bits,
which order as they do, and which can be bisected.
"""

import triton
import triton.language as tl
from torch import Tensor

from llama_serve.backends import base

GROUP = tl.constexpr(64)  # tokens; a top_k beyond the number of groups narrows nothing
TILE = tl.constexpr(32)  # groups that a program reads at a time
SPAN = tl.constexpr(2048)  # likewise, tokens
SUMMARY_WORDS = tl.constexpr(4)  # for each group: see _summarise
DRAW_WORDS = tl.constexpr(base.DRAW.itemsize // 4)
NO_TOKEN = tl.constexpr(base.NO_TOKEN)
INF = tl.constexpr(float("inf"))


def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """See Backend.mask_logits."""
    assert logits.is_contiguous()
    vocab_size = logits.shape[1]
    _mask[len(rows), triton.cdiv(vocab_size, SPAN.value)](logits, rows, masks, vocab_size)


# One variant serves every vocabulary, so the start-up self-test compiles the one that steps use.
@triton.jit(do_not_specialize=["logits", "rows", "masks", "vocab_size"])
def _mask(logits: tl.tensor, rows: tl.tensor, masks: tl.tensor, vocab_size: tl.tensor) -> None:
    index = tl.program_id(0)
    row = tl.load(rows + index).to(tl.int64)
    tokens = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    words = tl.load(masks + index * tl.cdiv(vocab_size, 32) + tokens // 32, tokens < vocab_size, -1)
    tl.store(logits + row * vocab_size + tokens, -INF, (words >> tokens % 32 & 1) == 0)


def sample(logits: Tensor, uploaded: Tensor) -> Tensor:
    """See Backend.sample."""
    logits, uploaded = logits.contiguous(), uploaded.contiguous()
    rows, vocab_size = logits.shape
    tiles = triton.cdiv(vocab_size, TILE.value * GROUP.value)
    sizes = {"VOCAB": vocab_size, "GROUPS": triton.next_power_of_2(tiles) * TILE.value}
    summaries = logits.new_empty(rows, SUMMARY_WORDS.value, sizes["GROUPS"])
    lists = uploaded.new_empty(rows, sizes["GROUPS"] + vocab_size)
    tokens = uploaded.new_empty(rows)
    _summarise[rows, tiles](logits, uploaded, summaries, **sizes, num_warps=8)
    _choose[rows,](logits, uploaded, summaries, lists, tokens, **sizes, num_warps=8, maxnreg=255)
    return tokens


@triton.jit(do_not_specialize_on_alignment=["draws"])
def _summarise(
    logits: tl.tensor,
    draws: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Each group's peak logit, its mass and best score beside that peak, and its winner's logit."""
    row = tl.program_id(0).to(tl.int64)
    temperature, _, _, _, key = _draw(draws, row)
    groups = tl.program_id(1) * TILE + tl.arange(0, TILE)
    summary = summaries + row * SUMMARY_WORDS * GROUPS + groups
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)
    values = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB, -INF)
    peaks = tl.max(tl.where(values == values, values, INF), 1)  # A maximum would skip NaN.
    tl.store(summary, peaks)
    if temperature > 0:
        weights = _weigh(values, tl.where(peaks > -INF, peaks, 0.0)[:, None], temperature)
        scores = weights / _noise(key, tokens)
        best = tl.max(scores, 1)
        tl.store(summary + GROUPS, tl.sum(weights, 1))
        tl.store(summary + 2 * GROUPS, best)
        tl.store(summary + 3 * GROUPS, tl.max(tl.where(scores == best[:, None], values, -INF), 1))


@triton.jit(do_not_specialize_on_alignment=["draws"])
def _choose(
    logits: tl.tensor,
    draws: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    chosen: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, min_p, key = _draw(draws, row)
    logits += row * VOCAB
    summaries += row * SUMMARY_WORDS * GROUPS
    listed_groups = lists + row * (GROUPS + VOCAB)
    listed_tokens = listed_groups + GROUPS
    groups = tl.arange(0, GROUPS)
    real = groups < (VOCAB + GROUP - 1) // GROUP
    peaks = tl.load(summaries + groups, real, -INF)
    peak, peak_group = tl.max(peaks, 0, return_indices=True)

    if tl.abs(peak) == INF:
        token = tl.full((), NO_TOKEN, tl.int32)
    elif temperature == 0:
        members = peak_group * GROUP + tl.arange(0, GROUP)
        token = peak_group * GROUP + tl.argmax(tl.load(logits + members, members < VOCAB, -INF), 0)
    else:
        heights = _weigh(peaks, peak, temperature)
        mass = tl.sum(heights * tl.load(summaries + GROUPS + groups, real, 0.0))
        if top_k > 0:
            # If k groups reach a floor, at least k tokens do.
            tl.debug_barrier()
            tl.store(summaries + groups, heights)
            tl.debug_barrier()
            floor = _floor_of_top(summaries, GROUPS, top_k, 1)
        else:
            # If the winner among all tokens is filtered out, a likelier one takes its place.
            leader = tl.argmax(heights * tl.load(summaries + 2 * GROUPS + groups, real, 0.0), 0)
            floor = _bits(_weigh(tl.load(summaries + 3 * GROUPS + leader), peak, temperature))
            floor = tl.maximum(floor, _bits(min_p))

        wanted = _bits(heights) >= floor
        places, num_groups = _places(wanted)
        tl.store(listed_groups + places, groups, wanted)
        tl.debug_barrier()
        size = _narrow(
            logits, listed_tokens, listed_groups, num_groups, peak, temperature, floor, VOCAB
        )
        weights = logits  # which _narrow has overwritten
        if top_k > 0:
            floor = _floor_of_top(weights, size, top_k, floor)
            mass = _total(weights, size, floor, COUNT=False)

        # A token passes top_p if the likelier ones fall short of it. Mostly the first winner does.
        token, above = _race(weights, listed_tokens, size, tl.maximum(floor, _bits(min_p)), key)
        if top_p < 1:
            enough = tl.maximum(top_p * mass, 1.0)  # The likeliest token always passes.
            while _total(weights, size, above, COUNT=False) >= enough:
                token, above = _race(weights, listed_tokens, size, above, key)
    tl.store(chosen + row, token)


@triton.jit
def _narrow(
    logits: tl.tensor,
    tokens: tl.tensor,
    groups: tl.tensor,
    num_groups: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """List and count the `tokens` that reach `floor`. Their weights replace the first `logits`."""
    size = 0
    for start in range(0, num_groups, TILE):
        index = start + tl.arange(0, TILE)
        group = tl.load(groups + index, index < num_groups, VOCAB)
        members = tl.reshape(group[:, None] * GROUP + tl.arange(0, GROUP), TILE * GROUP)
        weights = _weigh(tl.load(logits + members, members < VOCAB, -INF), peak, temperature)
        wanted = _bits(weights) >= floor
        places, count = _places(wanted)
        tl.debug_barrier()  # The groups ascend, so all that is overwritten has now been read.
        tl.store(logits + size + places, weights, wanted)
        tl.store(tokens + size + places, members, wanted)
        size += count
    tl.debug_barrier()
    return size


@triton.jit
def _floor_of_top(weights: tl.tensor, size: tl.tensor, k: tl.tensor, low: tl.tensor) -> tl.tensor:
    """A floor from `low` up that leaves only the `k` greatest weights, and their ties."""
    low, high = tl.cast(low, tl.int32), 0x3F800001  # just above 1
    while high - low > 1:
        middle = (low + high) // 2
        count = _total(weights, size, middle, COUNT=True)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return low


@triton.jit
def _total(weights: tl.tensor, size: tl.tensor, floor: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The number, or else the sum, of the weights that reach `floor`, which is above 0."""
    totals = tl.zeros((SPAN,), tl.float32)
    for start in range(0, size, SPAN):
        index = start + tl.arange(0, SPAN)
        values = tl.load(weights + index, index < size, 0.0)
        totals += tl.where(_bits(values) >= floor, 1.0 if COUNT else values, 0.0)
    return tl.sum(totals)


@triton.jit
def _race(
    weights: tl.tensor, tokens: tl.tensor, size: tl.tensor, floor: tl.tensor, key: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The winner among the tokens that reach `floor`, and the least floor that it would miss."""
    best, winner = -1.0, 0
    for start in range(0, size, SPAN):
        index = start + tl.arange(0, SPAN)
        values = tl.load(weights + index, index < size, 0.0)
        scores = values / _noise(key, tl.load(tokens + index, index < size, 0))
        score, place = tl.max(tl.where(_bits(values) >= floor, scores, 0.0), 0, return_indices=True)
        winner = tl.where(score > best, start + place, winner)
        best = tl.maximum(best, score)
    return tl.load(tokens + winner), _bits(tl.load(weights + winner)) + 1


@triton.jit
def _draw(draws: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """The fields of one DRAW."""
    words = draws + row * DRAW_WORDS
    floats = words.to(tl.pointer_type(tl.float32))
    key = tl.load(words + 4).to(tl.uint32)
    return tl.load(floats), tl.load(words + 1), tl.load(floats + 2), tl.load(floats + 3), key


@triton.jit
def _noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = tokens.to(tl.uint32) * 0x9E3779B9 ^ key
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    uniform = tl.minimum(((bits ^ bits >> 16).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-uniform), which the interpreter lacks. The quotient undoes the rounding of `rest`.
    rest = 1 - uniform
    return tl.where(rest == 1, uniform, tl.log(rest) * uniform / (rest - 1))


@triton.jit
def _places(wanted: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where each wanted element goes when the others are dropped, and how many there are."""
    ones = wanted.to(tl.int32)
    return tl.cumsum(ones, 0) - 1, tl.sum(ones)


@triton.jit
def _weigh(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((values - peak) / temperature)


@triton.jit
def _bits(weights: tl.tensor) -> tl.tensor:
    return weights.to(tl.int32, bitcast=True)
