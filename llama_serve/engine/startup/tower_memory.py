"""Estimates whether a vision tower leaves the models the memory that they cannot do without.

The tower's worker starts before any rank loads weights, so this goes by the files' headers.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.backend import count_gpus
from llama_serve.engine.startup.draft import estimate_least_room, peek_draft
from llama_serve.engine.startup.footprint import Footprint, as_loaded, estimate_dtype
from llama_serve.engine.startup.host_experts import HOST_MARGIN_BYTES
from llama_serve.engine.startup.memory import CUDA_CONTEXT_BYTES, Room
from llama_serve.engine.startup.placement import Ranks, first_shard, list_idle_rooms
from llama_serve.engine.startup.shares import choose_shares, list_shards
from llama_serve.errors import NoRoomError
from llama_serve.host import available_memory_bytes, total_memory_bytes
from llama_serve.layers.source import ModelSource

PROCESS_BYTES = 768 * 2**20  # of host memory, for a worker with torch and transformers imported
WORKING_BYTES = 2**30  # for the activations of the largest image
LEAST_TOKENS = 8192  # of context, if no flag gives it: the largest image, and as much text
FIRST_GPU = torch.device("cuda", 0)  # Rank 0 and the workers share it.


class Need(NamedTuple):
    """The bytes that something will take of this machine's memory, and of its first GPU's."""

    host: int
    gpu: int = 0


def require_room(
    num_weights: int,
    settings: Settings,
    source: ModelSource,
    ranks: Ranks,
    others: Iterable[Need] | None,
) -> None:
    """Raise NoRoomError unless a tower fits beside its decoder.

    At the start, `others` are the needs of the other models that are not yet in memory. Later it is
    None: models can then be unloaded to make room, so only the machine's whole memory is a limit.
    """
    if settings.mmproj_device != "auto":  # The admin has chosen its place.
        return
    is_on_gpu = count_gpus(settings) > 0
    has_bfloat16 = is_on_gpu and torch.cuda.get_device_properties(FIRST_GPU).major >= 8
    tower = estimate_tower(num_weights, settings, source, is_on_gpu, has_bfloat16)
    needs = [tower, estimate_decoder(settings, source, ranks), *(others or ())]
    free = _measure_whole(is_on_gpu) if others is None else _measure_free(is_on_gpu)
    require_fit(needs, free, is_on_gpu)


def require_fit(needs: Sequence[Need], free: Need, is_on_gpu: bool) -> None:
    """Raise NoRoomError unless the `needs`, of which one is a tower's, fit in what is `free`."""
    missing_on_gpu = sum(need.gpu for need in needs) + memory.GPU_STEP_BYTES - free.gpu
    if is_on_gpu and missing_on_gpu > 0:
        raise NoRoomError(
            f"{FIRST_GPU} is about {missing_on_gpu / 2**30:.2f} GiB short for its vision "
            f"tower; use --mmproj_device cpu, or {memory.OOM_HINT}"
        )
    if (missing := sum(need.host for need in needs) - free.host) > 0:
        raise NoRoomError(
            f"host memory is about {missing / 2**30:.2f} GiB short for its vision tower; "
            "use smaller weights or less context, or --mmproj_device cpu to load it all the same"
        )


def estimate_tower(
    num_weights: int, settings: Settings, source: ModelSource, is_on_gpu: bool, has_bfloat16: bool
) -> Need:
    """Under --dtype auto, a tower may take float32 where there is no fast bfloat16."""
    has_models_dtype = has_bfloat16 or settings.dtype != "auto"
    itemsize = estimate_dtype(settings, source).itemsize if has_models_dtype else 4
    return _estimate_worker(num_weights * itemsize, is_on_gpu)


def estimate_decoder(settings: Settings, source: ModelSource, ranks: Ranks) -> Need:
    """Return the least that this machine's ranks need for a model, its context and any draft."""
    source, rooms = as_loaded(settings, source), list_idle_rooms(settings, ranks)
    num_local_ranks = first_shard(settings, ranks)[1]
    draft, is_on_gpu = peek_draft(settings), count_gpus(settings) > 0
    return estimate_shards(settings, source, draft, rooms, num_local_ranks, is_on_gpu)


def estimate_shards(
    settings: Settings,
    source: ModelSource,
    draft: ModelSource | None,
    rooms: Sequence[Room],
    num_local_ranks: int,
    is_on_gpu: bool,
) -> Need:
    """As `estimate_decoder`, for the first ranks, under the shares that `rooms` would give."""
    shards = list_shards(choose_shares(settings, source, rooms, draft).shares, settings.pipeline)
    num_tokens = settings.kv_cache_tokens or settings.max_seq_len
    num_tokens = num_tokens or min(LEAST_TOKENS, source.trained_seq_len)
    share = 1 if settings.kv_cache_tokens else memory.HOST_MEMORY_FRACTION
    host, gpu = 0, 0
    for rank in shards.keys() & range(num_local_ranks):
        part = Footprint.estimate(settings, source, shards[rank], is_on_gpu)
        cache = sum(part.count_context_bytes(settings, num_tokens))
        if not is_on_gpu:  # A cache takes only its share of what is free.
            host += part.weights + int(cache / (settings.memory_fraction or share))
        elif part.host_experts:
            host += part.host_experts + HOST_MARGIN_BYTES
        if is_on_gpu and rank == 0:
            gpu = part.fixed + cache
    for_draft = estimate_least_room(settings, draft, is_on_gpu) if draft else 0
    if is_on_gpu:
        return Need(host, gpu + for_draft)
    return Need(host + num_local_ranks * for_draft)  # Rank 0 has an equal part of what is free.


def estimate_unsplit(path: Path, settings: Settings) -> Need:
    """Return what a model in a transformers worker needs, by the size of its files."""
    files = [path] if path.is_file() else [*path.rglob("*.safetensors")] or path.rglob("*.bin")
    is_on_gpu = "cpu" not in (settings.device, settings.backend) and torch.cuda.device_count() > 0
    return _estimate_worker(sum(file.stat().st_size for file in files), is_on_gpu)


def _estimate_worker(weight_bytes: int, is_on_gpu: bool) -> Need:
    if is_on_gpu:
        return Need(PROCESS_BYTES, CUDA_CONTEXT_BYTES + weight_bytes + WORKING_BYTES)
    return Need(PROCESS_BYTES + weight_bytes + WORKING_BYTES)


def _measure_free(has_gpu: bool) -> Need:
    gpu = memory.read_gpu_memory(FIRST_GPU) if has_gpu else None
    return Need(available_memory_bytes(), gpu.free if gpu else 0)


def _measure_whole(has_gpu: bool) -> Need:
    total = torch.cuda.get_device_properties(FIRST_GPU).total_memory if has_gpu else 0
    return Need(total_memory_bytes(), max(total - CUDA_CONTEXT_BYTES, 0))  # rank 0's own context
