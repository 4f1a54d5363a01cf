"""Finds each local model's files, and which of them are decoders for the ranks to run.

Nodes share no files, so each finds its own copy of a decoder. Only rank 0 needs the other kinds.
"""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llama_serve.config.settings import Settings
from llama_serve.engine.startup.backend import count_gpus
from llama_serve.errors import FatalError
from llama_serve.files.model_kind import recognise
from llama_serve.ipc.messages import Failed, Load, ToEngine
from llama_serve.ipc.pipe import Pipe
from llama_serve.parallel.group import Group
from llama_serve.parallel.sharding import count_stage_ranks, split_heads, split_layers
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.locate import locate, open_checkpoint

log = logging.getLogger(__name__)

# If ranks differed in one of these, they would wait for each other or compute nonsense.
SHARED_FLAGS = (
    *("dtype", "quantize", "backend", "eager", "draft_tokens"),
    *("max_seq_len", "max_batch_size", "kv_cache_tokens"),
)


@dataclass(frozen=True)
class FoundModel:
    """A decoder, before it is loaded."""

    name: str
    folder: Path
    settings: Settings
    checkpoint: Checkpoint  # as stored


@contextmanager
def prefix_errors(model: Settings) -> Iterator[None]:
    """Say which model an error is about, if the operator has given it a name."""
    try:
        yield
    except FatalError as error:
        if not model.alias:
            raise
        raise FatalError(f"model {model.alias}: {error}") from None


def identify(model: Settings) -> Load:
    with prefix_errors(model):
        try:
            files = locate(model.model or model.ckpt_dir)
            kind = recognise(files.folder, model.role)
        except OSError as error:  # Even asking whether a path exists can fail.
            raise FatalError(f"cannot read {error.filename}: {error.strerror}") from None
    return Load(model.alias or files.name, str(files.folder), kind)


def open_decoder(model: Settings, load: Load, num_ranks: int) -> FoundModel:
    """Refuses one that cannot run on that many ranks."""
    stage_size = count_stage_ranks(num_ranks, model.pipeline)
    with prefix_errors(model):
        checkpoint = open_checkpoint(Path(load.folder))
        config = checkpoint.config
        split_layers(config.num_layers, model.pipeline)
        split_heads(config.num_heads, config.num_kv_heads, stage_size)
    return FoundModel(load.name, Path(load.folder), model, checkpoint)


def find_decoders(
    settings: Settings, group: Group, pipe: Pipe[ToEngine] | None
) -> list[FoundModel]:
    """Every rank must call it. When it returns, the facade has loaded its part of every model."""
    _agree(group, settings.pipeline, "--pipeline")
    _agree(group, len(settings.local_models), "the number of models")
    sources = []
    for model in settings.local_models:
        load = identify(model) if pipe else None
        if group.all_gather_int(bool(load and load.kind == "decoder"))[0]:
            sources.append(open_decoder(model, load or identify(model), group.world_size))
            with prefix_errors(model):
                what = f"the model's files, its kind of device or --{', --'.join(SHARED_FLAGS)}"
                _agree(group, _checksum(sources[-1]), what)
        if pipe and load:
            if load.kind != "decoder":
                log.info("loading %s in a process of its own", load.name)
            pipe.send(load)
            if isinstance(reply := pipe.receive(), Failed):
                raise FatalError(reply.reason)
    group.barrier()  # Side models take their time, and their memory.
    return sources


def _checksum(source: FoundModel) -> int:
    checkpoint, config = source.checkpoint, source.checkpoint.config
    flags = [getattr(source.settings, flag) for flag in SHARED_FLAGS]
    files = config.tensor_shapes(), config.trained_seq_len, checkpoint.list_formats()
    is_on_gpus = count_gpus(source.settings) > 0
    return zlib.crc32(repr([flags, files, checkpoint.dtype, is_on_gpus]).encode())


def _agree(group: Group, value: int, what: str) -> None:
    first, *others = group.all_gather_int(value)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise FatalError(f"ranks 0 and {rank} differ in {what}; start every node alike")
