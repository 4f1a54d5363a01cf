"""Gathers each rank's shard of a model, for the web UI to show."""

from llama_serve.engine.cache.sizing import Sizes
from llama_serve.engine.startup.footprint import read_cost
from llama_serve.ipc.messages import Slice
from llama_serve.layers.decoder import Decoder


def gather_slices(model: Decoder, weight_bytes: int, pools: Sizes) -> list[Slice]:
    """Return a Slice for each of a model's ranks. All must call this, with their `weight_bytes`."""
    group, device, layers = model.ops.group, model.ops.device, model.manifest.layers
    heads = [spec.num_heads for spec in model.manifest.cache_specs] or [0]
    gather = group.all_gather_int
    gpu_indices = gather(device.index or 0)
    layer_starts, layer_stops = gather(layers.start), gather(layers.stop)
    min_heads, max_heads = gather(min(heads)), gather(max(heads))
    weights, caches = gather(weight_bytes), gather(read_cost(model.cache).count_bytes(pools))
    return [
        Slice(
            rank=rank,
            stage=index // group.size,
            device=f"cuda:{gpu_indices[index]}" if device.type == "cuda" else device.type,
            layers=(layer_starts[index], layer_stops[index]),
            num_heads=(min_heads[index], max_heads[index]),
            weight_bytes=weights[index],
            kv_bytes=caches[index],
        )
        for index, rank in enumerate(group.ranks)
    ]
