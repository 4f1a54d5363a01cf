"""JSON on the wire: reading request bodies, and writing replies."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any, TypeVar

import flask
import msgspec

from llama_serve.api.core.caller import Caller
from llama_serve.api.http.compression import decompress
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.image_fields import map_images, take_images
from llama_serve.api.http.large_bodies import MAX_TEXT_BYTES
from llama_serve.api.http.waitress import current_client
from llama_serve.config.limits import MAX_IMAGE_BYTES
from llama_serve.encoding import decode_text
from llama_serve.errors import InputError, first_line
from llama_serve.text.chat.messages import map_strings

MAX_DEPTH = 128  # so that nothing which walks a request by recursion can run out of stack
MAX_NODES = 500_000  # arrays, objects and keys
MAX_LENIENT_COMMAS = 100_000  # Python's parser is slow, and holds the GIL.
# In a large body, an image whose string is shorter or longer than these counts as text.
LONG_STRING_BYTES, MAX_STRING_BYTES = 4096, 2 * MAX_IMAGE_BYTES
JSON_TYPE = "application/json; charset=utf-8"

Json = dict[str, Any]
_Body = TypeVar("_Body")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_NODE_MARKS = b"[{:"
_DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord(":"): 0, ord("}"): -1, ord("]"): -1}
_PLAIN_BYTES = bytes(byte for byte in range(256) if byte not in (*b'"', *_DEPTH_STEPS))
# In JSON no closing quote is followed by what starts base64 or a URL, so this one opens a string.
_OPENING_QUOTE = re.compile(rb'(?<!\\)"[\w+/\\]')


class TooMuchTextError(ApiError):
    def __init__(self) -> None:
        super().__init__(
            413,
            f"The body is too large; apart from images of up to {MAX_IMAGE_BYTES // 2**20} MiB "
            f"each, the limit is {MAX_TEXT_BYTES // 2**20} MiB",
        )


def read_body() -> Json:
    """The request's JSON object, whatever its Content-Type says. A null counts as left out.

    Routing and the view share it, so it is parsed once and must not be changed.
    """
    if "body" not in flask.g:
        flask.g.body = _read_body()
    body: Json = flask.g.body
    return body


def _read_body() -> Json:
    request = flask.request
    encoding = request.headers.get("Content-Encoding", "")
    body = parse_body(decompress(request.get_data(cache=False), encoding, claim_room))
    return {name: value for name, value in body.items() if value is not None}


def claim_room(num_bytes: int) -> None:
    """Claim this much of the room for large bodies, for the current request. Raises 429 or 503."""
    owner = flask.g.get("caller", Caller()).owner
    flask.current_app.extensions["room"].grant(current_client().claim, owner, num_bytes)


def parse_body(data: bytes) -> Json:
    """Parse the current request's JSON object, within the limits on its size and shape.

    Checking and parsing hold the GIL. So a large body is parsed with stand-ins for its images, and
    then each image is decoded alone.
    """
    if len(data) <= MAX_TEXT_BYTES:
        return _parse_object(data)
    claim_room(len(data))
    prefix = secrets.token_hex(8)
    spans = {f"{prefix}{span.start}": span for span in _long_strings(data)}
    images = set(take_images(_parse_without(data, spans))[1])
    spans = {stand_in: span for stand_in, span in spans.items() if stand_in in images}

    def restore(image: str) -> str:
        if not (span := spans.get(image)):
            return image
        with _as_input_error():
            image = msgspec.json.decode(memoryview(data)[span], type=str)
        if not image.isascii():  # One wide character would make it take four times its claim.
            raise TooMuchTextError
        return image

    return map_images(_parse_without(data, spans), restore)


def _long_strings(data: bytes) -> Iterator[slice]:
    """The long strings that may be images, with their quotes. Most bytes are not looked at."""
    end = 0
    while (end := data.find(b'"', (middle := end + LONG_STRING_BYTES))) > 0:
        start = data.rfind(b'"', 0, middle)
        is_whole = _OPENING_QUOTE.match(data, start) and not data.endswith(b"\\", 0, end)
        if is_whole and LONG_STRING_BYTES < end - start <= MAX_STRING_BYTES:
            yield slice(start, end + 1)


def _parse_without(data: bytes, spans: dict[str, slice]) -> Json:
    """Parse `data` with each span replaced by its key, as a string."""
    if len(data) - sum(span.stop - span.start for span in spans.values()) > MAX_TEXT_BYTES:
        raise TooMuchTextError
    pieces, position = [], 0
    for stand_in, span in spans.items():
        pieces += [data[position : span.start], encode(stand_in)]
        position = span.stop
    return _parse_object(b"".join([*pieces, data[position:]]))


def _parse_object(data: bytes) -> Json:
    with _as_input_error():
        data = as_utf8(data)
        check_shape(data)
        body = parse_json(data)
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    return body


@contextlib.contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(f"the body is not valid JSON: {first_line(error)}") from None


def as_utf8(data: bytes) -> bytes:
    """Re-encode as plain UTF-8. Windows PowerShell writes UTF-16, or a byte order mark."""
    if data.isascii() and json.detect_encoding(data) == "utf-8":
        return data
    return decode_text(data, "surrogatepass").encode(errors="surrogatepass")


def check_shape(data: bytes) -> None:
    """Refuse JSON, in UTF-8, that would do harm merely by being parsed.

    A 16 MiB body can hold 5 million `[],`, and parsing holds the GIL, which stalls every stream.
    Parsers also recurse, and a thread keeps all the stack that it has ever touched.
    """
    if sum(map(data.count, _NODE_MARKS)) <= MAX_DEPTH:
        return
    # A parser stops at a bracket that closes nothing, so it reads at most two marks for each node.
    outline = bytes(islice(_marks_outside_strings(data), 2 * MAX_NODES + 1))
    if sum(map(outline.count, _NODE_MARKS)) > MAX_NODES:
        raise InputError(
            f"the body has too many arrays, objects and keys; the limit is {MAX_NODES}"
        )
    if max(accumulate(map(_DEPTH_STEPS.__getitem__, outline), initial=0)) > MAX_DEPTH:
        # After an unescaped quote, the brackets inside strings are the ones that were counted.
        raise InputError(
            "the body is nested too deeply, or a string in it holds a quote that is not escaped; "
            f"the limit is {MAX_DEPTH} levels"
        )


def _marks_outside_strings(data: bytes) -> Iterator[int]:
    """The brackets and colons outside strings. With escapes gone, every other quote opens one."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _PLAIN_BYTES).replace(b'""', b"")
    return chain.from_iterable(marks.split(b'"')[::2])


def parse_json(data: bytes, parse_constant: Callable[[str], object] = float) -> Any:
    """Parse UTF-8, or raise ValueError. `parse_constant` reads NaN and the infinities."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        if data.count(b",") > MAX_LENIENT_COMMAS:
            limit = f"past {MAX_LENIENT_COMMAS} commas it must be strict"
            raise ValueError(f"{error}; {limit}") from None
    # Python's parser lets NaN through, for validation to name its field. It also takes half of a
    # surrogate pair, which editors send when they cut text inside an emoji.
    value = json.loads(data, parse_constant=parse_constant)
    return map_strings(value, partial(_LONE_SURROGATE.sub, "\ufffd"))


def validate(body: Json, kind: type[_Body]) -> _Body:
    """Convert a body to `kind`, dropping unknown fields. An InputError names the bad field."""
    try:
        return msgspec.convert(body, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).rpartition(" - at `$.")
        raise InputError(f"{field.rstrip('`')}: {problem}" if problem else field) from None


def encode(value: object) -> bytes:
    """Compact JSON in ASCII, since some clients guess Latin-1 or split lines at U+2028."""
    data = msgspec.json.encode(value)
    if data.isascii():
        return data
    return json.dumps(json.loads(data), separators=(",", ":")).encode()


def json_response(value: object, status: int = 200) -> flask.Response:
    return flask.Response(encode(value), status, content_type=JSON_TYPE)
