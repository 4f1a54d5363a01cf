"""Picks a model, its mmproj file and its MTP head from among GGUF files, by their names."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from llama_serve.files.gguf_header import PART, parts_of

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
# Vision projectors, calibration data and drafters, which lie beside a model.
COMPANIONS = re.compile("mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")
# The words of a file's name that do not tell one model from another.
_FORM = re.compile(r"mmproj|model|ud|i1|(i?q|tq|b?f|fp|mxfp|nvfp)\d\w*")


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


def is_mmproj_name(file: Path) -> bool:
    return file.suffix == ".gguf" and "mmproj" in file.name


def pick_mmproj(files: Iterable[Path], model: Path) -> Path | None:
    """Choose from a repository's files: in the folder nearest the model, the nearest in bits."""

    def distance(file: Path) -> tuple[int, bool, int]:
        bits = abs(_count_bits(file) - _count_bits(model))
        return -len(file.parts), not _words_of(file) <= _words_of(model), bits

    above = (file for file in files if is_mmproj_name(file) and file.parent in model.parents)
    return min(sorted(above), key=distance, default=None)


def pick_own_mmproj(files: Sequence[Path], model: Path) -> Path | None:
    """Choose from a local folder's files."""
    return pick_mmproj(_keep_own(files, model), model)


def is_mtp_name(file: Path) -> bool:
    return file.suffix == ".gguf" and file.name.startswith("mtp-")


def pick_own_mtp(files: Sequence[Path], model: Path) -> Path | None:
    """Choose a model's MTP head from a local folder's files: the nearest in bits."""
    heads = sorted(filter(is_mtp_name, _keep_own(files, model)))
    return min(heads, key=lambda file: abs(_count_bits(file) - _count_bits(model)), default=None)


def _keep_own(files: Sequence[Path], model: Path) -> list[Path]:
    """Leave out the files whose names allow that they are another model's."""
    own = _words_of(model)
    others = [words for words in map(_words_of, models_among(files)) if words != own]

    def is_own(words: set[str]) -> bool:
        return words == own or (words < own and not any(words <= other for other in others))

    return [file for file in files if is_own(_words_of(file))]


def _words_of(file: Path) -> set[str]:
    words = re.split("[-.]", name_of(file).lower().removeprefix("mtp-"))
    return {word for word in words if not _FORM.fullmatch(word)}


def _count_bits(file: Path) -> int:
    return int(match[0]) if (match := re.search("[0-9]+", quant_of(file))) else 0


def name_of(model: Path) -> str:
    return PART.sub("", model.name).removesuffix(".gguf")


def quant_of(model: Path) -> str:
    return re.split("[-.]", name_of(model))[-1]
