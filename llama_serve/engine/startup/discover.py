"""Finds each local model's files, and which models are decoders for the ranks to run.

Nodes share no file system, so each finds its own copy of a decoder. Only rank 0 needs the files of
the other kinds of model, which run in transformers workers.
"""

import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from llama_serve.config.file import with_server_wide
from llama_serve.config.settings import Settings
from llama_serve.engine.startup.adapters import (
    Adapters,
    find_adapters,
    log_adapters,
    read_base_name,
)
from llama_serve.engine.startup.backend import count_gpus
from llama_serve.engine.startup.placement import Placement, Ranks, customize, open_for_ranks, place
from llama_serve.engine.startup.preview import preview
from llama_serve.engine.startup.rope_flags import log_rope
from llama_serve.engine.startup.tower import find_tower, require_mmproj
from llama_serve.engine.startup.tower_memory import Need, estimate_decoder, estimate_unsplit
from llama_serve.errors import FatalError
from llama_serve.files.on_disk import ModelFiles
from llama_serve.files.peft_config import is_adapter
from llama_serve.ipc.messages import Failed, Load, ToEngine
from llama_serve.ipc.pipe import Pipe
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.group import Group
from llama_serve.weights.locate import locate

log = logging.getLogger(__name__)

# Ranks that differed in one of these flags would deadlock or compute wrong results.
SHARED_FLAGS = (
    *("dtype", "quantize", "backend", "eager", "draft_tokens", "no_mtp"),
    *("max_seq_len", "max_batch_size", "kv_cache_tokens", "kv_dtype", "cpu_moe", "n_cpu_moe"),
)


@dataclass(frozen=True)
class FoundModel:
    """A decoder whose files have been found, and whose weights are not yet loaded."""

    name: str
    folder: Path
    settings: Settings
    source: ModelSource  # as stored, before any --quantize
    adapter_folder: str | None = None  # as in Load; only rank 0 needs it


@contextmanager
def prefix_errors(model: Settings) -> Iterator[None]:
    """Prefix any FatalError with the model's alias, if it has one."""
    try:
        yield
    except FatalError as error:
        if model.alias:
            error.args = (f"model {model.alias}: {error}",)
        raise


def find_model(model: Settings, ranks: Ranks) -> tuple[ModelFiles, Placement]:
    """Locate or download a model and decide where it runs. Raise FatalError if it cannot run."""
    with _report_read_errors(model):
        require_mmproj(model)  # before any download
        files, adapters = _locate(model, ranks)
        placement = place(files.folder, model, ranks, adapters=adapters)
        require_mmproj(model, placement)
    return files, placement


def locate_and_log(
    model: Settings, ranks: Ranks, others: Iterable[Need] | None = None
) -> tuple[Load, Placement]:
    """As `find_model`, but find the vision tower too, and log what an admin should know.

    `others` is as in `tower_memory.require_room`.
    """
    files, placement = find_model(model, ranks)
    name = model.alias or files.name
    if placement.reason:
        log.warning("%s runs through transformers, unsplit: %s", name, placement.reason)
    log_rope(name, placement.source, model)
    if placement.source:
        log_adapters(name, placement.source)
    elif model.cpu_moe or model.n_cpu_moe:
        log.warning("ignoring --cpu_moe and --n_cpu_moe: %s is not on the ranks", name)
    if not placement.source and model.tensor_split:
        log.warning("ignoring --tensor_split: %s is not on the ranks", name)
    if not placement.source and (model.draft_model or model.model_draft):
        log.warning("ignoring the draft model: %s is not on the ranks", name)
    tower = find_tower(files, model, placement, ranks, others)
    return Load(name, str(files.folder), placement.kind, files.adapter_folder, tower), placement


def find_decoders(
    settings: Settings, group: Group, pipe: Pipe[ToEngine] | None
) -> list[FoundModel]:
    """Return the models that run on the ranks from the start. Every rank must call this.

    Rank 0 also sends each model to the API server, and waits until the API server has loaded the
    tokenizer or started a transformers worker.
    """
    _require_same_on_all_ranks(group, settings.pipeline, "--pipeline")
    decoders: list[FoundModel] = []
    models = share_models(settings.start_models if pipe else (), settings, group)
    for count, model in enumerate(models, 1):
        others = _estimate_needs(decoders, models[count:], ranks_of(group))
        load, placement = locate_and_log(model, ranks_of(group), others) if pipe else (None, None)
        if group.all_gather_int(bool(placement and placement.source))[0]:  # Rank 0 decides.
            found = None
            if load and placement and placement.source:
                folder, source = Path(load.folder), placement.source
                found = FoundModel(load.name, folder, model, source, load.adapter_folder)
            decoders.append(open_decoder(model, group, found))
        if pipe and load:
            pipe.send(load)
            if isinstance(reply := pipe.receive(), Failed):
                raise FatalError(reply.reason)
    # Wait for the transformers workers to load before any rank measures free memory.
    group.barrier()
    return decoders


def _estimate_needs(
    decoders: Sequence[FoundModel], later: Sequence[Settings], ranks: Ranks
) -> Iterator[Need]:
    """Yield what the models of the start have yet to take. It runs only if a tower is found."""
    for found in decoders:
        yield estimate_decoder(found.settings, found.source, ranks)
    for model in later:
        files, placement = find_model(model, ranks)
        if placement.source:
            yield estimate_decoder(model, placement.source, ranks)
        else:
            yield estimate_unsplit(files.folder, model)


def ranks_of(group: Group) -> Ranks:
    return Ranks(group.world_size, group.num_local_ranks)


def share_models(models: Sequence[Settings], own: Settings, group: Group) -> Sequence[Settings]:
    """Return this rank's settings for the `models` that rank 0 names. Every rank must call this.

    A node has its own paths, so a rank uses its `own` table, unless a reload has changed rank 0's.
    The server-wide settings hold the secrets, and never leave rank 0.
    """
    sent = [with_server_wide(model, Settings()) for model in models]
    data = group.share(msgspec.msgpack.encode(sent) if group.world_rank == 0 else b"")
    if group.world_rank == 0:
        return models
    tables, found = {model.alias: model for model in own.local_models}, []
    for model in msgspec.msgpack.decode(data, type=list[Settings]):
        if model.is_from_reload:
            found.append(with_server_wide(model, own))
        elif table := tables.get(model.alias) or (None if own.tables else own):
            found.append(table)
        else:
            raise FatalError(
                f"rank {group.world_rank} has no model {model.alias or 'at the top level'}, as "
                "rank 0 has; start every node alike"
            )
    return found


def open_decoder(model: Settings, group: Group, found: FoundModel | None = None) -> FoundModel:
    """Open this rank's copy of a decoder, unless it is `found`, and compare it with the others'."""
    if not found:
        with _report_read_errors(model):
            files, adapters = _locate(model)
            source = open_for_ranks(files.folder, model, ranks_of(group))
            source = customize(source, model, adapters)
        name = model.alias or files.name
        found = FoundModel(name, files.folder, model, source, files.adapter_folder)
    with prefix_errors(model):
        flags = ", --".join(SHARED_FLAGS)
        what = f"the model's files, its adapters, its RoPE, its kind of device or --{flags}"
        _require_same_on_all_ranks(group, _checksum(found), what)
    return found


def _locate(model: Settings, ranks: Ranks | None = None) -> tuple[ModelFiles, Adapters]:
    """Find a model's files and adapters. Given `ranks`, it is judged before it is downloaded."""
    adapters = [*find_adapters(model)]

    def find(name: str | None) -> ModelFiles:
        judge = partial(preview, settings=model, ranks=ranks, adapters=adapters) if ranks else None
        return locate(name, judge, token=model.hf_token or None, is_offline=model.offline)

    files = find(model.model or model.ckpt_dir)
    if not is_adapter(files.folder):
        return files, adapters
    adapters.insert(0, (files.folder, 1.0))
    base_name = read_base_name(files.folder)
    try:
        base = find(base_name)
        if is_adapter(base.folder):
            raise FatalError("that is an adapter too; name a base in --model, and both in --lora")
    except FatalError as error:
        raise FatalError(f"{files.name} is an adapter for {base_name}: {error}") from None
    return replace(base, name=files.name, adapter_folder=str(files.folder)), adapters


@contextmanager
def _report_read_errors(model: Settings) -> Iterator[None]:
    with prefix_errors(model):
        try:
            yield
        except OSError as error:  # Even asking whether a path exists can fail.
            raise FatalError(f"cannot read {error.filename}: {error.strerror}") from None


def _checksum(found: FoundModel) -> int:
    """Return a checksum of everything about a model that must be the same on all ranks."""
    source = found.source
    flags = [getattr(found.settings, flag) for flag in SHARED_FLAGS]
    files = source.config, source.whole.shapes, source.list_formats(), source.checkpoint.dtype
    has_gpus = count_gpus(found.settings) > 0
    return zlib.crc32(repr([flags, files, source.lora, source.rope_override, has_gpus]).encode())


def _require_same_on_all_ranks(group: Group, value: int, what: str) -> None:
    first, *others = group.all_gather_int(value)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise FatalError(f"ranks 0 and {rank} differ in {what}; start every node alike")
