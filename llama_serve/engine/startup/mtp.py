"""Loads the MTP heads of models whose own weights are in memory, as far as there is room.

A head only saves time, so whatever is wrong with it, its model serves without it.
"""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import memory, warmup
from llama_serve.engine.startup.discover import FoundModel
from llama_serve.engine.startup.footprint import as_loaded
from llama_serve.engine.startup.loading import ColdModel
from llama_serve.engine.startup.memory import Neighbours
from llama_serve.errors import FatalError, LoadError
from llama_serve.files.gguf_names import is_mtp_name, pick_own_mtp
from llama_serve.host import return_freed_memory
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource, MtpSource
from llama_serve.models.registry import open_mtp
from llama_serve.parallel.agreement import all_or_none
from llama_serve.parallel.group import Group

LEAST_CONTEXT_SHARE = 3 / 4  # that a head must leave of a context that free memory decides

log = logging.getLogger(__name__)


def add_mtp_heads(
    found: Sequence[FoundModel], models: Sequence[ColdModel], neighbours: Neighbours
) -> list[ColdModel]:
    """Return the models, with their heads' bytes counted. Every rank must call this."""
    pairs = zip(found, models, strict=True)
    sizes = [_try_head(own, cold, models, neighbours) for own, cold in pairs]
    return [
        replace(cold, weight_bytes=cold.weight_bytes + size, head_bytes=size)
        for cold, size in zip(models, sizes, strict=True)
    ]


def wants_head(settings: Settings, model: ModelSource) -> bool:
    return bool(model.family.mtp and settings.draft_tokens and not settings.no_mtp)


def find_head(settings: Settings, path: Path, model: ModelSource) -> MtpSource | None:
    """Look in a file named as the draft model, in the model's files, and then beside them."""
    named = Path(settings.draft_model or settings.model_draft or "").expanduser()
    source = open_mtp(path, model, named if is_mtp_name(named) else None)
    if not source and path.is_file() and (file := pick_own_mtp([*path.parent.iterdir()], path)):
        source = open_mtp(path, model, file)
    return source


def require_place_for_head(num_stages: int, is_on_rank_0: bool) -> None:
    if num_stages > 1:
        raise FatalError("a head does not run with --pipeline")
    if not is_on_rank_0:
        raise FatalError("a head needs a share of its model on rank 0")


def require_contexts_kept(contexts: Sequence[int], without_head: Sequence[int]) -> None:
    pairs = zip(contexts, without_head, strict=False)
    if any(now < LEAST_CONTEXT_SHARE * then for now, then in pairs):
        raise LoadError("it would shorten the context", lacks_room=True)


def _try_head(
    found: FoundModel, cold: ColdModel, models: Sequence[ColdModel], neighbours: Neighbours
) -> int:
    """Load one model's head, or log why not. Return the bytes of its weights on this rank."""
    settings, model, group = cold.settings, cold.model, cold.model.ops.group
    if not wants_head(settings, found.source):
        return 0
    if any(group.world.all_gather_int(bool(cold.draft))):
        return 0
    size, level, outcome = 0, logging.INFO, "without an MTP head: its files have none"
    try:
        with all_or_none(group.world):
            source = _open_head(found, group)
        if source:
            sharing = [other for other in models if other.model.ops.device == model.ops.device]
            size = _load_head(source, model, sharing, neighbours)
            outcome = "with its MTP head; --no_mtp turns that off"
    except LoadError as error:
        reason = "it does not fit in memory" if error.lacks_room else str(error)
        level, outcome = logging.WARNING, f"without its MTP head: {reason}"
        if model.mtp:
            model.drop_mtp()
    if level == logging.WARNING:  # Only now has the error let go of the weights.
        warmup.release_memory()
        return_freed_memory()
    if group.world_rank == 0:
        log.log(level, "%s drafts %s", cold.name, outcome)
    return size


def _open_head(found: FoundModel, group: Group) -> MtpSource | None:
    if source := find_head(found.settings, found.folder, found.source):
        require_place_for_head(group.num_stages, group.has_shard or group.world_rank != 0)
        source = as_loaded(found.settings, source, group.device)
    checksum = zlib.crc32(repr(source and source.list_formats()).encode())
    if len({*group.world.all_gather_int(checksum)}) > 1:
        raise FatalError("the nodes' files of it differ")
    return source


def _load_head(
    source: MtpSource, model: Decoder, sharing: Sequence[ColdModel], neighbours: Neighbours
) -> int:
    """Return the head's bytes. Raise LoadError if it crowds out a model `sharing` the device."""
    ops, group, size = model.ops, model.ops.group, 0
    if group.has_shard:
        manifest = source.manifest(group.shard)
        size = source.count_weight_bytes(manifest, ops.dtype, ops.quantized_input_unit)
    contexts = _plan_contexts(sharing, neighbours)
    _plan_contexts(sharing, neighbours, size, contexts)
    with all_or_none(group.world), memory.must_fit(group, "load it"):
        if group.has_shard:
            model.load_mtp(source)
    return_freed_memory()
    _plan_contexts(sharing, neighbours, 0, contexts)  # now with its KV
    return size


def _plan_contexts(
    models: Sequence[ColdModel],
    neighbours: Neighbours,
    num_bytes: int = 0,
    earlier: Sequence[int] = (),
) -> list[int]:
    """Return the models' contexts beside `num_bytes` of weights, and all else that is yet to come.

    Raise LoadError if they do not fit, or are much shorter than the `earlier` ones.
    """
    num_bytes += sum(cold.draft.cache_bytes for cold in models if cold.draft)
    host_bytes = neighbours.promised_host_bytes + num_bytes
    gpu_bytes = neighbours.promised_gpu_bytes + num_bytes + memory.GPU_ACTIVATION_BYTES
    wary = replace(neighbours, promised_host_bytes=host_bytes, promised_gpu_bytes=gpu_bytes)
    capacities = warmup.plan_capacities([(cold.settings, cold.model) for cold in models], wary)
    contexts = [capacity.max_seq_len for capacity in capacities]
    require_contexts_kept(contexts, earlier)
    return contexts
