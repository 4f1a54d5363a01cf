"""Fits the model, the KV cache and the request limits to the memory at hand."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.host import available_memory_bytes
from llama_serve.models.loader import count_weight_bytes, describe_conversions, layers_of
from llama_serve.parallel.group import Group
from llama_serve.parallel.sharding import Shard
from llama_serve.parallel.step import BLOCK_SIZE, count_blocks
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.config import ModelConfig

log = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 64
STEP_TOKENS = {"cpu": 576, "cuda": 2048}
PIPELINE_STEP_TOKENS = {"cpu": 128, "cuda": 1024}  # The other stages idle during the first step.
HOST_MEMORY_FRACTION = 0.5  # of what is free, unless a flag asks for more
GPU_MEMORY_FRACTION = 0.9  # of the whole card
GPU_MARGIN_BYTES = 512 * 2**20  # for what CUDA takes behind torch's back, and for fragmentation
OOM_HINT = (
    "use more GPUs or machines (--ranks), smaller weights (--quantize, --dtype or a quantized "
    "GGUF file) or less context (--max_seq_len, --kv_cache_tokens)"
)


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    max_seq_len: int
    max_batch_size: int


@dataclass(frozen=True)
class GpuMemory:
    """A GPU's memory, in bytes. Other programs may hold some."""

    total: int
    free: int
    held: int  # by torch in this process: tensors, and what it keeps for the next ones


def read_gpu_memory(device: torch.device) -> GpuMemory | None:
    """None for a CPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return GpuMemory(total, free, torch.cuda.memory_reserved(device))


def announce_weights(settings: Settings, checkpoint: Checkpoint, ops: AnyBackend) -> int:
    """Say and return the bytes that this rank needs. Refuse now what would get it killed later."""
    group = ops.group
    shard, rank = group.shard, group.world_rank
    weights = count_weight_bytes(checkpoint, shard, ops.dtype)
    num_tokens = max(settings.max_seq_len or 0, settings.kv_cache_tokens or 0)
    cache = num_tokens * _count_kv_values(checkpoint.config, shard) * ops.dtype.itemsize
    spare = spare_bytes(settings, group, host_fraction=1)
    if checkpoint.converted and rank == 0:
        log.warning("%s", describe_conversions(checkpoint, ops.dtype))
    layers = layers_of(checkpoint.config, shard)
    part = f" (stage {shard.stage}: layers {layers[0]} to {layers[-1]})" if group.pipeline else ""
    whose = f"the weights of {settings.alias}" if settings.alias else "its weights"
    log.info("rank %d needs %s for %s on %s%s", rank, _size(weights), whose, group.device, part)
    group.barrier()  # No rank takes memory until all have looked.
    if weights + cache > spare:
        context = f" and {_size(cache)} for {num_tokens} tokens of context" if cache else ""
        raise FatalError(
            f"rank {rank} needs {_size(weights)} for its weights{context} but has "
            f"{_size(spare)}{_describe_card(settings, group)}; {OOM_HINT}"
        )
    return weights


@contextmanager
def must_fit(group: Group, goal: str, remedy: str = OOM_HINT) -> Iterator[None]:
    """torch's allocators, CUDA and cuBLAS each report a lack of memory in their own words."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)):
            raise
        raise FatalError(
            f"rank {group.world_rank} has too little memory on {group.device} to {goal}; {remedy}"
        ) from None


def plan_capacity(settings: Settings, trained_seq_len: int, affordable_blocks: int) -> Capacity:
    num_blocks, limit = affordable_blocks, "free memory"
    remedy = f"raise --memory_fraction, or {OOM_HINT}"
    if settings.kv_cache_tokens:
        num_blocks, limit = count_blocks(settings.kv_cache_tokens), "--kv_cache_tokens"
        if num_blocks > affordable_blocks:
            raise FatalError(
                f"--kv_cache_tokens {settings.kv_cache_tokens} does not fit in memory, which "
                f"allows {affordable_blocks * BLOCK_SIZE}; {remedy}"
            )
        remedy = "lower --max_seq_len or raise --kv_cache_tokens"
    room = num_blocks * BLOCK_SIZE
    max_seq_len = settings.max_seq_len or max(min(trained_seq_len, room), BLOCK_SIZE)
    if max_seq_len > room:
        raise FatalError(
            f"a context of {max_seq_len} tokens does not fit: {limit} allows {room}; {remedy}"
        )
    max_batch_size = settings.max_batch_size or min(DEFAULT_BATCH_SIZE, num_blocks)
    if not settings.kv_cache_tokens:
        num_blocks = min(num_blocks, max_batch_size * count_blocks(max_seq_len))
    return Capacity(num_blocks, max_seq_len, max_batch_size)


def spare_bytes(settings: Settings, group: Group, host_fraction: float) -> int:
    """What this rank may still take."""
    if not (card := read_gpu_memory(group.device)):
        return int(available_memory_bytes() // group.num_local_ranks * host_fraction)
    allowed = int(card.total * (settings.memory_fraction or GPU_MEMORY_FRACTION))
    return max(min(allowed - card.held, card.free) - GPU_MARGIN_BYTES, 0)


def _describe_card(settings: Settings, group: Group) -> str:
    if not (card := read_gpu_memory(group.device)):
        return ""
    fraction = settings.memory_fraction or GPU_MEMORY_FRACTION
    return f" ({_size(card.free)} of {_size(card.total)} is free; --memory_fraction is {fraction})"


def _count_kv_values(config: ModelConfig, shard: Shard) -> int:
    """The numbers that one token adds to a rank's cache."""
    layers = layers_of(config, shard)
    heads = sum(len(shard.heads(i, config.num_heads, config.num_kv_heads).kv) for i in layers)
    return 2 * heads * config.head_dim


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
