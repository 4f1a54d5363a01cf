"""Estimates whether a vision tower leaves the models the memory that they cannot do without.

The tower's worker starts before any rank loads weights, so this goes by the files' headers.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from llama_serve.backends.packed import BLOCK
from llama_serve.config.settings import Settings
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.backend import count_gpus
from llama_serve.engine.startup.host_experts import (
    HOST_MARGIN_BYTES,
    ExpertSizes,
    count_host_layers,
)
from llama_serve.engine.startup.memory import CUDA_CONTEXT_BYTES, estimate_dtype
from llama_serve.engine.startup.placement import Ranks, first_shard
from llama_serve.errors import NoRoomError
from llama_serve.host import available_memory_bytes, total_memory_bytes
from llama_serve.layers.source import ModelSource
from llama_serve.weights.quantize_on_load import CHOICES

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
    tower = _estimate_worker(num_weights * _bytes_per_weight(settings, source), is_on_gpu)
    needs = [tower, estimate_decoder(settings, source, ranks), *(others or ())]
    free = _measure_whole(is_on_gpu) if others is None else _measure_free(is_on_gpu)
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


def estimate_decoder(settings: Settings, source: ModelSource, ranks: Ranks) -> Need:
    """Return the least that this machine's ranks need for a model, with the flags' context."""
    if settings.quantize:
        source = source.quantized(CHOICES[settings.quantize])
    shard, num_local_ranks = first_shard(settings, ranks)
    manifest, dtype = source.manifest(shard), estimate_dtype(settings, source)
    num_tokens = settings.kv_cache_tokens or settings.max_seq_len
    num_tokens = num_tokens or min(LEAST_TOKENS, source.trained_seq_len)
    cache = sum(memory.count_context_bytes(settings, source, manifest, dtype, num_tokens))
    if not count_gpus(settings):
        share = 1 if settings.kv_cache_tokens else memory.HOST_MEMORY_FRACTION
        free = int(cache / (settings.memory_fraction or share))  # A cache takes only its share.
        return Need(num_local_ranks * (source.count_weight_bytes(manifest, dtype, 1) + free))
    on_gpu = source.count_weight_bytes(manifest, dtype, BLOCK) + cache
    if not (num_layers := count_host_layers(settings, source)):
        return Need(0, on_gpu)
    experts = ExpertSizes.of(source, manifest, dtype, BLOCK)
    on_host = num_local_ranks * (experts.count_host_bytes(num_layers) + HOST_MARGIN_BYTES)
    return Need(on_host, on_gpu - experts.count_saved_bytes(num_layers))


def estimate_unsplit(path: Path, settings: Settings) -> Need:
    """Return what a model in a transformers worker needs, by the size of its files."""
    files = [path] if path.is_file() else [*path.rglob("*.safetensors")] or path.rglob("*.bin")
    is_on_gpu = "cpu" not in (settings.device, settings.backend) and torch.cuda.device_count() > 0
    return _estimate_worker(sum(file.stat().st_size for file in files), is_on_gpu)


def _estimate_worker(weight_bytes: int, is_on_gpu: bool) -> Need:
    if is_on_gpu:
        return Need(PROCESS_BYTES, CUDA_CONTEXT_BYTES + weight_bytes + WORKING_BYTES)
    return Need(PROCESS_BYTES + weight_bytes + WORKING_BYTES)


def _bytes_per_weight(settings: Settings, source: ModelSource) -> int:
    """Under --dtype auto, a tower may take float32 where there is no fast bfloat16."""
    has_bfloat16 = count_gpus(settings) and torch.cuda.get_device_properties(FIRST_GPU).major >= 8
    return (
        estimate_dtype(settings, source).itemsize if has_bfloat16 or settings.dtype != "auto" else 4
    )


def _measure_free(has_gpu: bool) -> Need:
    gpu = memory.read_gpu_memory(FIRST_GPU) if has_gpu else None
    return Need(available_memory_bytes(), gpu.free if gpu else 0)


def _measure_whole(has_gpu: bool) -> Need:
    total = torch.cuda.get_device_properties(FIRST_GPU).total_memory if has_gpu else 0
    return Need(total_memory_bytes(), max(total - CUDA_CONTEXT_BYTES, 0))  # rank 0's own context
