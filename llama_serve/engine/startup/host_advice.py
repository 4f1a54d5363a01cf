"""Works out which --n_cpu_moe would make a model fit, for the error that says that it does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.packed import BLOCK
from llama_serve.config.settings import Settings
from llama_serve.engine.startup import host_experts, memory
from llama_serve.engine.startup.capacity import USEFUL_CONTEXT_TOKENS
from llama_serve.engine.startup.footprint import Footprint, estimate_dtype
from llama_serve.engine.startup.host_experts import ExpertSizes, count_host_layers
from llama_serve.errors import FatalError
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.sharding import Shard
from llama_serve.weights.quantize_on_load import CHOICES


def advise(settings: Settings, source: ModelSource, ops: AnyBackend) -> str:
    """Return the advice for all ranks, or "" if there is none. Every rank must call this."""
    group = ops.group
    if not (source.whole.expert_stacks and memory.read_gpu_memory(group.device)):
        return ""
    spare = memory.read_room(settings, group, memory.BEFORE_WARM_UP).usual
    own = _find_host_layers(settings, source, group.shard, ops.dtype, spare, group.num_local_ranks)
    starts, stops = group.all_gather_int(own.start), group.all_gather_int(own.stop)
    return _phrase(range(max(starts), min(stops)), settings, source)


def advise_early(
    settings: Settings, source: ModelSource, shard: Shard, num_local_ranks: int
) -> str:
    """As `advise`, before any GPU is in use. `shard` is the first, and stands for its stage."""
    if settings.quantize:
        source = source.quantized(CHOICES[settings.quantize])
    dtype = estimate_dtype(settings, source)
    spare = memory.Room.on_idle_gpu(settings).usual
    stages = (replace(shard, stage=stage) for stage in range(shard.num_stages))
    each = [_find_host_layers(settings, source, s, dtype, spare, num_local_ranks) for s in stages]
    return _phrase(range(max(n.start for n in each), min(n.stop for n in each)), settings, source)


def _find_host_layers(
    settings: Settings,
    source: ModelSource,
    shard: Shard,
    dtype: torch.dtype,
    spare_bytes: int,  # on the rank's GPU, for weights and caches
    num_local_ranks: int,
) -> range:
    """Return the values of --n_cpu_moe at which a rank fits both its GPU and host memory."""
    own = Footprint.of(settings, source, shard, dtype, BLOCK, is_gpu=True)
    experts = ExpertSizes.of(source, own.manifest, dtype, BLOCK)
    num_tokens = max(settings.max_seq_len or 0, settings.kv_cache_tokens or 0)
    num_tokens = num_tokens or min(USEFUL_CONTEXT_TOKENS, source.trained_seq_len)
    needed = own.weights + own.host_experts + sum(own.count_context_bytes(settings, num_tokens))
    on_host = host_experts.count_spare_host_bytes(num_local_ranks)
    counts = range(source.config.num_hidden_layers + 1)
    held = takewhile(lambda count: experts.count_host_bytes(count) <= on_host, counts)
    fitting = [n for n in held if needed - experts.count_saved_bytes(n) <= spare_bytes]
    return range(fitting[0], fitting[-1] + 1) if fitting else range(0)


def _phrase(fitting: range, settings: Settings, source: ModelSource) -> str:
    if not fitting or fitting.start <= count_host_layers(settings, source):
        return ""
    whom = settings.alias or "it"
    return f"--n_cpu_moe {fitting.start} would make {whom} fit, with experts in host memory"


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Add the advice to any error about a lack of the device's memory."""
    try:
        yield
    except FatalError as error:
        if advice and memory.OOM_HINT in str(error):
            error.args = (f"{error}. {advice}",)
        raise
