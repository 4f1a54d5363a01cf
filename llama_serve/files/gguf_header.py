"""Reads a GGUF file's header, without torch: its metadata, and where its tensors lie.

The gguf package's own reader makes arrays for every string, and takes seconds over a vocabulary.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_serve.errors import FatalError

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")  # as llama-gguf-split names them
VERSIONS = (2, 3)
MAX_DIMENSIONS = 8  # ggml has four
# Types of metadata by their numbers, as `struct` spells them.
NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
STRING, ARRAY = 8, 9


class ShortHeaderError(FatalError):
    """The file ends within its header."""


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    num_bytes: int
    type: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def parts_of(path: Path) -> list[Path]:
    """All the files of a model, in order, from the name of any one."""
    match = PART.search(path.name)
    if not match or not int(match[2]):
        return [path]
    names = (f"-{part:05}-of-{match[2]}" for part in range(1, int(match[2]) + 1))
    return [path.with_name(PART.sub(name, path.name)) for name in names]


def read_header(path: Path) -> Header:
    """Of a whole model: the metadata of its first part, and the tensors of all."""
    parts = [_read_part(part) for part in parts_of(path)]
    metadata = parts[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise FatalError(
            f"{path} is part of a model in {count} file(s), but its name does not say so; "
            "parts are named like model-00001-of-00003.gguf"
        )
    return Header(metadata, {name: t for part in parts for name, t in part.tensors.items()})


def read_opening(path: Path) -> dict[str, Any]:
    """The metadata before the tokenizer's, which is nearly all of a header and slow to parse."""
    return _read_part(path, until="tokenizer.").metadata


def read_beginning(path: Path) -> Header:
    """Read the header of one file, of which `path` may hold only the first bytes."""
    return _read_part(path, is_whole=False)


def _read_part(path: Path, until: str = "", is_whole: bool = True) -> Header:
    try:
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                raise FatalError(f"{path} is not a GGUF file{_guess(magic)}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header, size = _Parser(path, data).header(until), len(data)
    except FileNotFoundError:
        raise FatalError(f"{path} is missing") from None
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, OverflowError, RecursionError):
        raise ShortHeaderError(
            f"{path} is truncated or damaged: its header is incomplete"
        ) from None
    end = max((tensor.start + tensor.num_bytes for tensor in header.tensors.values()), default=0)
    if is_whole and end > size:
        raise FatalError(f"{path} is truncated: it has {size} of {end} bytes")
    return header


def _guess(magic: bytes) -> str:
    if magic in (b"lmgg", b"fmgg", b"tjgg"):
        return ": it has the older GGML format; get a newer copy"
    return {b"": ": it is empty", b"vers": ": it may be a Git LFS pointer"}.get(magic, "")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = 4  # past the magic

    def header(self, until: str) -> Header:
        (version,) = self._numbers("I")
        if version and not version & 0xFFFF:
            raise FatalError(f"{self._path} is big-endian; only little-endian GGUF files load")
        if version not in VERSIONS:
            raise FatalError(f"{self._path} has GGUF version {version}; only 2 and 3 load")
        num_tensors, num_keys = self._numbers("Q", 2)
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = self._string()
            if until and key.startswith(until):
                return Header(metadata, {})
            metadata[key] = self._values(*self._numbers("I"))[0]
        entries = [self._tensor_entry() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise FatalError(f"{self._path} is damaged: its alignment is {alignment!r}")
        self._at += -self._at % alignment
        return Header(metadata, {name: self._place(name, *entry) for name, *entry in entries})

    def _tensor_entry(self) -> tuple[Any, ...]:
        """Its name, shape, type and offset."""
        name = self._string()
        shape = self._numbers("Q", *self._numbers("I"))[::-1]
        return name, shape, *self._numbers("I"), *self._numbers("Q")

    def _place(self, name: str, shape: tuple[int, ...], number: int, offset: int) -> StoredTensor:
        import gguf  # Slow to import, and often not needed.

        try:
            type = gguf.GGMLQuantizationType(number)
        except ValueError:
            raise FatalError(f"{self._path}: {name} has the unknown type {number}") from None
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[type]
        if not 1 <= len(shape) <= MAX_DIMENSIONS:
            raise FatalError(f"{self._path} is damaged: {name} has {len(shape)} dimensions")
        if shape[-1] % block_size:
            raise FatalError(f"{self._path} is damaged: {name} is {type.name} {list(shape)}")
        num_bytes = math.prod(shape) // block_size * block_bytes
        return StoredTensor(self._path, self._at + offset, num_bytes, type.name, shape)

    def _values(self, type: int, count: int = 1) -> list[Any]:
        if type == STRING:
            return [self._string() for _ in range(count)]
        if type == ARRAY:
            return [self._values(*self._numbers("I"), *self._numbers("Q")) for _ in range(count)]
        if type not in NUMBERS:
            raise FatalError(f"{self._path} is damaged: its metadata has the unknown type {type}")
        return list(self._numbers(NUMBERS[type], count))

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack_from(self._data, self._at)
        self._at += layout.size
        return numbers

    def _string(self) -> str:
        start = self._at + 8
        self._at = start + struct.unpack_from("<Q", self._data, self._at)[0]
        if self._at > len(self._data):
            raise struct.error
        return self._data[start : self._at].decode(errors="replace")
