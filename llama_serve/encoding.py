"""Turns the bytes of a text file or a request body into text."""

import json
from pathlib import Path


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, dropping a byte order mark, as Windows tools write one.

    `errors` is that of `bytes.decode`. Line endings stay as they are.
    """
    return data.decode(json.detect_encoding(data), errors)


def read_text(path: Path, errors: str = "strict") -> str:
    """Return a file's text. Raises OSError, or UnicodeError, which is a ValueError."""
    return decode_text(path.read_bytes(), errors)
