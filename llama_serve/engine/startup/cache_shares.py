"""Divides the memory for KV caches among the models on one device, and among their pools.

Each model gets the same number of bytes, with two exceptions: the flags that size a cache are
honoured first, and memory that one model cannot use goes to the others.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import CacheCost, Sizes, count_useful_blocks, find_largest
from llama_serve.engine.cache.snapshots import SLOTS_PER_AGENT
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.capacity import (
    DEFAULT_BATCH_SIZE,
    USEFUL_CONTEXT_TOKENS,
    count_least_state_bytes,
    count_step_tokens,
)
from llama_serve.engine.startup.memory import NO_NEIGHBOURS, Neighbours, Room
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import count_blocks

# Where no flag sets the context, it goes before the sliding pools for this much of the memory.
DEFAULT_CONTEXT_SHARE = 1 / 2
DEFAULT_STATE_SHARE = 1 / 3  # for state slots, unless the KV cache has no use for the rest
SHARE_BESIDE_ON_DEMAND = 1 / 2  # of the free memory beyond what the flags ask for
LEAST_USEFUL_SLOTS = 32  # Even one request at a time may come from several conversations.
MAX_STATE_SLOTS = 4096  # Each eviction looks at them all.


@dataclass(frozen=True)
class CacheRequest:
    """The least and the most KV cache memory that one model can use."""

    settings: Settings
    trained_seq_len: int
    cost: CacheCost
    step_tokens: int  # the largest token budget

    @classmethod
    def of(
        cls, settings: Settings, trained_seq_len: int, cost: CacheCost, group: Group
    ) -> "CacheRequest":
        batch_size = settings.max_batch_size or DEFAULT_BATCH_SIZE
        return cls(settings, trained_seq_len, cost, count_step_tokens(group, batch_size))

    @property
    def useful_bytes(self) -> int:
        """As `min_bytes`, but with a useful context if no flag gives one."""
        if self.settings.kv_cache_tokens or self.settings.max_seq_len:
            return self.min_bytes
        num_tokens = min(USEFUL_CONTEXT_TOKENS, self.trained_seq_len)
        kv_bytes = self.cost.count_least_bytes(num_tokens, is_one_request=True)
        return kv_bytes + self.min_bytes - self._min_kv_bytes

    @property
    def min_bytes(self) -> int:
        return self._min_kv_bytes + count_least_state_bytes(self.settings, self.cost)

    @property
    def max_bytes(self) -> int:
        states = self.cost.states
        return self._max_kv_bytes + (states.count_bytes(self._max_slots) if states else 0)

    def fit(self, num_bytes: int) -> Sizes:
        """Return the pools that make the best use of `num_bytes`."""
        if not (states := self.cost.states):
            return self._fit_kv(num_bytes)
        share = max(
            DEFAULT_STATE_SHARE * num_bytes,
            num_bytes - self._max_kv_bytes,
            self.min_bytes - self._min_kv_bytes,
        )
        share = min(share, num_bytes - self._min_kv_bytes)
        num_slots = find_largest(self._max_slots, lambda n: states.count_bytes(n) <= share)
        return *self._fit_kv(num_bytes - states.count_bytes(num_slots)), num_slots

    @property
    def _min_kv_bytes(self) -> int:
        if self.settings.kv_cache_tokens:
            return self._max_kv_bytes
        return self.cost.count_least_bytes(self.settings.max_seq_len or 1, is_one_request=True)

    @property
    def _max_kv_bytes(self) -> int:
        return self.cost.count_bytes(self._size_pools(self._max_blocks, self._max_blocks))

    @property
    def _max_slots(self) -> int:
        """What --state_cache_mib holds, or else enough for a batch of agents."""
        states, mib = self.cost.states, self.settings.state_cache_mib
        if states and mib:
            return find_largest(MAX_STATE_SLOTS, lambda n: states.count_bytes(n) <= mib * 2**20)
        return max(SLOTS_PER_AGENT * self._max_batch_size, LEAST_USEFUL_SLOTS)

    def _fit_kv(self, num_bytes: int) -> Sizes:
        """Return the KV pools that make the best use of `num_bytes`.

        One context comes first, with the smallest sliding pools. Those then grow until they are as
        large as the full pool, and with it until they are of no more use. The rest is the full
        pool's.
        """
        s, cost = self.settings, self.cost

        def fits(num_blocks: int, window_blocks: int) -> bool:
            return cost.count_bytes(self._size_pools(num_blocks, window_blocks)) <= num_bytes

        asked = s.kv_cache_tokens or s.max_seq_len
        context = count_blocks(asked or self.trained_seq_len)
        if not asked and cost.block_bytes[0]:
            context = min(context, int(DEFAULT_CONTEXT_SHARE * num_bytes / cost.block_bytes[0]))
        context = find_largest(context, lambda num_blocks: fits(num_blocks, 0))
        level = find_largest(self._max_blocks, lambda level: fits(max(context, level), level))
        return self._size_pools(max(context, level), level)

    @property
    def _max_batch_size(self) -> int:
        return self.settings.max_batch_size or DEFAULT_BATCH_SIZE

    @property
    def _max_blocks(self) -> int:
        s = self.settings
        if s.kv_cache_tokens:
            return count_blocks(s.kv_cache_tokens)
        return self._max_batch_size * count_blocks(s.max_seq_len or self.trained_seq_len)

    def _size_pools(self, num_blocks: int, window_blocks: int) -> Sizes:
        """Return a first pool of `num_blocks`, and sliding pools near `window_blocks`."""

        def wanted(window: int) -> int:
            useful = count_useful_blocks(window, num_blocks, self._max_batch_size, self.step_tokens)
            return min(window_blocks, useful)

        return self.cost.size_pools(num_blocks, wanted)


def count_affordable_blocks(
    requests: Sequence[CacheRequest], group: Group, neighbours: Neighbours = NO_NEIGHBOURS
) -> list[Sizes]:
    """Return the pools that each model can have, each sized by the rank with the least room."""
    group.barrier()  # All ranks on a machine must have loaded before any measures free memory.
    needs = [request.max_bytes for request in requests]
    room = memory.read_room(requests[0].settings, group, neighbours, needs)
    shares = divide(count_cache_bytes(requests, room, neighbours.may_come), requests)
    return [
        tuple(min(group.all_gather_int(size)) for size in request.fit(share))
        for share, request in zip(shares, requests, strict=True)
    ]


def divide(total: int, requests: Sequence[CacheRequest]) -> list[int]:
    """Split `total` bytes as evenly as each request's bounds allow.

    If the minimums add up to more than `total`, earlier requests are met first.
    """

    def fill_to(level: int) -> list[int]:
        return [min(max(level, request.min_bytes), request.max_bytes) for request in requests]

    level = bisect_right(range(total + 1), total, key=lambda level: sum(fill_to(level))) - 1
    shares: list[int] = []
    for wanted in fill_to(level):
        shares.append(min(wanted, total - sum(shares)))
    return shares


def count_cache_bytes(requests: Sequence[CacheRequest], room: Room, may_come: bool = False) -> int:
    """Return the bytes that all KV caches together may take of a rank's `room`.

    `may_come` is as in Neighbours.
    """
    fraction = requests[0].settings.memory_fraction  # It is the same for every model.
    spare = max(room.usual, min(sum(request.useful_bytes for request in requests), room.most), 0)
    if not room.is_gpu:
        spare = int(spare * (fraction or 1))
    if may_come:
        given = min(sum(request.min_bytes for request in requests), spare)
        return given + int((spare - given) * SHARE_BESIDE_ON_DEMAND)
    if fraction or room.is_gpu:
        return spare
    # In host memory, caches sized by a flag get their size, and the others share
    # HOST_MEMORY_FRACTION of the rest.
    sized = (r for r in requests if r.settings.kv_cache_tokens or r.settings.state_cache_mib)
    given = min(sum(request.min_bytes for request in sized), spare)
    return given + int((spare - given) * memory.HOST_MEMORY_FRACTION)
