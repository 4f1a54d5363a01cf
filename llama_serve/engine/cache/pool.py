"""The paged KV cache's block allocator, with reference counts and the prefix cache."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def hash_block(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a block's tokens with the `previous` block's hash, which identifies the whole prefix."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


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

    def allocate(self, count: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Take the `cached` blocks and `count` new ones. Return None if too few are free."""
        if count + sum(block in self._evictable for block in cached) > self.num_free:
            return None
        for block in cached:
            self._evictable.pop(block, None)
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

    def evict(self, blocks: Sequence[int]) -> None:
        """Remove these blocks from the prefix cache. They stay allocated to their request."""
        for block in blocks:
            if digest := self._hash_of.pop(block, None):
                del self._block_of[digest]

    def _take_free_block(self) -> int:
        """Take an empty block, else an untouched one, else evict the least recently used."""
        if self._empty:
            return self._empty.pop()
        if self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self._num_touched - 1
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block

    def check_invariants(self, block_tables: Iterable[Sequence[int]]) -> None:
        assert self._ref_counts == Counter(block for table in block_tables for block in table)
        assert sorted([*self._ref_counts, *self._evictable, *self._empty]) == [
            *range(self._num_touched)
        ]
        assert self._hash_of == {block: digest for digest, block in self._block_of.items()}
        assert self._evictable.keys() == self._hash_of.keys() - self._ref_counts.keys()
