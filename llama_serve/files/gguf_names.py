"""Picks a model from among GGUF files by their names, as llama.cpp does."""

import re
from collections.abc import Iterable
from pathlib import Path

from llama_serve.files.gguf_header import PART, parts_of

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
# Vision projectors, calibration data and drafters, which lie beside a model.
COMPANIONS = re.compile("mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")


def models_among(files: Iterable[Path]) -> list[Path]:
    """The first part of each."""
    wanted = (file for file in files if file.suffix == ".gguf" and not COMPANIONS.search(file.name))
    return sorted({parts_of(file)[0] for file in wanted})


def pick(models: list[Path], quant: str | None) -> Path | None:
    for tag in [quant] if quant else DEFAULT_QUANTS:
        whole_word = re.compile(rf"(^|[-./]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
        if match := next((model for model in models if whole_word.search(model.as_posix())), None):
            return match
    return models[0] if models and not quant else None


def name_of(model: Path) -> str:
    return PART.sub("", model.name).removesuffix(".gguf")


def quant_of(model: Path) -> str:
    return re.split("[-.]", name_of(model))[-1]
