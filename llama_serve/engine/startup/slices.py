"""What each rank holds of a model, for the page to show."""

from llama_serve.ipc.messages import Slice
from llama_serve.layers.decoder import Decoder


def gather_slices(model: Decoder, weight_bytes: int, num_blocks: int) -> list[Slice]:
    """Every rank must call it, with the size of its own weights."""
    group, device = model.ops.group, model.ops.device
    layers = model.manifest.layers
    heads = [spec.num_heads for spec in model.manifest.cache_specs]
    cards = group.all_gather_int(device.index or 0)
    spans = list(
        zip(group.all_gather_int(layers.start), group.all_gather_int(layers.stop), strict=True)
    )
    num_heads = list(
        zip(group.all_gather_int(min(heads)), group.all_gather_int(max(heads)), strict=True)
    )
    weights, caches = (
        group.all_gather_int(weight_bytes),
        group.all_gather_int(num_blocks * model.block_bytes()),
    )
    return [
        Slice(
            rank=rank,
            stage=rank // group.size,
            device=f"cuda:{cards[rank]}" if device.type == "cuda" else device.type,
            layers=spans[rank],
            num_heads=num_heads[rank],
            weight_bytes=weights[rank],
            kv_bytes=caches[rank],
        )
        for rank in range(group.world_size)
    ]
