"""Checks a model's footprint against a rank's room, before any weights are read."""

import logging
import math

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import find_largest
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.capacity import MAX_POSITIONS
from llama_serve.engine.startup.footprint import Footprint, as_loaded
from llama_serve.engine.startup.host_experts import count_spare_host_bytes
from llama_serve.engine.startup.memory import (
    HOST_MEMORY_FRACTION,
    NO_NEIGHBOURS,
    OOM_HINT,
    Neighbours,
    Room,
    spell_size,
)
from llama_serve.errors import NoRoomError
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.sharding import Shard
from llama_serve.quant.format import ALL_FORMATS

log = logging.getLogger(__name__)


def announce_weights(
    settings: Settings,
    source: ModelSource,
    ops: AnyBackend,
    neighbours: Neighbours = NO_NEIGHBOURS,
    least_tokens: int = 0,  # of KV cache, if no flag gives the context
) -> int:
    """Log and return the bytes of this rank's weights. Every rank must call this.

    Raise NoRoomError if the weights and the requested context do not fit, rather than be killed for
    lack of memory while loading.
    """
    group = ops.group
    shard, rank = group.shard, group.world_rank
    is_gpu = bool(memory.read_gpu_memory(group.device))
    own = Footprint.of(settings, source, shard, ops.dtype, ops.quantized_input_unit, is_gpu)
    manifest, weights, on_host, copy = own.manifest, own.weights, own.host_experts, own.copy
    asked_tokens = max(settings.max_seq_len or 0, settings.kv_cache_tokens or 0)
    num_tokens = asked_tokens or least_tokens
    cache, states = own.count_context_bytes(settings, num_tokens)
    host_part = memory.weigh_host_part(group, [on_host])
    spare_on_host = int(count_spare_host_bytes(group.num_local_ranks) * host_part)
    spare = memory.read_room(settings, group, neighbours, [weights + cache + states]).most
    if rank == group.ranks[0]:
        _warn_of_conversions(source, ops.dtype)
    layers = manifest.layers
    part = f" (stage {shard.stage}: layers {layers[0]} to {layers[-1]})" if group.pipeline else ""
    whose = f"the weights of {settings.alias}" if settings.alias else "its weights"
    part += f", and {spell_size(on_host)} for experts in host memory" if on_host else ""
    log.info(
        "rank %d needs %s for %s on %s%s", rank, spell_size(weights), whose, group.device, part
    )
    group.barrier()  # No rank loads weights until every rank has measured free memory.
    _require_host_memory(on_host, spare_on_host, rank)
    if weights + cache + states + copy > spare:
        context = f" and {spell_size(cache)} for {num_tokens} tokens of context" if cache else ""
        context += f" and {spell_size(states)} for recurrent state" if states else ""
        context += f" and {spell_size(copy)} for a prefill's copy of experts" if copy else ""
        required = weights + states + (cache if asked_tokens else 0)
        raise NoRoomError(
            f"rank {rank} needs {spell_size(weights)} for its weights{context} but has "
            f"{spell_size(spare)}{memory.describe_gpu(settings, group)}; {OOM_HINT}",
            is_hopeless=required > memory.count_all_bytes(group),
        )
    return weights


def estimate_context_tokens(
    settings: Settings,
    source: ModelSource,
    shard: Shard,
    host_ranks: int | None,
    num_local_gpus: int = 1,
) -> int:
    """Estimate how many tokens of KV cache a rank has room for, before any device is in use.

    `host_ranks` is how many ranks share this machine's memory, or None if each has a GPU.
    Raise FatalError if the experts that `num_local_gpus` such ranks keep on the host do not fit.
    """
    own = Footprint.estimate(settings, as_loaded(settings, source), shard, is_gpu=not host_ranks)
    if host_ranks:
        default_fraction = 1 if settings.kv_cache_tokens else HOST_MEMORY_FRACTION
        free = memory.count_equal_part(host_ranks) - own.fixed
        room = free * (settings.memory_fraction or default_fraction)
    else:
        _require_host_memory(own.host_experts, count_spare_host_bytes(num_local_gpus), rank=0)
        room = Room.on_idle_gpu(settings).most - own.fixed
    return find_largest(MAX_POSITIONS, lambda n: sum(own.count_context_bytes(settings, n)) <= room)


def _require_host_memory(needed: int, spare: int, rank: int) -> None:
    if needed > spare:
        raise NoRoomError(
            f"rank {rank} needs {spell_size(needed)} of host memory for experts but has "
            f"{spell_size(spare)}; keep fewer layers there (--n_cpu_moe), or use smaller weights"
        )


def _warn_of_conversions(source: ModelSource, dtype: torch.dtype) -> None:
    """Warn of tensors that take more bits in memory, with their size over all ranks."""
    checkpoint, names = source.checkpoint, {format: name for name, format in ALL_FORMATS.items()}
    conversions, targets, needed = [], set(), 0.0
    for name, shape in source.whole.matrix_shapes.items():
        if conversion := checkpoint.conversion_of(name):
            conversions.append(conversion)
            format = checkpoint.format_of(name)
            targets.add(names[format] if format else str(dtype).removeprefix("torch."))
            needed += math.prod(shape) * (format.bytes_per_weight if format else dtype.itemsize)
    if conversions:
        log.warning(
            "%d tensor(s) in %s are widened without loss to %s: "
            "%.1f MiB of memory for %.1f MiB of the file",
            len(conversions),
            ", ".join(sorted({conversion.type for conversion in conversions})),
            ", ".join(sorted(targets)),
            needed / 2**20,
            sum(conversion.num_bytes for conversion in conversions) / 2**20,
        )
