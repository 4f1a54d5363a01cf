"""Streams of JSON events on the wire: server-sent events, and one object to a line."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import flask

from llama_serve.api.http.body import Json, encode
from llama_serve.api.http.errors import ApiError, as_api_error

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True)
class Framing:
    mimetype: str
    prefix: bytes  # of an event's JSON
    end: bytes  # of a frame
    names_events: bool = False  # Each frame starts with an `event:` line that repeats its `type`.

    def frame(self, event: Json) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if self.names_events else b""
        return name + self.prefix + encode(event) + self.end

    def respond(
        self,
        events: Iterable[Json],
        error_event: Callable[[ApiError], Json] = attrgetter("body"),
        last_frame: bytes = b"",
    ) -> flask.Response:
        """Stream `events` and then `last_frame`. A failure ends the stream with its error event."""
        meter = flask.g.get("meter")

        def frames() -> Iterator[bytes]:
            try:
                yield from map(self.frame, events)
                yield last_frame
            except Exception as error:
                if meter:
                    meter.break_off(error)
                yield self.frame(error_event(as_api_error(error)))

        return flask.Response(frames(), headers=STREAM_HEADERS, mimetype=self.mimetype)

    def split(self, pieces: Iterable[bytes]) -> Iterator[list[bytes]]:
        """For each piece of a stream, the frames that it completes, without their `end`.

        The last list holds whatever follows the last `end`.
        """
        held, edge = (
            bytearray(),
            b"",
        )  # Only the edge, which may be part of an `end`, is read again.
        for piece in pieces:
            *frames, rest = (edge + piece).replace(b"\r", b"").split(self.end)
            if frames:
                frames[0], held = bytes(held) + frames[0], bytearray()
            held += rest[: -len(self.end)]
            edge = rest[-len(self.end) :]
            yield frames
        if rest := (bytes(held) + edge).rstrip():
            yield [rest]

    def parse(self, frame: bytes) -> tuple[bytes, bytes]:
        """Returns a frame's other lines, such as `event:` and comments, and its data."""
        tag, lines = self.prefix.rstrip(), frame.splitlines()
        others = (line + b"\n" for line in lines if line and not line.startswith(tag))
        data = (line.removeprefix(tag) for line in lines if line.startswith(tag))
        return b"".join(others), b"\n".join(data).strip()


SSE = Framing("text/event-stream", b"data: ", b"\n\n")
NAMED_SSE = Framing("text/event-stream", b"data: ", b"\n\n", names_events=True)
JSON_LINES = Framing("application/x-ndjson", b"", b"\n")
