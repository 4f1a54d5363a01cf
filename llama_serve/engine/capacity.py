"""Fits the model, the KV cache and the request limits to the memory at hand."""

import logging
from dataclasses import dataclass

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.errors import FatalError
from llama_serve.models.loader import count_weight_bytes
from llama_serve.parallel.group import Group
from llama_serve.parallel.machine import available_memory_bytes
from llama_serve.parallel.plan import Shard
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.settings import Settings
from llama_serve.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 64
STEP_TOKENS = {"cpu": 576, "cuda": 2048}
HOST_MEMORY_SHARE = 0.5  # of what is free, unless a flag asks for more
GPU_RESERVE_SHARE = 0.1  # of the whole card, for activations


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    max_seq_len: int
    max_batch_size: int


def announce_weights(checkpoint: Checkpoint, ops: AnyBackend) -> None:
    """Say what this rank needs, and refuse now what the system would kill us for later."""
    group = ops.group
    needed = count_weight_bytes(checkpoint, Shard(group.rank, group.size), ops.dtype)
    free = _free_bytes(group)
    group.collect(0)  # No rank takes memory until all have looked.
    log.info("rank %d needs %s for its weights on %s", group.rank, _size(needed), group.device)
    if needed > free:
        raise FatalError(
            f"rank {group.rank} needs {_size(needed)} for its weights but has {_size(free)}; "
            "use more GPUs or machines, a smaller --dtype or a smaller model"
        )


def count_affordable_blocks(settings: Settings, group: Group, block_bytes: int) -> int:
    """The KV blocks that every rank has room for."""
    group.collect(0)  # Ranks on one machine must all have loaded before any looks.
    if group.device.type == "cuda":
        total = torch.cuda.mem_get_info(group.device)[1]
        spare = _free_bytes(group) - total * GPU_RESERVE_SHARE
    else:
        spare = _free_bytes(group) * (1 if settings.kv_cache_tokens else HOST_MEMORY_SHARE)
    return min(group.collect(max(int(spare) // block_bytes, 0)))


def plan_capacity(settings: Settings, trained_seq_len: int, affordable_blocks: int) -> Capacity:
    num_blocks, limit = affordable_blocks, "free memory"
    if settings.kv_cache_tokens:
        num_blocks, limit = -(-settings.kv_cache_tokens // BLOCK_SIZE), "--kv_cache_tokens"
        if num_blocks > affordable_blocks:
            raise FatalError(f"--kv_cache_tokens {settings.kv_cache_tokens} does not fit in memory")
    room = num_blocks * BLOCK_SIZE
    max_seq_len = settings.max_seq_len or max(min(trained_seq_len, room), BLOCK_SIZE)
    if max_seq_len > room:
        raise FatalError(
            f"a context of {max_seq_len} tokens does not fit: {limit} allows {room}; "
            "lower --max_seq_len or raise --kv_cache_tokens"
        )
    max_batch_size = settings.max_batch_size or min(DEFAULT_BATCH_SIZE, num_blocks)
    if not settings.kv_cache_tokens:
        num_blocks = min(num_blocks, max_batch_size * -(-max_seq_len // BLOCK_SIZE))
    return Capacity(num_blocks, max_seq_len, max_batch_size)


def _free_bytes(group: Group) -> int:
    if group.device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(group.device)[0]
    return available_memory_bytes() // group.num_local_ranks


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
