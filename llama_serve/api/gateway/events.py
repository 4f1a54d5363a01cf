"""Replies in any dialect, as a gateway must read them: frames, endings and the model's name."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from llama_serve.api.dialects.anthropic import routes as anthropic
from llama_serve.api.dialects.ollama import routes as ollama
from llama_serve.api.http.body import Json, encode
from llama_serve.api.http.errors import ApiError

_LAST_TYPES = (
    *("error", "message_delta", "message_stop"),
    *("response.completed", "response.incomplete", "response.failed"),
)


def split_frames(pieces: Iterable[bytes], end: bytes) -> Iterator[list[bytes]]:
    """For each piece of a stream, the frames that it completes, without their `end`."""
    held, edge = bytearray(), b""  # Only the edge, which may be part of an `end`, is read again.
    for piece in pieces:
        *frames, rest = (edge + piece).replace(b"\r", b"").split(end)
        if frames:
            frames[0], held = bytes(held) + frames[0], bytearray()
        held += rest[: -len(end)]
        edge = rest[-len(end) :]
        yield frames
    rest = bytes(held) + edge
    if parse_frame(rest)[1] or is_done(rest):  # whole, though nothing closed it
        yield [rest.rstrip()]


def parse_frame(frame: bytes) -> tuple[bytes, Json]:
    """What stands before the frame's JSON object, such as "data: ", and that object or {}."""
    head, brace, tail = frame.partition(b"{")
    event = parse_json(brace + tail)
    return head, event if isinstance(event, dict) else {}


def parse_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def part(holder: Json, name: str) -> Json:
    """An upstream may send anything, so what is not an object counts as an empty one."""
    value = holder.get(name)
    return value if isinstance(value, dict) else {}


def choices(event: Json) -> list[Json]:
    listed = event.get("choices")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def is_done(frame: bytes) -> bool:
    return frame.rstrip().endswith(b"[DONE]")


def is_ending(event: Json) -> bool:
    """Whether a client may take this event for the end of a reply."""
    return bool(
        event.get("stop")
        or event.get("done")
        or event.get("error")
        or event.get("type") in _LAST_TYPES
        or any(choice.get("finish_reason") for choice in choices(event))
    )


def rename(event: Json, name: str) -> None:
    """Put our name for the model in place of the upstream's."""
    for holder in (event, part(event, "message"), part(event, "response")):
        if "model" in holder:
            holder["model"] = name


def failure_frame(route: str, error: ApiError, last_event: Json, response: Json) -> bytes:
    """How the route's dialect ends a stream that breaks off. `response` is as last described."""
    if route.startswith("/api/"):
        return ollama.error_response(error).get_data() + b"\n"
    if route == "/v1/messages":
        return b"event: error\ndata: %b\n\n" % anthropic.error_response(error).get_data()
    if route == "/v1/responses":
        number = last_event.get("sequence_number")
        cause = {"code": "server_error", "message": str(error)}
        event = {
            "type": "response.failed",
            "sequence_number": number + 1 if isinstance(number, int) else 0,
            "response": response | {"status": "failed", "error": cause},
        }
        return b"event: response.failed\ndata: %b\n\n" % encode(event)
    return b"data: %b\n\n" % encode(error.body)
