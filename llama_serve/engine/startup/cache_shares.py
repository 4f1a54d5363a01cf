"""Divides the memory for KV caches among the models on one device.

Each model gets the same number of bytes, with two exceptions: --kv_cache_tokens and --max_seq_len
are honoured first, and memory that one model cannot use goes to the others.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import memory
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import count_blocks


@dataclass(frozen=True)
class CacheRequest:
    """The least and the most KV cache memory that one model can use."""

    settings: Settings
    trained_seq_len: int
    block_bytes: int  # on this rank

    @property
    def min_bytes(self) -> int:
        s = self.settings
        return count_blocks(s.kv_cache_tokens or s.max_seq_len or 1) * self.block_bytes

    @property
    def max_bytes(self) -> int:
        s = self.settings
        if s.kv_cache_tokens:
            return self.min_bytes
        context_bytes = count_blocks(s.max_seq_len or self.trained_seq_len) * self.block_bytes
        return (s.max_batch_size or memory.DEFAULT_BATCH_SIZE) * context_bytes


def count_affordable_blocks(requests: Sequence[CacheRequest], group: Group) -> list[int]:
    """Return how many KV blocks each model can have, on the rank with the least free memory."""
    group.barrier()  # All ranks on a machine must have loaded before any measures free memory.
    shares = divide(_count_cache_bytes(requests, group), requests)
    blocks = [share // request.block_bytes for share, request in zip(shares, requests, strict=True)]
    return [min(group.all_gather_int(count)) for count in blocks]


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


def _count_cache_bytes(requests: Sequence[CacheRequest], group: Group) -> int:
    """Return the bytes that all KV caches together may take on this rank."""
    settings = requests[0].settings  # --memory_fraction is the same for every model.
    spare = memory.spare_bytes(settings, group, host_fraction=settings.memory_fraction or 1)
    if settings.memory_fraction or memory.read_gpu_memory(group.device):
        return spare
    # In host memory, caches sized by --kv_cache_tokens get their size, and the others share
    # HOST_MEMORY_FRACTION of the rest.
    given = min(sum(r.min_bytes for r in requests if r.settings.kv_cache_tokens), spare)
    return given + int((spare - given) * memory.HOST_MEMORY_FRACTION)
