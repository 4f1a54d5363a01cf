"""Fits the weights, the KV cache and the request limits into the available memory."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.packed import BLOCK
from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import (
    MIN_STATE_SLOTS,
    CacheCost,
    Sizes,
    StateCost,
    count_least_blocks,
    find_largest,
)
from llama_serve.engine.startup.host_experts import (
    ExpertSizes,
    count_host_layers,
    count_spare_host_bytes,
)
from llama_serve.errors import FatalError, NoRoomError
from llama_serve.host import available_memory_bytes, total_memory_bytes
from llama_serve.layers.cache import ModelCache, count_log_bytes, list_windows
from llama_serve.layers.manifest import Manifest
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.group import Group
from llama_serve.parallel.sharding import Shard
from llama_serve.parallel.step import BLOCK_SIZE, count_blocks
from llama_serve.quant.format import ALL_FORMATS
from llama_serve.weights.checkpoint import FLOAT_DTYPES
from llama_serve.weights.quantize_on_load import CHOICES

log = logging.getLogger(__name__)

Source = TypeVar("Source", bound=ModelSource)

DEFAULT_BATCH_SIZE = 64
BATCH_SLOT_SHARE = 3 / 4  # of the state slots, by default; the rest are left for snapshots
STEP_TOKENS = {"cpu": 576, "cuda": 2048}  # the largest token budget, by device type
# Smaller in a pipeline, where the later stages are idle while the first chunk of a prefill runs.
PIPELINE_STEP_TOKENS = {"cpu": 128, "cuda": 1024}
HOST_MEMORY_FRACTION = 0.5  # of free memory, unless a flag asks for more
GPU_MEMORY_FRACTION = 0.9  # of the GPU's total memory, unless a model cannot do without the rest
USEFUL_CONTEXT_TOKENS = 4096  # what a model cannot do without, unless a flag gives the context
CUDA_CONTEXT_BYTES = 640 * 2**20  # with cuBLAS's workspace
GPU_MARGIN_BYTES = 512 * 2**20  # for CUDA's allocations outside torch, and for fragmentation
# For activations and CUDA graphs, until the profile run measures them. It is over twice the peak of
# Llama-70B's tensors in the costliest step, since torch's allocator holds more than is in use.
GPU_ACTIVATION_BYTES = 1280 * 2**20
GPU_STEP_BYTES = GPU_MARGIN_BYTES + GPU_ACTIVATION_BYTES
MAX_POSITIONS = 2**31 - 1  # A position is an int32.
OOM_HINT = (
    "use more GPUs or machines (--ranks), smaller weights (--quantize, --dtype or a quantized "
    "GGUF file) or less context (--max_seq_len, --kv_cache_tokens)"
)


@dataclass(frozen=True)
class Capacity:
    """A model's KV cache size, and the request limits that follow from it."""

    pools: Sizes
    max_seq_len: int
    max_batch_size: int
    num_state_slots: int = 0

    @property
    def all_pools(self) -> Sizes:
        return (*self.pools, self.num_state_slots) if self.num_state_slots else self.pools

    @property
    def num_blocks(self) -> int:
        """The size of the first pool, which is the cache's size for --kv_cache_tokens."""
        return self.pools[0]


@dataclass(frozen=True)
class GpuMemory:
    """A GPU's memory, in bytes. Other programs may hold some of it."""

    total: int
    free: int
    held: int  # reserved by torch in this process: tensors and the allocator's cache

    @classmethod
    def when_idle(cls, total: int) -> "GpuMemory":
        """What a rank would find on a GPU that nothing else uses."""
        return cls(total, total - CUDA_CONTEXT_BYTES, 0)


@dataclass(frozen=True)
class Neighbours:
    """What a model that is loading must leave to the server's other models, on this rank."""

    # Memory that seems free, but that the loaded models will use.
    promised_host_bytes: int = 0
    promised_gpu_bytes: int = 0
    may_come: bool = False  # Models load on demand, so caches take only a share of what is free.


NO_NEIGHBOURS = Neighbours()


@dataclass(frozen=True)
class Room:
    """The bytes that a rank may still allocate.

    The default --memory_fraction leaves a part of a GPU to other programs. That is a courtesy, and
    no margin of the ranks' own, so it is given up for the weights and a useful context.
    """

    most: int
    usual: int  # without that part
    is_gpu: bool = False

    @classmethod
    def on_gpu(cls, settings: Settings, gpu: GpuMemory, neighbours: Neighbours) -> "Room":
        def count_bytes(default_fraction: float) -> int:
            allowed = int(gpu.total * (settings.memory_fraction or default_fraction))
            free = min(allowed - gpu.held, gpu.free) - neighbours.promised_gpu_bytes
            return max(free - GPU_MARGIN_BYTES, 0)

        return cls(count_bytes(1), count_bytes(GPU_MEMORY_FRACTION), is_gpu=True)

    def after(self, num_bytes: int) -> "Room":
        """What is left beside `num_bytes`, which may be less than nothing."""
        return Room(self.most - num_bytes, self.usual - num_bytes, self.is_gpu)


@dataclass(frozen=True)
class Footprint:
    """What one rank will hold of a model, in bytes."""

    manifest: Manifest
    cost: CacheCost  # apart from any padding by the back end
    weights: int  # on its device
    host_experts: int = 0
    copy: int = 0  # of one stack of those experts, which a prefill makes on the GPU

    @classmethod
    def of(
        cls,
        settings: Settings,
        source: ModelSource,
        shard: Shard,
        dtype: torch.dtype,
        input_unit: int,  # as Backend.quantized_input_unit
        is_gpu: bool,
    ) -> "Footprint":
        manifest = source.manifest(shard)
        cost = _estimate_cost(settings, source, manifest, dtype)
        weights = source.count_weight_bytes(manifest, dtype, input_unit)
        if not (is_gpu and (num_layers := count_host_layers(settings, source))):
            return cls(manifest, cost, weights)
        experts = ExpertSizes.of(source, manifest, dtype, input_unit)
        on_host, copy = experts.count_host_bytes(num_layers), experts.count_copy_bytes(num_layers)
        return cls(manifest, cost, weights - on_host, on_host, copy)

    @classmethod
    def estimate(
        cls, settings: Settings, source: ModelSource, shard: Shard, is_gpu: bool
    ) -> "Footprint":
        """As `of`, before a back end is chosen."""
        dtype = estimate_dtype(settings, source)
        return cls.of(settings, source, shard, dtype, BLOCK if is_gpu else 1, is_gpu)

    @property
    def fixed(self) -> int:
        """The device's memory that does not depend on the size of the cache."""
        return self.weights + self.copy


def as_loaded(settings: Settings, source: Source, device: torch.device | None = None) -> Source:
    """Return the model after any --quantize, which rounds its weights on `device`."""
    return source.quantized(CHOICES[settings.quantize], device) if settings.quantize else source


def read_gpu_memory(device: torch.device) -> GpuMemory | None:
    """Return the device's memory, or None if the device is a CPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return GpuMemory(total, free, torch.cuda.memory_reserved(device))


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
    is_gpu = bool(read_gpu_memory(group.device))
    own = Footprint.of(settings, source, shard, ops.dtype, ops.quantized_input_unit, is_gpu)
    manifest, weights, on_host, copy = own.manifest, own.weights, own.host_experts, own.copy
    asked_tokens = max(settings.max_seq_len or 0, settings.kv_cache_tokens or 0)
    num_tokens = asked_tokens or least_tokens
    cache, states = count_context_bytes(settings, source, manifest, ops.dtype, num_tokens)
    spare_on_host = int(count_spare_host_bytes(group.num_local_ranks) * _weigh(group, [on_host]))
    spare = read_room(settings, group, neighbours, [weights + cache + states]).most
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
        raise NoRoomError(
            f"rank {rank} needs {spell_size(weights)} for its weights{context} but has "
            f"{spell_size(spare)}{_describe_gpu(settings, group)}; {OOM_HINT}",
            is_hopeless=weights + states + (cache if asked_tokens else 0) > _count_all_bytes(group),
        )
    return weights


def count_context_bytes(
    settings: Settings, source: ModelSource, manifest: Manifest, dtype: torch.dtype, num_tokens: int
) -> tuple[int, int]:
    """Return a rank's least memory for a KV cache of `num_tokens`, and for recurrent state."""
    cost = _estimate_cost(settings, source, manifest, dtype)
    cache = cost.count_least_bytes(num_tokens, is_one_request=not settings.kv_cache_tokens)
    return cache, count_least_state_bytes(settings, cost)


def _require_host_memory(needed: int, spare: int, rank: int) -> None:
    if needed > spare:
        raise NoRoomError(
            f"rank {rank} needs {spell_size(needed)} of host memory for experts but has "
            f"{spell_size(spare)}; keep fewer layers there (--n_cpu_moe), or use smaller weights"
        )


@contextmanager
def must_fit(group: Group, goal: str, remedy: str = OOM_HINT) -> Iterator[None]:
    """Turn an out-of-memory error into a NoRoomError that names the `goal` and the `remedy`.

    torch's allocators, CUDA and cuBLAS each word that error differently.
    """
    try:
        yield
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)):
            raise
        raise NoRoomError(
            f"rank {group.world_rank} has too little memory on {group.device} to {goal}; {remedy}"
        ) from None


def require_room_for_context(settings: Settings) -> None:
    """Refuse a --kv_cache_tokens that cannot hold one request of --max_seq_len."""
    if settings.kv_cache_tokens and settings.max_seq_len:
        plan_capacity(settings, settings.max_seq_len, (count_blocks(settings.kv_cache_tokens),))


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
        free = available_memory_bytes() / host_ranks - own.fixed
        room = free * (settings.memory_fraction or default_fraction)
    else:
        _require_host_memory(own.host_experts, count_spare_host_bytes(num_local_gpus), rank=0)
        room = estimate_gpu_bytes(settings) - own.fixed - GPU_STEP_BYTES
    cost, is_one_request = own.cost, not settings.kv_cache_tokens
    room -= count_least_state_bytes(settings, cost)
    return find_largest(MAX_POSITIONS, lambda n: cost.count_least_bytes(n, is_one_request) <= room)


def estimate_dtype(settings: Settings, source: ModelSource) -> torch.dtype:
    """Return the dtype that a back end will take, or another of its size."""
    return FLOAT_DTYPES.get(settings.dtype, source.checkpoint.dtype)


def estimate_gpu_bytes(settings: Settings) -> int:
    """Return what a rank may fill of a GPU that nothing else uses."""
    total = torch.cuda.get_device_properties(0).total_memory
    return int(total * (settings.memory_fraction or GPU_MEMORY_FRACTION))


def count_least_state_bytes(settings: Settings, cost: CacheCost) -> int:
    """Return the memory for recurrent state that the flags call for, or that one request needs."""
    if not (cost.states and cost.states.slot_bytes):  # A rank may hold no recurrent layer.
        return 0
    if settings.state_cache_mib:
        return settings.state_cache_mib * 2**20
    return cost.states.count_bytes(_count_least_slots(settings))


def _count_least_slots(settings: Settings) -> int:
    return (settings.max_batch_size or 1) + MIN_STATE_SLOTS - 1


def plan_capacity(
    settings: Settings,
    trained_seq_len: int,
    affordable: Sizes,
    windows: Sequence[int | None] = (None,),
) -> Capacity:
    """Choose the KV cache size and the limits that no flag sets. Refuse flags that do not fit."""
    affordable, slots = affordable[: len(windows)], affordable[len(windows) :]
    default_batch_size = _fit_batch_to_slots(settings, *slots) if slots else DEFAULT_BATCH_SIZE
    affordable_blocks = affordable[0]
    num_blocks, limit = affordable_blocks, "free memory"
    remedy = f"raise --memory_fraction, or {OOM_HINT}"
    if settings.kv_cache_tokens:
        num_blocks, limit = count_blocks(settings.kv_cache_tokens), "--kv_cache_tokens"
        if num_blocks > affordable_blocks:
            raise NoRoomError(
                f"--kv_cache_tokens {settings.kv_cache_tokens} does not fit in memory, which "
                f"allows {affordable_blocks * BLOCK_SIZE}; {remedy}"
            )
        remedy = "lower --max_seq_len or raise --kv_cache_tokens"
    room = num_blocks * BLOCK_SIZE
    # If all layers slide, a pool that holds a window and a chunk serves a context of any length.
    if not settings.kv_cache_tokens and count_least_blocks(windows, MAX_POSITIONS) <= num_blocks:
        room = MAX_POSITIONS
    max_seq_len = settings.max_seq_len or max(min(trained_seq_len, room), BLOCK_SIZE)
    if max_seq_len > room:
        raise (FatalError if settings.kv_cache_tokens else NoRoomError)(
            f"a context of {max_seq_len} tokens does not fit: {limit} allows {room}; {remedy}"
        )
    max_batch_size = settings.max_batch_size or min(default_batch_size, num_blocks)
    if not settings.kv_cache_tokens:
        num_blocks = min(num_blocks, max_batch_size * count_blocks(max_seq_len))
    pools = tuple(min(size, num_blocks) for size in affordable)
    return Capacity(pools, max_seq_len, max_batch_size, *slots)


def _fit_batch_to_slots(settings: Settings, num_slots: int) -> int:
    """Return the default for --max_batch_size. Refuse a state pool too small for the flag."""
    if num_slots < (needed := _count_least_slots(settings)):
        size, mib = settings.max_batch_size, settings.state_cache_mib
        who = f"--max_batch_size {size}" if size else "one request"
        limit = f"--state_cache_mib {mib}" if mib else "free memory"
        remedies = ["lower --max_batch_size"] if size and num_slots >= MIN_STATE_SLOTS else []
        remedies.append("raise --state_cache_mib" if mib else OOM_HINT)
        raise (FatalError if mib else NoRoomError)(
            f"{who} needs {needed} slots of recurrent state, but {limit} allows {num_slots}; "
            + ", or ".join(remedies)
        )
    return min(int(BATCH_SLOT_SHARE * num_slots), DEFAULT_BATCH_SIZE)


def count_step_tokens(group: Group, max_batch_size: int) -> int:
    """Return the largest token budget that a step can have."""
    sizes = STEP_TOKENS if group.num_stages == 1 else PIPELINE_STEP_TOKENS
    return max(sizes[group.device.type], 2 * max_batch_size)


def read_room(
    settings: Settings,
    group: Group,
    neighbours: Neighbours = NO_NEIGHBOURS,
    needs: Sequence[int] = (),
) -> Room:
    """Return what this rank may allocate now. If there are `needs`, every rank must call this.

    Those are this rank's bytes for each of some models, by which ranks divide a host's memory.
    """
    if gpu := read_gpu_memory(group.device):
        return Room.on_gpu(settings, gpu, neighbours)
    part = _weigh(group, needs) * available_memory_bytes() // group.num_local_ranks
    free = max(int(part) - neighbours.promised_host_bytes, 0)
    return Room(free, free)


def _weigh(group: Group, needs: Sequence[int]) -> float:
    """Return this rank's part of its machine's memory, as a multiple of an equal part."""
    if group.num_local_ranks != group.world_size:  # The ranks are on several machines.
        return 1
    totals = [sum(group.all_gather_int(need)) for need in needs]
    return group.num_local_ranks * find_host_fraction(needs, totals) or 1


def find_host_fraction(needs: Sequence[int], totals: Sequence[int]) -> float:
    """Return the mean of a rank's parts of what all ranks need for each model."""
    parts = [need / total for need, total in zip(needs, totals, strict=True) if total]
    return fmean(parts) if parts else 0


def _count_all_bytes(group: Group) -> int:
    """Return the memory that this rank would have if nothing else used any."""
    gpu = read_gpu_memory(group.device)
    return gpu.total if gpu else total_memory_bytes() // group.num_local_ranks


def _estimate_cost(
    settings: Settings, source: ModelSource, manifest: Manifest, dtype: torch.dtype
) -> CacheCost:
    """Return what a rank's KV blocks will cost, apart from any padding by the back end."""
    kv_dtype = torch.int8 if settings.kv_dtype == "int8" else dtype

    def count_block_bytes(window: int | None) -> int:
        specs = [spec for spec in manifest.cache_specs if spec.window == window]
        return sum(spec.count_block_bytes(dtype, kv_dtype) for spec in specs)

    windows = list_windows(source.whole.cache_specs)
    states = StateCost(manifest.state_bytes, count_log_bytes(manifest.state_specs))
    block_bytes = tuple(map(count_block_bytes, windows))
    return CacheCost(windows, block_bytes, states if source.whole.state_specs else None)


def read_cost(cache: ModelCache) -> CacheCost:
    """Return what a loaded model's KV blocks and state slots cost on this rank."""
    states = StateCost(cache.slot_bytes(), count_log_bytes(cache.state_specs))
    return CacheCost(cache.windows, cache.block_bytes(), states if cache.is_recurrent else None)


def _describe_gpu(settings: Settings, group: Group) -> str:
    if not (gpu := read_gpu_memory(group.device)):
        return ""
    limit = f"; --memory_fraction is {settings.memory_fraction}" if settings.memory_fraction else ""
    return f" ({spell_size(gpu.free)} of {spell_size(gpu.total)} is free{limit})"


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


def spell_size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
