"""Reads the JSON files in a model's folder."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from llama_serve.encoding import read_text
from llama_serve.errors import FatalError, first_line

T = TypeVar("T")


def read_json(path: Path, shape: type[T], default: T | None = None) -> T:
    """Parse a JSON file and validate it as `shape`. Return `default` if the file is missing."""
    try:
        if default is not None and not path.exists():
            return default
        # Unlike msgspec's parser, Python's takes the NaN and Infinity that transformers writes.
        return msgspec.convert(json.loads(read_text(path, "surrogatepass")), shape, str_keys=True)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FatalError(f"cannot read {path}: {first_line(error)}") from None
