"""Measures a rank's room: the memory of its GPU or its machine that it may still allocate."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import torch

from llama_serve.config.settings import Settings
from llama_serve.errors import NoRoomError
from llama_serve.host import available_memory_bytes, total_memory_bytes
from llama_serve.parallel.group import Group

HOST_MEMORY_FRACTION = 0.5  # of free memory, unless a flag asks for more
GPU_MEMORY_FRACTION = 0.9  # of the GPU's total memory, unless a model cannot do without the rest
CUDA_CONTEXT_BYTES = 640 * 2**20  # with cuBLAS's workspace
GPU_MARGIN_BYTES = 512 * 2**20  # for CUDA's allocations outside torch, and for fragmentation
# For activations and CUDA graphs, until the profile run measures them. It is over twice the peak of
# Llama-70B's tensors in the costliest step, since torch's allocator holds more than is in use.
GPU_ACTIVATION_BYTES = 1280 * 2**20
GPU_STEP_BYTES = GPU_MARGIN_BYTES + GPU_ACTIVATION_BYTES
OOM_HINT = (
    "use more GPUs or machines (--ranks), smaller weights (--quantize, --dtype or a quantized "
    "GGUF file) or less context (--max_seq_len, --kv_cache_tokens)"
)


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
BEFORE_WARM_UP = Neighbours(promised_gpu_bytes=GPU_ACTIVATION_BYTES)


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

    @classmethod
    def on_idle_gpu(cls, settings: Settings, index: int = 0) -> "Room":
        """What a rank will have for weights and caches, on a GPU that nothing else uses."""
        total = torch.cuda.get_device_properties(index).total_memory
        return cls.on_gpu(settings, GpuMemory.when_idle(total), BEFORE_WARM_UP)

    def after(self, num_bytes: int) -> "Room":
        """What is left beside `num_bytes`, which may be less than nothing."""
        return Room(self.most - num_bytes, self.usual - num_bytes, self.is_gpu)


def read_gpu_memory(device: torch.device) -> GpuMemory | None:
    """Return the device's memory, or None if the device is a CPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return GpuMemory(total, free, torch.cuda.memory_reserved(device))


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
    part = weigh_host_part(group, needs) * count_equal_part(group.num_local_ranks)
    free = max(int(part) - neighbours.promised_host_bytes, 0)
    return Room(free, free)


def count_equal_part(num_local_ranks: int) -> int:
    """Return each rank's part of the machine's free memory, if all get the same."""
    return available_memory_bytes() // num_local_ranks


def weigh_host_part(group: Group, needs: Sequence[int]) -> float:
    """Return this rank's part of its machine's memory, as a multiple of an equal part."""
    if group.num_local_ranks != group.world_size:  # The ranks are on several machines.
        return 1
    totals = [sum(group.all_gather_int(need)) for need in needs]
    return group.num_local_ranks * find_host_fraction(needs, totals) or 1


def find_host_fraction(needs: Sequence[int], totals: Sequence[int]) -> float:
    """Return the mean of a rank's parts of what all ranks need for each model."""
    parts = [need / total for need, total in zip(needs, totals, strict=True) if total]
    return fmean(parts) if parts else 0


def count_all_bytes(group: Group) -> int:
    """Return the memory that this rank would have if nothing else used any."""
    gpu = read_gpu_memory(group.device)
    return gpu.total if gpu else total_memory_bytes() // group.num_local_ranks


def describe_gpu(settings: Settings, group: Group) -> str:
    """Return the part of an error that says how full the rank's GPU is, if it has one."""
    if not (gpu := read_gpu_memory(group.device)):
        return ""
    limit = f"; --memory_fraction is {settings.memory_fraction}" if settings.memory_fraction else ""
    return f" ({spell_size(gpu.free)} of {spell_size(gpu.total)} is free{limit})"


def spell_size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
