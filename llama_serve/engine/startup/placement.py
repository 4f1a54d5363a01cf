"""Decides where a model runs: tensor parallel on the ranks, or unsplit in a transformers worker.

The ranks take every text model that one of the model families implements. Any other folder goes to
transformers, so a folder that transformers loads is never refused.

A command line that started once must start in every later release. Families outside RANKS_ONLY used
to run through transformers, which ignores the ranks' flags and accepts some values that the ranks
refuse. So where the flags do not suit the ranks, such a model stays with transformers. So does a
quantized folder of any family, for the same reason.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.startup.adapters import Adapters, refuse_adapters
from llama_serve.engine.startup.backend import choose_device, count_gpus
from llama_serve.engine.startup.capacity import require_room_for_context
from llama_serve.engine.startup.fit import estimate_context_tokens
from llama_serve.engine.startup.footprint import as_loaded
from llama_serve.engine.startup.host_advice import advise_early
from llama_serve.engine.startup.memory import OOM_HINT, Room
from llama_serve.engine.startup.rope_flags import override_rope, refuse_rope_flags
from llama_serve.engine.startup.shares import choose_shares, fits, read_tensor_split
from llama_serve.errors import FatalError, UnsupportedModelError
from llama_serve.files.json import read_json
from llama_serve.files.layout import find_tokenizer
from llama_serve.files.model_kind import read_model_type, recognise
from llama_serve.ipc.messages import Kind
from llama_serve.layers.adapt import adapt
from llama_serve.layers.source import ModelSource
from llama_serve.models.registry import BY_MODEL_TYPE, RANKS_ONLY, WRAPPERS, find_family, open_model
from llama_serve.parallel.sharding import Shard, count_stage_ranks
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.quant.codecs.base import MissingScaleError
from llama_serve.weights.checkpoint import FLOAT_DTYPES
from llama_serve.weights.locate import open_folder
from llama_serve.weights.schemes import find_quantization_config, read_scheme

OTHER_TOKENIZER_FILES = ("vocab.json", "tekken.json")  # Only transformers builds one from these.


@dataclass(frozen=True)
class Ranks:
    """The number of ranks. None if the launcher has yet to choose it from the models."""

    total: int | None
    on_this_node: int | None


@dataclass(frozen=True)
class Placement:
    kind: Kind
    source: ModelSource | None = None  # set if the model runs on the ranks
    reason: str = ""  # why a model of a supported family runs through transformers instead


def place(
    folder: Path,
    settings: Settings,
    ranks: Ranks,
    has_weights: bool = True,
    adapters: Adapters = (),
) -> Placement:
    """Decide where the model in `folder`, which may be a GGUF file, runs.

    Without `has_weights`, a folder's config.json is judged alone. Its tensors, or the memory that
    they take, may then still keep the model off the ranks.
    """
    placement = _choose(folder, settings, ranks, has_weights)
    if placement.source:
        return replace(placement, source=customize(placement.source, settings, adapters))
    why = f" ({placement.reason})" if placement.reason else ""
    refuse_rope_flags(settings, f"it runs through transformers{why}")
    refuse_adapters(adapters, f"it runs through transformers{why}")
    return placement


def customize(source: ModelSource, settings: Settings, adapters: Adapters) -> ModelSource:
    """Return the model with its adapters, and with the RoPE that the flags ask for."""
    return override_rope(adapt(source, adapters), settings)


def _choose(folder: Path, settings: Settings, ranks: Ranks, has_weights: bool) -> Placement:
    kind, model_type = recognise(folder, settings.role, RANKS_ONLY), read_model_type(folder)
    is_of_a_family = model_type in BY_MODEL_TYPE or model_type in WRAPPERS
    if kind != "decoder" and not (kind == "causal" and is_of_a_family):
        return Placement(kind)
    if kind == "decoder" and model_type and is_quantized(folder):
        kind = "causal"
        if has_weights:
            open_folder(folder)  # A damaged file is still an error.
    try:
        source = open_for_ranks(folder, settings, ranks, has_weights)
        if model_type:
            _require_our_tokenizer(folder, settings)
        if kind == "causal" and has_weights and settings.load != "on_demand":  # That makes room.
            _require_memory(source, settings, ranks)
    except MissingScaleError:
        raise
    except FatalError as error:
        if kind == "causal" or (model_type and isinstance(error, UnsupportedModelError)):
            return Placement("causal", reason=str(error))
        raise
    return Placement("decoder", source)


def is_quantized(folder: Path) -> bool:
    config = read_json(folder / "config.json", dict[str, Any])
    return bool(find_quantization_config(folder, config))


def open_for_ranks(
    folder: Path, settings: Settings, ranks: Ranks, has_weights: bool = True
) -> ModelSource:
    """Open the model. Raise FatalError unless the ranks can run it under these flags."""
    shard, num_local_ranks = first_shard(settings, ranks)
    choose_device([settings], num_local_ranks - 1)
    require_room_for_context(settings)
    source = open_model(folder) if has_weights else _open_config(folder)
    with suppress(FatalError):  # Loading warns of a value that cannot be used.
        num_ranks = shard.num_ranks * shard.num_stages
        shares = read_tensor_split(settings.tensor_split or "", num_ranks, settings.pipeline)
        shard = replace(shard, num_ranks=shard.num_ranks - shares.count(0))
    source.manifest(shard)
    return source


def _open_config(folder: Path) -> ModelSource:
    """Return the model that config.json describes, with random weights. Raises as `open_model`."""
    try:
        config = read_json(folder / "config.json", dict[str, Any])
        family, values = find_family(config)
        read_scheme(folder, config)
        stated = str(config.get("dtype") or config.get("torch_dtype"))
        dtype = FLOAT_DTYPES.get(stated, torch.bfloat16)
        return ModelSource.random(family, msgspec.convert(values, family.config), dtype)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{folder}: {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise FatalError(f"cannot use the config of {folder}: {error}") from None


def first_shard(settings: Settings, ranks: Ranks) -> tuple[Shard, int]:
    """Return rank 0's shard, and the number of ranks on this node."""
    num_ranks = ranks.total or count_gpus(settings) or settings.pipeline
    stage_size = count_stage_ranks(num_ranks, settings.pipeline)
    return Shard(0, stage_size, 0, settings.pipeline), ranks.on_this_node or num_ranks


def _require_memory(source: ModelSource, settings: Settings, ranks: Ranks) -> None:
    """Refuse weights or a context that do not fit.

    The ranks keep within --memory_fraction and allocate the whole KV cache at start-up, whereas
    transformers may fill a GPU, and grows its cache on demand.
    """
    shard, num_local_ranks = first_shard(settings, ranks)
    host_ranks = None if count_gpus(settings) else num_local_ranks
    if not host_ranks and _fits_by_shares(source, settings, ranks):
        return
    room = estimate_context_tokens(settings, source, shard, host_ranks, num_local_ranks)
    if room < BLOCK_SIZE:
        problem = f"the ranks have too little memory; raise --memory_fraction, or {OOM_HINT}"
    elif room < (settings.kv_cache_tokens or settings.max_seq_len or 0):
        flag = "--kv_cache_tokens" if settings.kv_cache_tokens else "--max_seq_len"
        problem = f"the ranks have memory for about {room} tokens, less than {flag}"
    else:
        return
    advice = "" if host_ranks else advise_early(settings, source, shard, num_local_ranks)
    raise FatalError(f"{problem}. {advice}" if advice else problem)


def _fits_by_shares(source: ModelSource, settings: Settings, ranks: Ranks) -> bool:
    """Whether a machine's several GPUs hold the model, each with the share that it would get."""
    source, rooms = as_loaded(settings, source), list_idle_rooms(settings, ranks)
    if len(rooms) == 1 or not rooms[0].is_gpu or settings.cpu_moe or settings.n_cpu_moe:
        return False
    return fits(settings, source, rooms, choose_shares(settings, source, rooms).shares)


def list_idle_rooms(settings: Settings, ranks: Ranks) -> list[Room]:
    """Return rooms for `choose_shares`, before the ranks measure theirs.

    Only the GPUs of a single machine are known. Any other ranks are taken to be alike.
    """
    shard, num_local_ranks = first_shard(settings, ranks)
    num_ranks = shard.num_ranks * shard.num_stages
    if num_local_ranks < num_ranks or not count_gpus(settings):
        return [Room(0, 0)] * num_ranks
    return [Room.on_idle_gpu(settings, rank) for rank in range(num_ranks)]


def _require_our_tokenizer(folder: Path, settings: Settings) -> None:
    """Refuse a model whose tokenizer only transformers can build."""
    place = Path(settings.tokenizer_path or folder).expanduser()
    names = [place.name] if place.is_file() else [path.name for path in place.glob("*")]
    others = sorted(set(names).intersection(OTHER_TOKENIZER_FILES))
    if others and not find_tokenizer(place, read_model_type(folder)):
        raise UnsupportedModelError(f"{place}: the ranks need a tokenizer.json, not {others[0]}")
