"""Who holds which pages of the KV cache, and which prefixes those pages still remember."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def hash_block(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Chained, so that the hash of a block stands for all the tokens up to its end."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class BlockPool:
    """A block is held by requests, or idle with a prefix worth keeping, or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []
        self._num_touched = 0  # Blocks from here on were never used, and take no memory yet.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    @property
    def num_held(self) -> int:
        return len(self._holders)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest known prefix."""
        blocks = []
        for digest in hashes:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or nothing if there are too few."""
        if count + sum(block in self._idle for block in shared) > self.num_free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._vacate() for _ in range(count))]
        self._holders.update(blocks)
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix's end is evicted before its start.
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block to later requests."""
        if self._block_of.setdefault(digest, block) == block:
            self._hash_of[block] = digest

    def forget(self, blocks: Sequence[int]) -> None:
        """Take back the offer of these blocks, which are held."""
        for block in blocks:
            if digest := self._hash_of.pop(block, None):
                del self._block_of[digest]

    def _vacate(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self._num_touched - 1
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block

    def check_invariants(self, block_tables: Iterable[Sequence[int]]) -> None:
        assert self._holders == Counter(block for table in block_tables for block in table)
        assert sorted([*self._holders, *self._idle, *self._blank]) == [*range(self._num_touched)]
        assert self._hash_of == {block: digest for digest, block in self._block_of.items()}
        assert self._idle.keys() == self._hash_of.keys() - self._holders.keys()
