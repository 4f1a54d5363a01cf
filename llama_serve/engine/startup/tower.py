"""Decides whether a model on the ranks gets a vision tower, and from which files.

A tower that --mmproj names must work. Any other is a bonus: the model serves text without it.
"""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import tower_memory
from llama_serve.engine.startup.placement import Placement, Ranks
from llama_serve.engine.startup.tower_memory import Need
from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import read_header
from llama_serve.files.gguf_names import is_mmproj_name, pick_own_mmproj
from llama_serve.files.hub import Repo, download_mmproj
from llama_serve.files.json import read_json
from llama_serve.files.model_kind import read_model_type
from llama_serve.files.on_disk import ModelFiles
from llama_serve.files.peft_config import WEIGHTS_FILES
from llama_serve.files.towers import (
    MODEL_TYPES,
    TOWER_TENSOR,
    Mmproj,
    has_preprocessor,
    read_mmproj,
)
from llama_serve.ipc.messages import TowerFiles
from llama_serve.layers.source import ModelSource
from llama_serve.weights.huggingface import find_weight_files
from llama_serve.weights.tensor_files import open_tensor_file

log = logging.getLogger(__name__)

# SmolVLM's GGUF files name Llama's architecture. Only this token tells them from other Llamas.
SMOLVLM_TOKEN = "<fake_token_around_image>"


class _Found(NamedTuple):
    path: Path
    num_weights: int


def require_mmproj(settings: Settings, placement: Placement | None = None) -> None:
    """Refuse an --mmproj that is bad, or that does not suit the model once that is placed."""
    if settings.mmproj and not (settings.no_mmproj or settings.mmproj_is_optional):
        try:
            mmproj = read_mmproj(Path(settings.mmproj).expanduser())
            if placement:
                _require_match(mmproj, placement)
        except FatalError as error:
            raise FatalError(f"bad --mmproj: {error}") from None


def find_tower(
    files: ModelFiles,
    settings: Settings,
    placement: Placement,
    ranks: Ranks,
    others: Iterable[Need] | None,
) -> TowerFiles | None:
    """Locate or download a model's tower. Warn, and return None, if one is there but of no use.

    `others` is as in `tower_memory.require_room`.
    """
    if settings.no_mmproj:
        return None
    name = settings.alias or files.name
    is_required = bool(settings.mmproj) and not settings.mmproj_is_optional
    try:
        if not (found := _find(files, settings, placement)):
            return None
        assert placement.source
        if not is_required:
            tower_memory.require_room(found.num_weights, settings, placement.source, ranks, others)
    except (FatalError, OSError) as error:
        if is_required:
            raise
        log.warning("%s serves text alone: %s", name, error)
        return None
    _warn_of_adapters(name, placement.source)
    return TowerFiles(str(found.path), is_required)


def count_tower_weights(files: ModelFiles, settings: Settings, placement: Placement) -> int:
    """Return the size of the tower that `find_tower` would consider, or 0 if there is none."""
    with suppress(FatalError, OSError):
        if not settings.no_mmproj and (found := _find(files, settings, placement)):
            return found.num_weights
    return 0


def is_published_with_tower(source: ModelSource) -> bool:
    return _projector_of(source) not in (None, "idefics3")  # Few Llamas are SmolVLMs.


def _find(files: ModelFiles, settings: Settings, placement: Placement) -> _Found | None:
    def check(path: Path) -> _Found:
        mmproj = read_mmproj(path)
        _require_match(mmproj, placement)
        return _Found(path, mmproj.num_weights)

    if settings.mmproj:
        return check(Path(settings.mmproj).expanduser().absolute())
    if not (placement.source and (projector := _projector_of(placement.source))):
        return None
    model = files.folder
    if model.is_dir():
        return _find_in_folder(model) if read_model_type(model) in MODEL_TYPES[projector] else None
    if projector == "idefics3":
        tokens = read_header(model).metadata.get("tokenizer.ggml.tokens")
        if not (isinstance(tokens, list) and SMOLVLM_TOKEN in tokens):
            return None
    if files.repo_id:
        repo = Repo(files.repo_id, settings.hf_token or None, settings.offline)
        path = download_mmproj(repo, model, check)
    else:
        path = _find_beside(model)
    return check(path) if path else None


def _find_in_folder(folder: Path) -> _Found | None:
    """A fine-tune of the text half may keep the wrapper's config, and drop the tower's tensors."""
    config = read_json(folder / "config.json", dict[str, Any])
    files = find_weight_files(folder, config.get("transformers_weights"))
    num_weights = sum(map(_count_tower_weights, files))
    if num_weights and not has_preprocessor(folder):
        log.info("%s has no preprocessor_config.json, so it serves text alone", folder)
        return None
    return _Found(folder, num_weights) if num_weights else None


def _find_beside(model: Path) -> Path | None:
    beside = sorted(model.parent.glob("[!.]*.gguf"))
    path = pick_own_mmproj(beside, model)
    if not path and any(map(is_mmproj_name, beside)):
        log.info("no mmproj file beside %s is clearly its own; name one in --mmproj", model.name)
    return path


def _count_tower_weights(file: Path) -> int:
    tensors = open_tensor_file(file).items()
    return sum(math.prod(tensor.shape) for name, tensor in tensors if TOWER_TENSOR.search(name))


def _projector_of(source: ModelSource) -> str | None:
    """Return the kind of tower that the decoder's family is published with."""
    wrappers = source.family.wrappers.keys()
    return next((name for name, types in MODEL_TYPES.items() if wrappers & set(types)), None)


def _require_match(mmproj: Mmproj, placement: Placement) -> None:
    if not (source := placement.source):
        why = f" ({placement.reason})" if placement.reason else ""
        raise FatalError(
            f"{mmproj.path} needs a model on the ranks, and this one runs through transformers{why}"
        )
    if mmproj.projector != _projector_of(source):
        raise FatalError(
            f"{mmproj.path} is for another model: its projector type is {mmproj.projector}, and "
            f"this model's family is {source.family.model_types[0]}"
        )
    if mmproj.width != source.config.hidden_size:
        raise FatalError(
            f"{mmproj.path} is for another model: its embeddings are {mmproj.width} wide, and "
            f"this model's {source.config.hidden_size}"
        )


def _warn_of_adapters(name: str, source: ModelSource) -> None:
    for adapter, _ in source.lora.adapters:
        files = filter(Path.exists, (adapter.path / file for file in WEIGHTS_FILES))
        if any(map(_count_tower_weights, files)):
            log.warning("%s: the vision tower's tensors in %s are not applied", name, adapter.path)
