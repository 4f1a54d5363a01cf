"""Bytes on the wire: JSON request bodies in, JSON replies and streams of events out."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, islice
from operator import attrgetter
from typing import Any, TypeVar

import flask
import msgspec

from llama_serve.api.http.errors import ApiError, as_api_error
from llama_serve.errors import InputError, first_line
from llama_serve.text.chat.messages import map_strings

MAX_DEPTH = 128  # so that nothing which walks a request by recursion can run out of stack
MAX_NODES = 500_000  # arrays, objects and keys
MAX_LENIENT_COMMAS = 100_000  # Python's parser is slow, and no other thread runs beside it.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

Json = dict[str, Any]
Failure = Callable[[ApiError], Json]  # words the last event of a stream that breaks off
_Body = TypeVar("_Body")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_NODE_MARKS = b"[{:"
_DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord(":"): 0, ord("}"): -1, ord("]"): -1}
_PLAIN_BYTES = bytes(byte for byte in range(256) if byte not in (*b'"', *_DEPTH_STEPS))
_JSON_LINES = "application/x-ndjson"


def read_body() -> Json:
    """The request's JSON object, whatever its Content-Type says. A null counts as left out.

    Routing and the view share it, so it is parsed once and must not be changed.
    """
    if "body" not in flask.g:
        flask.g.body = _read_body()
    body: Json = flask.g.body
    return body


def _read_body() -> Json:
    data = _as_utf8(flask.request.get_data())
    check_shape(data)
    try:
        body = _parse(data)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {first_line(error)}") from None
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    return {name: value for name, value in body.items() if value is not None}


def _as_utf8(data: bytes) -> bytes:
    """Windows PowerShell writes its files in UTF-16, or with a byte order mark."""
    encoding = json.detect_encoding(data)
    if encoding.startswith("utf-8"):
        return data.removeprefix(codecs.BOM_UTF8)
    return data.decode(encoding, "replace").encode()


def check_shape(data: bytes) -> None:
    """Refuse JSON, in UTF-8, that would do harm merely by being parsed.

    Three bytes make a list, and no other thread runs while millions of them are parsed. Parsers
    recurse, and a thread keeps for life all the stack that it has ever touched.
    """
    if sum(map(data.count, _NODE_MARKS)) <= MAX_DEPTH:
        return
    # A parser stops at an end that closes nothing, so a longer outline has too many nodes.
    outline = bytes(islice(_marks_outside_strings(data), 2 * MAX_NODES + 1))
    if sum(map(outline.count, _NODE_MARKS)) > MAX_NODES:
        raise InputError(
            f"the body has too many arrays, objects and keys; the limit is {MAX_NODES}"
        )
    if max(accumulate(map(_DEPTH_STEPS.__getitem__, outline), initial=0)) > MAX_DEPTH:
        # After such a quote, the brackets in strings are the ones that count.
        raise InputError(
            "the body is nested too deeply, or a string in it holds a quote that is not escaped; "
            f"the limit is {MAX_DEPTH} levels"
        )


def _marks_outside_strings(data: bytes) -> Iterator[int]:
    """Without escapes, every other quote opens a string."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _PLAIN_BYTES).replace(b'""', b"")
    return chain.from_iterable(marks.split(b'"')[::2])


def _parse(data: bytes) -> object:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        if data.count(b",") > MAX_LENIENT_COMMAS:
            limit = f"past {MAX_LENIENT_COMMAS} commas it must be strict"
            raise ValueError(f"{error}; {limit}") from None
    # Python's parser lets NaN through, for validation to name its field. It also takes half of a
    # surrogate pair, which editors send when they cut text inside an emoji.
    text = data.decode("utf-8", "surrogatepass")
    return map_strings(json.loads(text), partial(_LONE_SURROGATE.sub, "\ufffd"))


def validate(body: Json, kind: type[_Body]) -> _Body:
    """Unknown fields are dropped."""
    try:
        return msgspec.convert(body, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).rpartition(" - at `$.")
        raise InputError(f"{field.rstrip('`')}: {problem}" if problem else field) from None


def encode(value: object) -> bytes:
    """Compact, and ASCII: clients guess Latin-1, or split lines at U+2028."""
    data = msgspec.json.encode(value)
    if data.isascii():
        return data
    return json.dumps(msgspec.json.decode(data), separators=(",", ":")).encode()


def json_response(value: object, status: int = 200) -> flask.Response:
    return flask.Response(encode(value), status, content_type="application/json; charset=utf-8")


def event_response(events: Iterable[Json], end: bytes = b"") -> flask.Response:
    """Stream server-sent events, then `end` unless there was a failure."""
    return _stream(events, lambda event: b"data: %b\n\n" % encode(event), attrgetter("body"), end)


def named_event_response(events: Iterable[Json], failure: Failure) -> flask.Response:
    """Stream server-sent events, each under the name of its `type`."""

    def frame(event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))

    return _stream(events, frame, failure)


def line_response(events: Iterable[Json], failure: Failure) -> flask.Response:
    """Stream one JSON object to a line."""
    return _stream(events, lambda event: encode(event) + b"\n", failure, b"", _JSON_LINES)


def _stream(
    events: Iterable[Json],
    frame: Callable[[Json], bytes],
    failure: Failure,
    end: bytes = b"",
    mimetype: str = "text/event-stream",
) -> flask.Response:
    def frames() -> Iterator[bytes]:
        try:
            yield from map(frame, events)
            yield end
        except Exception as error:
            yield frame(failure(as_api_error(error)))

    return flask.Response(frames(), headers=STREAM_HEADERS, mimetype=mimetype)
