"""The KV cache as the scheduler sees it: all of a model's cache groups behind one interface."""

from collections.abc import Iterable, Sequence

from llama_serve.engine.cache.groups import CacheGroup, FullGroup, SlidingGroup
from llama_serve.engine.request import Request
from llama_serve.parallel.step import BLOCK_SIZE, Step, count_blocks

# A sliding pool that is the model's largest has room for whole sequences, so this much of it keeps
# their middles in least recently used order, as full attention would. In a smaller pool, resume
# points always come first.
DEMOTED_SHARE = 3 / 4


def count_reusable_blocks(request: Request) -> int:
    """Return how many blocks a request may take from the prefix cache.

    The prefix cache holds no logits, so a token whose logits are needed is recomputed.
    """
    first_wanted = (request.unscored.start if request.unscored else len(request.tokens)) - 1
    return first_wanted // BLOCK_SIZE if request.may_use_prefix_cache else 0


class CacheManager:
    num_snapshot_misses = 0  # tokens whose KV was cached, but whose recurrent state was not

    def __init__(
        self, num_blocks: int | Sequence[int], windows: Sequence[int | None] = (None,)
    ) -> None:
        """Make a group for each of `windows`. `num_blocks` is each pool's size, or all pools'."""
        self.num_requests = 0  # admitted, and not yet released
        sizes = [num_blocks] * len(windows) if isinstance(num_blocks, int) else num_blocks
        self.groups: list[CacheGroup] = [
            SlidingGroup(size, window, int(DEMOTED_SHARE * size) if size == max(sizes) else 0)
            if window
            else FullGroup(size)
            for size, window in zip(sizes, windows, strict=True)
        ]

    @property
    def sliding(self) -> list[SlidingGroup]:
        return [group for group in self.groups if isinstance(group, SlidingGroup)]

    @property
    def num_held_tokens(self) -> int:
        """The slots that requests hold in the first group, which --kv_cache_tokens sizes."""
        return self.groups[0].pool.num_used * BLOCK_SIZE

    @property
    def max_tokens(self) -> int:
        return self.groups[0].pool.num_blocks * BLOCK_SIZE

    @property
    def is_idle(self) -> bool:
        return not any(group.pool.num_used for group in self.groups)

    def count_uncached(self, request: Request) -> int:
        """Estimate how many tokens a waiting request would have to compute."""
        hit = self.groups[0].find_prefix(request, count_reusable_blocks(request))
        return request.num_tokens - hit.num_blocks * BLOCK_SIZE

    def find_writer(self, request: Request, prefills: Iterable[Request]) -> Request | None:
        """Return one of `prefills` whose next block a waiting request needs and cannot find.

        A request reads the prefix cache only on admission, so now it would compute that block too.
        """
        limit, pool = count_reusable_blocks(request), self.groups[0].pool
        for other in prefills:
            if (index := other.num_cached_blocks) < min(limit, len(other.tokens) // BLOCK_SIZE):
                digest = other.block_hash(index)
                if digest == request.block_hash(index) and not pool.find_cached_prefix([digest]):
                    return other
        return None

    def admit(
        self, request: Request, num_growth_blocks: int = 0, limit: int | None = None
    ) -> int | None:
        """Start a request from the longest cached prefix on which all groups agree.

        The prefix has at most `limit` blocks. Return its length in tokens, or None if a group has
        too few free blocks for the request and for `num_growth_blocks` more.
        """
        limit = count_reusable_blocks(request) if limit is None else limit
        hits = [group.find_prefix(request, limit) for group in self.groups]
        num_shared = hits[0].num_blocks
        while (limit := min(hit.num_blocks for hit in hits)) < max(hit.num_blocks for hit in hits):
            hits = [group.find_prefix(request, limit) for group in self.groups]
        pairs = [*zip(self.groups, hits, strict=True)]
        if not all(group.can_admit(request, hit, num_growth_blocks) for group, hit in pairs):
            return None
        for group, hit in pairs:
            group.admit(request, hit, num_shared)
        self.num_requests += 1
        request.num_cached_blocks, request.num_slots = limit, limit * BLOCK_SIZE
        return request.num_slots

    def count_room(self, request: Request, num_spare_blocks: int = 0) -> int:
        """Return the length that `reserve` can reach and leave `num_spare_blocks` in each pool."""
        return BLOCK_SIZE * min(
            group.count_reserved(request) + max(group.pool.num_free - num_spare_blocks, 0)
            for group in self.groups
        )

    def reserve(self, request: Request, num_tokens: int) -> int:
        """Give KV slots to as many of the first `num_tokens` as possible, and return how many."""
        if num_tokens <= request.num_slots:
            return num_tokens
        num_tokens = min(num_tokens, self.count_room(request))
        num_blocks = count_blocks(num_tokens)
        for group in self.groups:
            group.reserve(request, num_blocks)
        request.num_slots = num_blocks * BLOCK_SIZE
        return num_tokens

    def count_draft_room(self, request: Request, num_spare_blocks: int) -> int:
        """Return how many draft tokens may follow the request's own. See `count_room`."""
        return self.count_room(request, num_spare_blocks) - request.num_tokens

    def reserve_draft(self, request: Request, num_tokens: int) -> None:
        self.reserve(request, request.num_tokens + num_tokens)

    def publish(self, request: Request) -> None:
        """Add the request's full blocks of known, computed tokens to the prefix cache.

        A block is added when it is scheduled, before its KV is written, so that even requests in
        the same step share it. So a scheduled chunk must never be taken back (see batch.py).
        """
        num_full = min(request.num_computed_tokens, len(request.tokens)) // BLOCK_SIZE
        if num_full > request.num_cached_blocks:
            for group in self.groups:
                (table,) = group.tables([request])
                for index in range(request.num_cached_blocks, num_full):
                    group.pool.cache_block(table[index], request.block_hash(index))
            request.num_cached_blocks = num_full

    def tables(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        """Return the block tables for `Step.of`: every request's, for each group in turn."""
        return [table for group in self.groups for table in group.tables(requests)]

    def complete(self, step: Step, requests: Sequence[Request], waiting: Iterable[Request]) -> Step:
        """Add what a step needs of the cache besides block tables. `waiting` is the queue."""
        return step

    def complete_read_only(self, step: Step, requests: Sequence[Request]) -> Step:
        """As `complete`, for a pass ahead of the requests' next step that saves no state."""
        return step

    def commit(self, requests: Sequence[Request]) -> None:
        """Free the blocks that the requests' later steps will not read.

        Call this only between steps. A layer writes all of a step's KV before it reads any, so a
        block that changed hands within a step would be overwritten too early. Steps in flight are
        safe, since every rank runs the steps in order.
        """
        for group in self.groups:
            group.commit(requests)

    def release(self, request: Request) -> None:
        """Free all of a running request's blocks. The full ones stay in the prefix cache."""
        for group in self.groups:
            group.release(request)
        self.num_requests -= 1

    def evict(self, request: Request) -> None:
        """Remove the request's blocks from the prefix cache, even those that it has freed."""
        for group in self.groups:
            group.pool.evict(map(request.block_hash, range(request.num_cached_blocks)))

    def check_invariants(self, running: Sequence[Request]) -> None:
        assert self.num_requests == len(running)
        for group in self.groups:
            group.check_invariants(running)
        for request in running:
            assert len({len(table) for table in self.tables([request])}) == 1
            assert request.num_computed_tokens <= request.num_slots
            assert all(
                request.num_slots <= g.count_reserved(request) * BLOCK_SIZE for g in self.groups
            )
