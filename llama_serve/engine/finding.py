"""Finds each local model's files, and which of them are decoders for the ranks to run.

Nodes share no files, so each finds its own copy of a decoder. Only rank 0 needs the other kinds.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llama_serve.engine.choose import count_gpus
from llama_serve.errors import FatalError
from llama_serve.jobs import Failed, Load, Pipe, ToEngine
from llama_serve.kinds import recognise
from llama_serve.parallel.group import Group
from llama_serve.parallel.plan import count_stage_ranks, split_heads, split_layers
from llama_serve.settings import Settings
from llama_serve.weights.locate import locate, open_checkpoint

# If ranks differed in one of these, they would wait for each other or compute nonsense.
SHARED_FLAGS = (
    *("dtype", "quantize", "backend", "eager", "draft_tokens"),
    *("max_seq_len", "max_batch_size", "kv_cache_tokens"),
)


@dataclass(frozen=True)
class Source:
    """A decoder, before it is loaded."""

    name: str
    folder: Path
    settings: Settings


@contextmanager
def blame(model: Settings) -> Iterator[None]:
    """Say which model an error is about, if the operator has given it a name."""
    try:
        yield
    except FatalError as error:
        if not model.alias:
            raise
        raise FatalError(f"model {model.alias}: {error}") from None


def identify(model: Settings) -> Load:
    with blame(model):
        files = locate(model.model or model.ckpt_dir)
        kind = recognise(files.folder, model.role)
    return Load(model.alias or files.name, str(files.folder), kind)


def check_decoder(model: Settings, folder: Path, num_ranks: int) -> int:
    """Refuse what cannot run on these ranks. Gives a checksum of all that they must agree on."""
    stage_size = count_stage_ranks(num_ranks, model.pipeline)
    with blame(model):
        checkpoint = open_checkpoint(folder)
        config = checkpoint.config
        split_layers(config.num_layers, model.pipeline)
        split_heads(config.num_heads, config.num_kv_heads, stage_size)
        is_on_gpus = count_gpus(model) > 0
    flags = [getattr(model, flag) for flag in SHARED_FLAGS]
    files = config.tensor_shapes(), config.trained_seq_len, checkpoint.list_formats()
    return zlib.crc32(repr([flags, files, checkpoint.dtype, is_on_gpus]).encode())


def find_decoders(settings: Settings, group: Group, pipe: Pipe[ToEngine] | None) -> list[Source]:
    """Every rank must call it. When it returns, the facade has loaded its part of every model."""
    _agree(group, settings.pipeline, "--pipeline")
    _agree(group, len(settings.local_models), "the number of models")
    sources = []
    for model in settings.local_models:
        load = identify(model) if pipe else None
        if group.collect(bool(load and load.kind == "decoder"))[0]:
            load = load or identify(model)
            sources.append(Source(load.name, Path(load.folder), model))
            checksum = check_decoder(model, Path(load.folder), group.world_size)
            with blame(model):
                flags = ", --".join(SHARED_FLAGS)
                _agree(group, checksum, f"the model's files, its kind of device or --{flags}")
        if pipe and load:
            pipe.send(load)
            if isinstance(reply := pipe.receive(), Failed):
                raise FatalError(reply.reason)
    group.collect(0)  # Side models take their time, and their memory.
    return sources


def _agree(group: Group, value: int, what: str) -> None:
    first, *others = group.collect(value)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise FatalError(f"ranks 0 and {rank} differ in {what}; start every node alike")
