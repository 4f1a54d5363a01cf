"""Counts what one rank will hold of a model, from the files' headers."""

from dataclasses import dataclass
from typing import TypeVar

import torch

from llama_serve.backends.packed import BLOCK
from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import CacheCost, StateCost
from llama_serve.engine.startup.capacity import count_least_state_bytes
from llama_serve.engine.startup.host_experts import ExpertSizes, count_host_layers
from llama_serve.layers.cache import ModelCache, count_log_bytes, list_windows
from llama_serve.layers.manifest import Manifest
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.sharding import Shard
from llama_serve.weights.checkpoint import FLOAT_DTYPES
from llama_serve.weights.quantize_on_load import CHOICES

Source = TypeVar("Source", bound=ModelSource)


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

    def count_context_bytes(self, settings: Settings, num_tokens: int) -> tuple[int, int]:
        """Return the least memory for a KV cache of `num_tokens`, and for recurrent state."""
        cache = self.cost.count_least_bytes(num_tokens, is_one_request=not settings.kv_cache_tokens)
        return cache, count_least_state_bytes(settings, self.cost)


def as_loaded(settings: Settings, source: Source, device: torch.device | None = None) -> Source:
    """Return the model after any --quantize, which rounds its weights on `device`."""
    return source.quantized(CHOICES[settings.quantize], device) if settings.quantize else source


def estimate_dtype(settings: Settings, source: ModelSource) -> torch.dtype:
    """Return the dtype that a back end will take, or another of its size."""
    return FLOAT_DTYPES.get(settings.dtype, source.checkpoint.dtype)


def read_cost(cache: ModelCache) -> CacheCost:
    """Return what a loaded model's KV blocks and state slots cost on this rank."""
    states = StateCost(cache.slot_bytes(), count_log_bytes(cache.state_specs))
    return CacheCost(cache.windows, cache.block_bytes(), states if cache.is_recurrent else None)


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
