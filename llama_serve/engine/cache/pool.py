"""The paged KV cache's block allocators, with reference counts and the prefix cache."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence


def hash_block(previous: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Hash a block's contents with the `previous` block's hash, which identifies the prefix."""
    return hashlib.sha256(previous + array("i", tokens).tobytes() + images).digest()


class BlockPool:
    """Allocates KV blocks, and keeps freed ones in the prefix cache until their space is needed.

    A block is in use by requests, evictable (free, but still in the prefix cache) or empty.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._empty: list[int] = []
        self._num_touched = 0  # Blocks from here on were never used, and take no memory yet.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._ref_counts)

    @property
    def num_used(self) -> int:
        return len(self._ref_counts)

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest prefix of `hashes` that is in the prefix cache."""
        blocks = []
        for digest in hashes:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def can_allocate(self, count: int, cached: Sequence[int] = ()) -> bool:
        return count + sum(block in self._evictable for block in cached) <= self.num_free

    def allocate(self, count: int, cached: Sequence[int] = ()) -> list[int]:
        """Take the `cached` blocks and `count` new ones, if `can_allocate` has said yes."""
        for block in cached:
            self._unqueue(block)
        blocks = [*cached, *(self._take_free_block() for _ in range(count))]
        self._ref_counts.update(blocks)
        return blocks

    def free(self, blocks: Sequence[int]) -> None:
        """Drop one reference to each block. A block in the prefix cache stays there, evictable."""
        for block in reversed(blocks):  # A prefix's end is evicted before its start.
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def cache_block(self, block: int, digest: bytes) -> None:
        """Add a full block to the prefix cache, unless another block already has that hash."""
        if self._block_of.setdefault(digest, block) == block:
            self._hash_of[block] = digest

    def evict(self, hashes: Iterable[bytes]) -> None:
        """Remove these hashes from the prefix cache. A block in use stays with its requests."""
        for digest in hashes:
            if (block := self._block_of.get(digest)) is not None:
                if block in self._evictable:
                    self._empty.append(block)
                self._uncache(block)

    def _take_free_block(self) -> int:
        """Take an empty block, else an untouched one, else evict one."""
        if self._empty:
            return self._empty.pop()
        if self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self._num_touched - 1
        self._uncache(block := self._next_to_evict())
        return block

    def _next_to_evict(self) -> int:
        return next(iter(self._evictable))

    def _unqueue(self, block: int) -> None:
        self._evictable.pop(block, None)

    def _uncache(self, block: int) -> None:
        self._unqueue(block)
        del self._block_of[self._hash_of.pop(block)]

    def check_invariants(self, block_tables: Iterable[Sequence[int]]) -> None:
        assert self._ref_counts == Counter(block for table in block_tables for block in table)
        assert sorted([*self._ref_counts, *self._evictable, *self._empty]) == [
            *range(self._num_touched)
        ]
        assert self._hash_of == {block: digest for digest, block in self._block_of.items()}
        assert self._evictable.keys() == self._hash_of.keys() - self._ref_counts.keys()


class WindowPool(BlockPool):
    """A sliding window's pool, which evicts demoted blocks before those at likely resume points.

    Demoted blocks go a sequence at a time, oldest sequence first, and each sequence from its end.
    So a long prefill recycles its own blocks and keeps its start, where a system prompt lies.
    """

    def __init__(self, num_blocks: int, demoted_quota: int = 0) -> None:
        """Up to `demoted_quota` demoted blocks may outlast less recently used resume points."""
        super().__init__(num_blocks)
        self._demoted_quota = demoted_quota
        self._demoted: OrderedDict[Hashable, dict[int, None]] = OrderedDict()  # by sequence
        self._sequence_of: dict[int, Hashable] = {}
        self._protected: set[int] = set()

    def is_resume_point(self, blocks: Iterable[int]) -> bool:
        """Return whether all these blocks are evictable, and none is demoted."""
        return all(block in self._evictable and block not in self._sequence_of for block in blocks)

    def touch(self, hashes: Sequence[bytes]) -> None:
        """Make these hashes' evictable blocks the most recently used, and no longer demoted."""
        for block in self._find(reversed(hashes)):
            if block in self._evictable:
                self._unqueue(block)
                self._evictable[block] = None

    def protect(self, hashes: Iterable[bytes]) -> None:
        """Make `demote` skip these hashes' blocks for as long as they stay cached."""
        self._protected.update(self._find(hashes))

    def demote(self, hashes: Iterable[bytes], sequence: Hashable) -> None:
        """Demote the evictable blocks of these hashes, which were just touched and are in order."""
        for block in self._find(hashes):
            if block in self._evictable and block not in self._protected:
                self._demoted.setdefault(sequence, {})[block] = None
                self._sequence_of[block] = sequence

    def cache_block(self, block: int, digest: bytes) -> None:
        """Replace an evictable block of the same hash, whose eviction would break the window."""
        if (old := self._block_of.get(digest)) in self._evictable:
            if old in self._protected:
                self._protected.add(block)
            self.evict([digest])
        super().cache_block(block, digest)

    def _find(self, hashes: Iterable[bytes]) -> list[int]:
        return [self._block_of[digest] for digest in hashes if digest in self._block_of]

    def _next_to_evict(self) -> int:
        block = super()._next_to_evict()
        if block in self._sequence_of or len(self._sequence_of) > self._demoted_quota:
            return next(reversed(next(iter(self._demoted.values()))))
        return block

    def _unqueue(self, block: int) -> None:
        super()._unqueue(block)
        if block in self._sequence_of:
            sequence = self._sequence_of.pop(block)
            del self._demoted[sequence][block]
            if not self._demoted[sequence]:
                del self._demoted[sequence]

    def _uncache(self, block: int) -> None:
        super()._uncache(block)
        self._protected.discard(block)

    def check_invariants(self, block_tables: Iterable[Sequence[int]]) -> None:
        super().check_invariants(block_tables)
        demoted = {block: key for key, blocks in self._demoted.items() for block in blocks}
        assert demoted == self._sequence_of
        assert all(self._demoted.values())
        assert demoted.keys() <= self._evictable.keys()
        assert self._protected <= self._hash_of.keys()
