"""Decodes a request body's Content-Encoding, without ever holding more than the body limit."""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Protocol

from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.large_bodies import MAX_BODY_BYTES, MAX_TEXT_BYTES
from llama_serve.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_FRAMES = 64  # Clients send one.
PIECE_BYTES = 2**20  # of input at a time, since a decoder copies its output under the GIL


class _Decoder(Protocol):
    """Decodes one gzip member or zstd frame."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


_GZIP = partial(zlib.decompressobj, wbits=zlib.MAX_WBITS + 16)  # 16 selects gzip's header
_DECODERS: dict[str, Callable[[], _Decoder]] = {
    "gzip": _GZIP,
    "x-gzip": _GZIP,
    "zstd": zstd.ZstdDecompressor,
}


def decompress(data: bytes, content_encoding: str, claim_room: Callable[[int], None]) -> bytes:
    """Decode a body. `claim_room` is told the most that it may take, before it becomes large."""
    encoding = content_encoding.strip().lower()
    if encoding in ("", "identity", "utf-8", "utf8"):  # Some clients put the charset here.
        return data
    if encoding not in _DECODERS:
        problem = f"{encoding[:80]!r} is not supported; use gzip, zstd or none"
        raise ApiError(415, f"Content-Encoding: {problem}")
    try:
        if (expanded := _expand(data, _DECODERS[encoding], MAX_TEXT_BYTES)) is None:
            claim_room(MAX_BODY_BYTES)
            expanded = _expand(data, _DECODERS[encoding], MAX_BODY_BYTES)
    except (zlib.error, zstd.ZstdError, EOFError) as error:
        raise InputError(f"Content-Encoding: the body is not valid {encoding}: {error}") from None
    if expanded is None:
        limit = f"the limit is {MAX_BODY_BYTES // 2**20} MiB"
        raise ApiError(413, f"The body is too large once it is decompressed; {limit}")
    return expanded


def _expand(data: bytes, new_decoder: Callable[[], _Decoder], room: int) -> bytes | None:
    """The contents of all the frames, or None if they take more than `room` bytes."""
    pieces, position = [], 0
    for _ in range(MAX_FRAMES):
        decoder = new_decoder()
        while not decoder.eof:
            if not (piece := data[position : position + PIECE_BYTES]):
                raise EOFError("it is cut short")
            pieces.append(decoder.decompress(piece, room + 1))
            position += len(piece) - len(decoder.unused_data)
            if (room := room - len(pieces[-1])) < 0:
                return None
        if position == len(data):
            return b"".join(pieces)
    raise InputError(f"Content-Encoding: the body has too many frames; the limit is {MAX_FRAMES}")
