"""Which layers, heads, FFN columns and vocabulary rows each rank holds. Shards may be uneven."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from llama_serve.errors import FatalError

ALIGNMENT = 32  # Kernels work on this many columns at a time.
PADDED_WIDTH = 128  # A GPU pads a quantized matrix's inputs to a multiple of this.
GOLDEN_RATIO = 0.618033988749895  # Its multiples spread evenly over [0, 1), as every nth one does.


@dataclass(frozen=True)
class Heads:
    """Query heads, and the KV heads that they read: the same number of queries for each."""

    query: range
    kv: range


def split(count: int, num_parts: int, unit: int = 1) -> list[range]:
    """Split range(count) as evenly as possible, at multiples of `unit` unless count is too small.

    >>> split(8, 3)
    [range(0, 3), range(3, 6), range(6, 8)]
    """
    if count < unit * num_parts:
        unit = 1
    share, extra = divmod(-(-count // unit), num_parts)
    edges = [min((part * share + min(part, extra)) * unit, count) for part in range(num_parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def split_by_shares(
    count: int, shares: Sequence[float], unit: int = 1, layer: int = 0
) -> list[range]:
    """As `split`, but in proportion to `shares`, and with at least one unit in each part.

    Each layer rounds in its own way, so that over the layers the parts average to their shares.

    >>> split_by_shares(8, [3, 3, 1])
    [range(0, 3), range(3, 7), range(7, 8)]
    """
    if count < unit * len(shares):
        unit = 1
    num_units = -(-count // unit)
    rounding = (0.5 + layer * GOLDEN_RATIO) % 1
    beyond_one = accumulate(quota - 1 for quota in _count_quotas(num_units, shares)[:-1])
    inner = (part + int(extra + rounding) for part, extra in enumerate(beyond_one, 1))
    edges = [0, *(edge * unit for edge in inner), count]
    return [range(start, stop) for start, stop in pairwise(edges)]


def _count_quotas(count: int, shares: Sequence[float]) -> list[float]:
    """Divide `count` in proportion to `shares`, except that no part is less than 1."""
    rising = sorted(shares)
    rate = min((count - small) / sum(rising[small:]) for small in range(len(shares)))
    return [max(share * rate, 1) for share in shares]


def split_heads(num_heads: int, num_kv_heads: int, num_ranks: int) -> list[Heads]:
    """Return each rank's heads: whole KV heads, each with the query heads that read it.

    If ranks outnumber KV heads, several ranks replicate one KV head and split its query heads.
    """
    _require_query_heads(num_heads, num_ranks)
    group = num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        return [Heads(scale(kv, group), kv) for kv in split(num_kv_heads, num_ranks)]
    return [
        Heads(range(kv * group + share.start, kv * group + share.stop), range(kv, kv + 1))
        for kv, ranks in enumerate(split(num_ranks, num_kv_heads))
        for share in split(group, len(ranks))
    ]


def split_heads_by_shares(
    num_heads: int, num_kv_heads: int, shares: Sequence[float], layer: int = 0
) -> list[Heads]:
    """As `split_heads`, in proportion to `shares`. The smallest ranks replicate a KV head first."""
    _require_query_heads(num_heads, len(shares))
    group = num_heads // num_kv_heads
    if len(shares) <= num_kv_heads:
        spans = split_by_shares(num_kv_heads, shares, layer=layer)
        return [Heads(scale(kv, group), kv) for kv in spans]
    rising, heads = sorted(range(len(shares)), key=shares.__getitem__), {}
    for kv, places in enumerate(split(len(shares), num_kv_heads)):
        ranks = [rising[place] for place in places]
        spans = split_by_shares(group, [shares[rank] for rank in ranks], layer=layer)
        for rank, span in zip(ranks, spans, strict=True):
            queries = range(kv * group + span.start, kv * group + span.stop)
            heads[rank] = Heads(queries, range(kv, kv + 1))
    return [heads[rank] for rank in range(len(shares))]


def _require_query_heads(num_heads: int, num_ranks: int) -> None:
    if num_ranks > num_heads:
        raise FatalError(
            f"{num_ranks} ranks outnumber the model's {num_heads} query heads; use fewer ranks"
        )


def count_stage_ranks(num_ranks: int, num_stages: int) -> int:
    if num_ranks % num_stages:
        raise FatalError(
            f"{num_ranks} rank(s) cannot form --pipeline {num_stages} stages of one size; "
            f"start a multiple of {num_stages}"
        )
    return num_ranks // num_stages


def split_layers(
    num_layers: int, num_stages: int, head_cost: float = 0, shares: Sequence[float] = ()
) -> list[range]:
    """Return each pipeline stage's layers, so that the slowest stage is as fast as possible.

    The first stage also runs the LM head, which costs as much as `head_cost` layers. If the
    stages have unequal `shares`, each one's cost is measured against its share.

    >>> split_layers(30, 2, head_cost=8)
    [range(0, 11), range(11, 30)]
    """
    if num_stages > num_layers:
        raise FatalError(
            f"--pipeline {num_stages} has more stages than the model's {num_layers} layers"
        )
    if num_stages == 1:
        return [range(num_layers)]
    if _are_unequal(shares):
        counts, costs = [1] * num_stages, [head_cost, *[0] * (num_stages - 1)]
        for _ in range(num_layers - num_stages):
            counts[
                min(range(num_stages), key=lambda s: (costs[s] + counts[s] + 1) / shares[s])
            ] += 1
        return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
    num_later = num_stages - 1
    first = min(
        range(1, num_layers - num_later + 1),
        key=lambda count: max(count + head_cost, -(-(num_layers - count) // num_later)),
    )
    later = split(num_layers - first, num_later)
    return [range(first), *(range(first + span.start, first + span.stop) for span in later)]


def scale(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _are_unequal(shares: Sequence[float]) -> bool:
    return len(set(shares)) > 1


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model. Larger shards rotate over the layers, to even out memory.

    With `shares`, a stage's layers follow the sum of its ranks' shares, and a rank's part of each
    of those layers follows its own.
    """

    rank: int  # within the stage
    num_ranks: int
    stage: int = 0
    num_stages: int = 1
    shares: tuple[float, ...] = ()  # above 0, for the ranks of all stages in order; none if equal

    def layers(self, num_layers: int, head_cost: float) -> range:
        sums = [sum(self._shares_in(stage)) for stage in range(self.num_stages)]
        return split_layers(num_layers, self.num_stages, head_cost, sums)[self.stage]

    def heads(self, layer: int, num_heads: int, num_kv_heads: int) -> Heads:
        if _are_unequal(shares := self._shares_in(self.stage)):
            return split_heads_by_shares(num_heads, num_kv_heads, shares, layer)[self.rank]
        return split_heads(num_heads, num_kv_heads, self.num_ranks)[self._rotated_rank(layer)]

    def key_heads(self, layer: int, num_heads: int, unit: int = 1) -> range:
        """Return this rank's key heads of a recurrent layer: whole `unit`s, if all get some."""
        if self.num_ranks > num_heads:
            raise FatalError(
                f"{self.num_ranks} ranks outnumber the model's {num_heads} key heads in its "
                "recurrent layers; use fewer ranks, or --pipeline"
            )
        return self._split(num_heads, unit, layer)[self.rank]

    def ffn(self, layer: int, ffn_size: int) -> range:
        unit, shares = ALIGNMENT, self._shares_in(self.stage)
        if _are_unequal(shares) and ffn_size * min(shares) >= PADDED_WIDTH * sum(shares):
            unit = PADDED_WIDTH if ffn_size % PADDED_WIDTH == 0 else ALIGNMENT
        return self._split(ffn_size, unit, layer)[self.rank]

    def vocabularies(self, vocab_size: int) -> list[range]:
        """Return every rank's vocabulary rows, since rank 0 must concatenate their logits."""
        return self._split(vocab_size, ALIGNMENT, layer=0)

    def _split(self, count: int, unit: int, layer: int) -> list[range]:
        """Return the part of each rank in this stage."""
        if _are_unequal(shares := self._shares_in(self.stage)):
            return split_by_shares(count, shares, unit, layer)
        parts, turn = split(count, self.num_ranks, unit), layer % self.num_ranks
        return parts[turn:] + parts[:turn]

    def _shares_in(self, stage: int) -> tuple[float, ...]:
        return self.shares[stage * self.num_ranks :][: self.num_ranks]

    def _rotated_rank(self, layer: int) -> int:
        return (self.rank + layer) % self.num_ranks
