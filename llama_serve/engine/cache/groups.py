"""Cache groups: the layers that share one allocation rule, one block pool and one block table.

Full attention holds every block of a sequence. A sliding window holds only the last few, and leaves
the blocks behind them in the prefix cache.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from llama_serve.engine.cache.pool import BlockPool, WindowPool
from llama_serve.engine.request import Request
from llama_serve.parallel.step import BLOCK_SIZE, count_blocks

# A conversation's next turn often parts from the last one a little before its end: a stop string is
# cut, or the template drops the end of the generation prompt. So blocks before a window matter too.
HELD_MARGIN_BLOCKS = 1  # held by a running request
RESUME_MARGIN_BLOCKS = 4  # evicted as late as the window at a resume point


def count_window_blocks(window: int) -> int:
    """Return the most blocks that a decoding request holds in a sliding group."""
    return HELD_MARGIN_BLOCKS + count_blocks(window) + 1


class Hit(NamedTuple):
    """A prefix from which a group can resume."""

    num_blocks: int  # the prefix's length
    blocks: list[int]  # the cached blocks that the group needs: the prefix's last ones, or all


class CacheGroup(Protocol):
    """One group's block accounting. Lengths are in blocks, counted from a sequence's start."""

    @property
    def pool(self) -> BlockPool: ...

    def find_prefix(self, request: Request, limit: int) -> Hit:
        """Return the longest prefix of at most `limit` blocks from which the request can resume."""

    def can_admit(self, request: Request, hit: Hit, num_growth_blocks: int) -> bool:
        """Return whether the free blocks are enough to compute the request's known tokens.

        A group whose sequences grow must also have `num_growth_blocks` left for that.
        """

    def admit(self, request: Request, hit: Hit, num_shared: int) -> None:
        """Start a block table from `hit`. An earlier sequence had the first `num_shared` blocks."""

    def count_reserved(self, request: Request) -> int:
        """Return the index of the first block that the request has yet to be given."""

    def reserve(self, request: Request, num_blocks: int) -> None:
        """Allocate the request's blocks up to `num_blocks`. The pool must have them."""

    def tables(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        """Return each request's block table, which is equally long in every group."""

    def commit(self, requests: Sequence[Request]) -> None:
        """Free the blocks that no token from `num_computed_tokens` on will read."""

    def release(self, request: Request) -> None:
        """Free all of the request's blocks."""

    def check_invariants(self, running: Sequence[Request]) -> None: ...


class FullGroup(CacheGroup):
    """Full attention. A request gets blocks for all its known tokens when it is admitted."""

    def __init__(self, num_blocks: int) -> None:
        self._pool = BlockPool(num_blocks)
        self._tables: dict[Request, array[int]] = {}

    @property
    def pool(self) -> BlockPool:
        return self._pool

    def find_prefix(self, request: Request, limit: int) -> Hit:
        blocks = self.pool.find_cached_prefix(map(request.block_hash, range(limit)))
        return Hit(len(blocks), blocks)

    def can_admit(self, request: Request, hit: Hit, num_growth_blocks: int) -> bool:
        num_new = count_blocks(request.num_tokens) - hit.num_blocks
        return self.pool.can_allocate(num_new + num_growth_blocks, hit.blocks)

    def admit(self, request: Request, hit: Hit, num_shared: int) -> None:
        num_new = count_blocks(request.num_tokens) - hit.num_blocks
        self._tables[request] = array("i", self.pool.allocate(num_new, hit.blocks))

    def count_reserved(self, request: Request) -> int:
        return len(self._tables[request])

    def reserve(self, request: Request, num_blocks: int) -> None:
        table = self._tables[request]
        if num_blocks > len(table):
            table.extend(self.pool.allocate(num_blocks - len(table)))

    def tables(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        return [self._tables[request] for request in requests]

    def commit(self, requests: Sequence[Request]) -> None:
        pass

    def release(self, request: Request) -> None:
        self.pool.free(self._tables.pop(request))

    def check_invariants(self, running: Sequence[Request]) -> None:
        assert self._tables.keys() == set(running)
        self.pool.check_invariants(self._tables.values())


@dataclass(eq=False)
class WindowTable:
    """A request's block table in a sliding group. Only `blocks[start:stop]` belong to it."""

    blocks: "array[int]"
    start: int
    stop: int
    resume_points: list[int]  # prefix lengths from which the conversation's next turn may resume
    forks: list[int]  # prefix lengths that other conversations share, such as a system prompt's


class SlidingGroup(CacheGroup):
    """A sliding window. A request gets blocks a chunk at a time, and frees those behind the window.

    Freed blocks stay in the prefix cache, but are demoted unless they lie just before a likely
    resume point: the end of the sequence, of its prompt or of its prefix cache hit, or a fork.
    """

    def __init__(self, num_blocks: int, window: int, demoted_quota: int) -> None:
        self._pool = WindowPool(num_blocks, demoted_quota)
        self._span = count_blocks(window)  # the earlier blocks that a block's first token reads
        self._max_held = count_window_blocks(window)
        self._tables: dict[Request, WindowTable] = {}

    @property
    def pool(self) -> WindowPool:
        return self._pool

    def find_prefix(self, request: Request, limit: int) -> Hit:
        while True:
            window = range(max(limit - self._span, 0), limit)
            blocks = self.pool.find_cached_prefix(map(request.block_hash, window))
            if len(blocks) == len(window):
                return Hit(limit, blocks)
            limit = window[len(blocks)]  # Any longer prefix would need this missing block.

    def can_admit(self, request: Request, hit: Hit, num_growth_blocks: int) -> bool:
        num_new = count_blocks(request.num_tokens) - hit.num_blocks
        num_needed = self.count_needed(request.images.max_uncut_tokens if request.images else 0)
        return self.pool.can_allocate(min(num_new, num_needed - len(hit.blocks)), hit.blocks)

    def count_needed(self, num_uncut_tokens: int) -> int:
        """Return the most blocks that a request needs, if a step must compute so many tokens."""
        return self._max_held + count_blocks(num_uncut_tokens)

    def admit(self, request: Request, hit: Hit, num_shared: int) -> None:
        stop, start = hit.num_blocks, hit.num_blocks - len(hit.blocks)
        # A fork shows as a shared prefix whose window was lost, or as a hit where none was likely.
        forks = [num_shared] if num_shared > stop else []
        if not self.pool.is_resume_point(hit.blocks):
            forks.append(stop)
        blocks = array("i", [0]) * count_blocks(request.num_tokens)
        blocks[start:stop] = array("i", self.pool.allocate(0, hit.blocks))
        resume_points = [stop, len(request.job.prompt) // BLOCK_SIZE]
        self._tables[request] = table = WindowTable(blocks, start, stop, resume_points, forks)
        # The whole prefix counts as just used, and the resume points of earlier turns lapse.
        self._set_priorities(request, table, range(start))

    def count_reserved(self, request: Request) -> int:
        return self._tables[request].stop

    def reserve(self, request: Request, num_blocks: int) -> None:
        table = self._tables[request]
        if num_blocks > table.stop:
            new = self.pool.allocate(num_blocks - table.stop)
            table.blocks[table.stop : num_blocks], table.stop = array("i", new), num_blocks

    def tables(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        return [self._tables[request].blocks for request in requests]

    def commit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            table = self._tables[request]
            start = request.num_computed_tokens // BLOCK_SIZE - self._span - HELD_MARGIN_BLOCKS
            if start > table.start:
                self.pool.free(table.blocks[table.start : start])
                self._set_priorities(request, table, range(table.start, start))
                table.start = start

    def release(self, request: Request) -> None:
        table = self._tables.pop(request)
        self.pool.free(table.blocks[table.start : table.stop])
        table.resume_points.append(request.num_cached_blocks)
        self._set_priorities(request, table, range(request.num_cached_blocks))

    def _set_priorities(self, request: Request, table: WindowTable, indices: range) -> None:
        """Place the request's cached blocks at these `indices` in the order of eviction."""

        def near(points: list[int]) -> set[int]:
            reach = self._span + RESUME_MARGIN_BLOCKS
            spans = (range(max(p - reach, indices.start), min(p, indices.stop)) for p in points)
            return set().union(*spans)

        kept = near(table.resume_points)
        self.pool.touch([*map(request.block_hash, indices)])
        self.pool.protect(map(request.block_hash, near(table.forks)))
        self.pool.demote((request.block_hash(i) for i in indices if i not in kept), request.job.id)

    def check_invariants(self, running: Sequence[Request]) -> None:
        assert self._tables.keys() == set(running)
        self.pool.check_invariants(t.blocks[t.start : t.stop] for t in self._tables.values())
        for request, table in self._tables.items():
            first_read = max(request.num_computed_tokens // BLOCK_SIZE - self._span, 0)
            assert first_read - HELD_MARGIN_BLOCKS <= table.start <= first_read
