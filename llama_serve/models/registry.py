"""Finds the families, and opens a model's files as the family that they name.

Every other module in this folder defines a FAMILY. Adding the file is all the registration needed.
"""

import importlib
import pkgutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from llama_serve import models
from llama_serve.errors import FatalError, UnsupportedModelError
from llama_serve.files.gguf_header import read_header
from llama_serve.files.towers import is_mmproj
from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.family import AnyFamily
from llama_serve.layers.source import ModelSource, MtpSource
from llama_serve.weights.checkpoint import ConfigValues, StoredCheckpoint
from llama_serve.weights.gguf import GgufCheckpoint
from llama_serve.weights.locate import open_folder

T = TypeVar("T")

FAMILIES: list[AnyFamily] = [
    importlib.import_module(f"{models.__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(models.__path__)
    if module.name != "registry"
]
BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
WRAPPERS = {name: unwrap for family in FAMILIES for name, unwrap in family.wrappers.items()}

# The families that have never run through transformers because of a flag or of their class's name.
# A new family does not join them: engine/startup/placement.py has the reason.
RANKS_ONLY = frozenset({"llama", "mistral", "qwen2", "qwen3"})


def open_model(path: Path) -> ModelSource:
    """Read a folder's or GGUF file's config and check its tensors against that, loading none.

    Raises UnsupportedModelError of a sound model that no family computes, and otherwise FatalError.
    """
    try:
        family, values, checkpoint = _open_folder(path) if path.is_dir() else _open_gguf(path)
        config = msgspec.convert(values, family.config)
        is_tied = checkpoint.ties_head(config.tie_word_embeddings)
        config = msgspec.structs.replace(config, tie_word_embeddings=is_tied)
        checkpoint.find_view = partial(family.find_view, config)
        source = ModelSource(family, config, checkpoint)
        checkpoint.check(source.whole.shapes, source.whole.skipped)
        for module, shape in source.whole.ngram_tables.items():
            checkpoint.ngram_table(module, shape)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{path}: {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise FatalError(f"cannot use the config of {path}: {error}") from None
    checkpoint.unmap()
    return source


def open_mtp(path: Path, model: ModelSource, head_file: Path | None = None) -> MtpSource | None:
    """Open the MTP head of the model at `path`, or return None if its files have none.

    `head_file` is a GGUF file that has only a GGUF model's head. Raises FatalError.
    """
    _, _, checkpoint = _open_folder(path) if path.is_dir() else _open_gguf(path, head_file)
    checkpoint.find_view = partial(model.family.find_view, model.config)
    checkpoint.dtype = model.checkpoint.dtype
    head = MtpSource(model.family, model.config, checkpoint, model.rope_override)
    if not any(map(checkpoint.shape_of, head.whole.shapes)):
        return None
    checkpoint.require(head.whole.shapes)
    return head


def find_family(values: ConfigValues) -> tuple[AnyFamily, ConfigValues]:
    """The family that config.json's values name, and those values that are its decoder's."""
    outer = values
    if unwrap := WRAPPERS.get(str(values.get("model_type"))):
        values = unwrap(values)
    family = _look_up(BY_MODEL_TYPE, values.get("model_type"))
    for given in (outer, values):
        if given.get("is_causal") is False:
            raise UnsupportedModelError("its attention is not causal")
        if given.get("per_layer_config") and not hasattr(family.config, "per_layer_config"):
            raise UnsupportedModelError("its layers have configs of their own (per_layer_config)")
    values = {**family.defaults.get(values["model_type"], {}), **values}
    values = {**values, **{own: values[k] for k, own in family.aliases.items() if k in values}}
    if values.get("rope_theta", 0) is None:  # It is then in rope_parameters, or is the default.
        values = {name: value for name, value in values.items() if name != "rope_theta"}
    return family, values


def tiny_config(variant: str) -> tuple[AnyFamily, DecoderConfig]:
    """The family that has this variant in its `tiny`, and the variant's config."""
    family = next(family for family in FAMILIES if variant in family.tiny)
    return family, msgspec.convert(family.tiny_values(variant), family.config)


def _open_folder(folder: Path) -> tuple[AnyFamily, ConfigValues, StoredCheckpoint]:
    checkpoint = open_folder(folder)
    family, values = find_family(checkpoint.config_values)
    checkpoint.rename(family.renames)
    return family, values, checkpoint


def _open_gguf(
    path: Path, head_file: Path | None = None
) -> tuple[AnyFamily, ConfigValues, StoredCheckpoint]:
    header = read_header(path)
    if head_file:
        header = replace(header, tensors=header.tensors | read_header(head_file).tensors)
    if is_mmproj(header):
        raise FatalError(f"{path} is an mmproj file; name it in --mmproj, and its model in --model")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        hint = "; name its base model in --model, and this file in --lora" * (kind == "adapter")
        raise FatalError(f"{path} is not a whole model: its general.type is {kind!r}{hint}")
    architecture = header.metadata.get("general.architecture")
    has_experts = bool(header.metadata.get(f"{architecture}.expert_count"))
    # Mixtral's files name Llama's architecture, and only their experts tell them apart. The family
    # that agrees with the file about having experts is sorted last, so it wins in the dict.
    mapped = [(family, family.gguf) for family in FAMILIES if family.gguf]
    mapped.sort(key=lambda pair: ("expert_count" in pair[1].keys.values()) == has_experts)
    family, mapping = _look_up({pair[1].architecture: pair for pair in mapped}, architecture)
    checkpoint = GgufCheckpoint(path, header, mapping)
    return family, checkpoint.config_values, checkpoint


def _look_up(table: dict[str, T], name: Any) -> T:
    if str(name) not in table:
        raise UnsupportedModelError(f"unknown architecture {name!r}; known: {', '.join(table)}")
    return table[name]
