"""The sizes and the memory of the pools of a model's cache groups.

The first pool's size is the cache's size in tokens, as --kv_cache_tokens gives it. No sliding pool
is larger than that, so a cache never takes more memory than it would if it kept every token. A
model with recurrent layers has one more pool, the last, whose size is in state slots.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llama_serve.engine.cache.groups import count_window_blocks
from llama_serve.parallel.step import count_blocks

MIN_CHUNK_TOKENS = 256  # the prefill chunk that the smallest sliding pool holds beside one window
# A sliding pool's room for the prefix cache: some windows, and a share that grows with the cache.
CACHED_WINDOWS = 8
CACHED_SHARE = 1 / 32

MIN_STATE_SLOTS = 2  # one request's own, and the snapshot that it resumes from

Sizes = tuple[int, ...]  # the number of blocks in each group's pool


def count_least_blocks(windows: Sequence[int | None], context_blocks: int) -> int:
    """Return the smallest pool that serves these `windows` in one request of `context_blocks`."""
    chunk = count_blocks(MIN_CHUNK_TOKENS)
    needs = (count_window_blocks(w) + chunk if w else context_blocks for w in windows)
    return min(max(needs), context_blocks)


def count_useful_blocks(window: int, num_blocks: int, max_batch_size: int, step_tokens: int) -> int:
    """Return the largest sliding pool that is worth having beside a full pool of `num_blocks`."""
    windows = (max_batch_size + CACHED_WINDOWS) * count_window_blocks(window)
    return windows + count_blocks(step_tokens) + int(CACHED_SHARE * num_blocks)


def find_largest(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest count up to `limit` that `fits`, or 0. All smaller ones must fit too."""
    return bisect_right(range(1, limit + 1), False, key=lambda count: not fits(count))


@dataclass(frozen=True)
class StateCost:
    """The memory that recurrent layers take on this rank."""

    slot_bytes: int
    log_bytes: int  # for the whole draft log

    def count_bytes(self, num_slots: int) -> int:
        return self.log_bytes + num_slots * self.slot_bytes


@dataclass(frozen=True)
class CacheCost:
    """A model's cache groups, and the memory that a block of each takes on this rank."""

    windows: tuple[int | None, ...]  # Full attention's is None, and comes first.
    block_bytes: tuple[int, ...]
    states: StateCost | None = None

    @classmethod
    def add_up(cls, costs: Sequence["CacheCost"]) -> "CacheCost":
        """Return what one model's blocks and slots take on several ranks together."""
        block_bytes = tuple(map(sum, zip(*(cost.block_bytes for cost in costs), strict=True)))
        states = [cost.states for cost in costs if cost.states]
        total = StateCost(sum(s.slot_bytes for s in states), sum(s.log_bytes for s in states))
        return cls(costs[0].windows, block_bytes, total if states else None)

    def count_bytes(self, sizes: Sizes) -> int:
        """Return the memory of the KV pools, and of the state pool if `sizes` goes on to that."""
        total = sum(size * each for size, each in zip(sizes, self.block_bytes, strict=False))
        if self.states and len(sizes) > len(self.windows):
            total += self.states.count_bytes(sizes[-1])
        return total

    def size_pools(self, num_blocks: int, wanted: Callable[[int], int] = lambda _: 0) -> Sizes:
        """Return a first pool of `num_blocks`, and sliding pools of the `wanted` size by window.

        Each of those holds at least one request, and at most `num_blocks`.
        """
        first, *others = self.windows
        if first:  # With no full group, the sliding pools are the whole prefix cache.
            return (num_blocks,) * len(self.windows)
        sizes = (max(wanted(w), count_least_blocks([w], num_blocks)) for w in filter(None, others))
        return num_blocks, *(min(size, num_blocks) for size in sizes)

    def count_least_bytes(self, num_tokens: int, is_one_request: bool) -> int:
        """Return the least memory for a cache of `num_tokens`, or for one request of that length.

        The two differ only if all layers slide, since the first pool is then a sliding one.
        """
        num_blocks = count_blocks(num_tokens)
        if is_one_request:
            num_blocks = count_least_blocks(self.windows, num_blocks)
        return self.count_bytes(self.size_pools(num_blocks))
