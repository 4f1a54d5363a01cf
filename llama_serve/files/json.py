"""Reads the JSON files in a model's folder."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from llama_serve.errors import FatalError, first_line

T = TypeVar("T")


def read_json(path: Path, shape: type[T], default: T | None = None) -> T:
    """`default` stands for a missing file."""
    try:
        if default is not None and not path.exists():
            return default
        # Python's parser takes a BOM, and the NaN and Infinity that transformers writes.
        return msgspec.convert(json.loads(path.read_bytes()), shape, str_keys=True)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FatalError(f"cannot read {path}: {first_line(error)}") from None
