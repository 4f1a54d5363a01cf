"""Bytes on the wire: JSON request bodies in, JSON replies and server-sent events out."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import flask
import msgspec

from llama_serve.api.errors import as_api_error
from llama_serve.errors import InputError, first_line

Json = dict[str, Any]
_Body = TypeVar("_Body")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_body() -> Json:
    """The request's JSON object, whatever its Content-Type says. A null counts as left out."""
    try:
        body = _parse(flask.request.get_data())
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {first_line(error)}") from None
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    return {name: value for name, value in body.items() if value is not None}


def _parse(data: bytes) -> object:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # Python's parser lets NaN through, for validation to name its field. It also takes half
        # of a surrogate pair, which editors send when they cut text inside an emoji.
        text = json.dumps(json.loads(data), ensure_ascii=False)
        return json.loads(_LONE_SURROGATE.sub("\ufffd", text))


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
    """Stream events, then `end`. A failure on the way becomes a last event, in place of `end`."""

    def frames() -> Iterator[bytes]:
        try:
            for event in events:
                yield b"data: %b\n\n" % encode(event)
            yield end
        except Exception as error:
            yield b"data: %b\n\n" % encode(as_api_error(error).body)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return flask.Response(frames(), headers=headers, mimetype="text/event-stream")
