"""One upstream's answer, turned into the client's reply or into an error that names the cause."""

import time
from collections.abc import Iterator
from http.client import HTTPResponse
from typing import Any

import msgspec

from llama_serve.api.dialects.base import EventInfo, Streaming, find, join_texts
from llama_serve.api.gateway.counts import COUNTS_FRAME, COUNTS_HEADER, parse_counts
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, pieces
from llama_serve.api.gateway.request import UpstreamRequest
from llama_serve.api.gateway.translation import NativeReply
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.gateway.usage import UsageEstimate
from llama_serve.api.http.body import Json, as_utf8, encode, parse_json
from llama_serve.api.http.errors import ApiError

MAX_QUOTE_LENGTH = 500
# Until a stream's first event, all is held back, so that an empty stream can still get 502. After
# this long a comment goes through, as it keeps the client's connection alive during a long prefill.
HOLD_COMMENTS_S = 1
MAX_HELD_BYTES = 2**20  # before the first event


class UpstreamError(ApiError):
    """This upstream cannot serve the request. Another may, if the client has had nothing yet."""

    def __init__(self, status: int, upstream: Upstream, what: str) -> None:
        super().__init__(status, f"The upstream {upstream} {what}")


class NoRouteError(UpstreamError):
    def __init__(self, upstream: Upstream, route: str) -> None:
        advice = "check its URL, or if it speaks only OpenAI's API, set the client to use that"
        super().__init__(501, upstream, f"has no route {route}; {advice}")


class Reply:
    """An answer with any status. Reading it raises if the client is to get an error instead."""

    def __init__(
        self, response: HTTPResponse, sent: UpstreamRequest, model_name: str, usage: UsageEstimate
    ) -> None:
        self.status = response.status
        # The request decides this, since simple servers send a wrong Content-Type, or none.
        is_stream = sent.num_streamed is not None and self.status == 200
        self.streaming = sent.spec.streaming if sent.spec and is_stream else None
        self.has_begun = False  # The client has had a byte, so no other upstream can take over.
        self.is_over = False  # The upstream has nothing more to say, though it may not hang up.
        self.ending = b""  # all that `read` has held back
        self._response, self._sent, self._usage = response, sent, usage
        self._upstream, self._model_name = sent.upstream, model_name
        self._native = NativeReply(model_name) if sent.is_translated else None
        self._opened_at = time.monotonic()
        self._has_events = False  # of the route's dialect
        self._is_closing = False  # The client may take what is held back for the end.
        self._is_whole = False  # The stream has had its dialect's real end.
        self._finished: set[int] = set()  # the indexes of the replies that have ended
        self._last_event: Json = {}
        self._last_envelope: Json = {}

    def read(self) -> Iterator[bytes]:
        """After each piece of the body, yield what the client may have at once, if anything."""
        if self.streaming:
            yield from self._read_stream(self.streaming)
            return
        body = bytearray()
        for piece in pieces(self._response):
            body += piece
            yield b""
        self.ending = self._rewrite_whole(bytes(body))

    def error_frame(self, error: ApiError) -> bytes:
        assert self.streaming
        event = self.streaming.error_event(error, self._last_event, self._last_envelope)
        return self.streaming.framing.frame(event)

    def _rewrite_whole(self, body: bytes) -> bytes:
        if self.status != 200:
            self._usage.restart()
            if error := refusal(self._upstream, self._sent.route, self.status, body):
                raise error
            return body
        self._usage.take_counts(parse_counts(self._response.headers.get(COUNTS_HEADER, "")))
        if not isinstance(reply := _parse(body), dict | list):
            raise UpstreamError(502, self._upstream, "did not answer with JSON; check its URL")
        items = reply if isinstance(reply, list) else [reply]
        if spec := self._sent.spec:
            is_own = (isinstance(item, dict) and item.keys() & spec.reply_fields for item in items)
            if not all(is_own) or (spec.streaming and not items):  # Only a ranking may be empty.
                raise self._no_reply(message_of(body))
        for item in items:
            if isinstance(item, dict):
                self._take(item)
        items = [self._sent.restore(item) for item in items]
        if isinstance(reply, list):
            return encode(items)
        if (self._native or self._sent.tgi_opening is not None) and not find(reply, "choices"):
            raise self._no_reply(message_of(body))  # Translated, it would pass for an empty text.
        if self._native:
            return encode(self._native.final(reply, self._usage.counts))
        if (opening := self._sent.tgi_opening) is not None:
            text = join_texts(find(reply, "choices")[:1], "text")
            return encode(reply | {"generated_text": opening + text})
        return encode(items[0])

    def _read_stream(self, streaming: Streaming) -> Iterator[bytes]:
        try:
            for frames in streaming.framing.split(pieces(self._response)):
                chunk = b""
                for frame in frames:
                    self.ending += self._rewrite_frame(frame, streaming)
                    if not self._is_closing and (self._has_events or self._is_keep_alive(frame)):
                        chunk, self.ending = chunk + self.ending, b""
                if not self._has_events and len(self.ending) > MAX_HELD_BYTES:
                    break
                self.has_begun |= bool(chunk)
                yield chunk
        except NETWORK_ERRORS:
            if not self.is_over:
                raise
        if not self._has_events:
            raise self._no_reply()
        if not self._is_whole:
            raise UpstreamError(502, self._upstream, "closed the stream before its end")
        if self._native and not self._last_event.get("error"):
            self.ending += streaming.framing.frame(self._native.final({}, self._usage.counts))

    def _is_keep_alive(self, frame: bytes) -> bool:
        return frame.startswith(b":") and time.monotonic() - self._opened_at > HOLD_COMMENTS_S

    def _rewrite_frame(self, frame: bytes, streaming: Streaming) -> bytes:
        if frame.startswith(COUNTS_FRAME):
            counts = frame.removeprefix(COUNTS_FRAME).decode("latin-1")
            self._usage.take_counts(parse_counts(counts))
            return b""
        framing = streaming.framing
        other_lines, data = framing.parse(frame)
        if not isinstance(event := _parse(data), dict):
            if data == b"[DONE]":
                self._is_closing = self.is_over = True
                self._is_whole |= streaming.ends_with_done
            elif self._response.closed:  # The stream's last bytes are only part of a frame.
                return b""
            return b"" if self._native else frame + framing.end
        if find(event, "error.code") == [503] and not self.has_begun:
            raise UpstreamError(503, self._upstream, f"failed: {message_of(data)}")

        info, is_error = self._take(event), bool(event.get("error"))
        self._finished.update(info.finished)
        self._has_events |= is_error or (streaming.event_field in event and bool(info.texts))
        self.is_over |= is_error or info.is_last
        self._is_whole |= is_error or info.is_last or len(self._finished) == self._sent.num_streamed
        self._is_closing |= self._is_whole or info.is_closing
        if (event := self._sent.restore(event)) is None:
            return b""
        if self._native and not is_error:
            event = self._native.partial(event)
        return other_lines + framing.prefix + encode(event) + framing.end

    def _take(self, event: Json) -> EventInfo:
        """Count an event's tokens, and put our name for the model in place of the upstream's."""
        spec, self._last_event = self._sent.spec, event
        info = spec.read_event(event) if spec else EventInfo()
        self._usage.take_event(event, info, self.streaming is not None)
        if spec and isinstance(envelope := event.get(spec.envelope), dict):
            self._last_envelope = envelope
        for holder in (event, self._last_envelope):
            if "model" in holder and self._upstream.model_name:
                holder["model"] = self._model_name
        return info

    def _no_reply(self, said: str = "") -> UpstreamError:
        advice = f": {said}" if said else "; check its URL"
        what = f"answered {self._sent.route} with no reply in that API's form{advice}"
        return UpstreamError(502, self._upstream, what)


def refusal(upstream: Upstream, route: str, status: int, body: bytes) -> ApiError | None:
    """The error for a status other than 200, or None to pass the upstream's own on."""
    said = message_of(body)
    answered = f"answered with status {status}" + (said and f": {said}")
    if status in (401, 402, 403, 407):  # The message is left out, as it may repeat the key.
        what = f"refused the gateway's key with status {status}; check upstream_api_key"
        return UpstreamError(502, upstream, what)
    if status < 400:
        return UpstreamError(
            502, upstream, f"{answered}; check its URL, as no redirect is followed"
        )
    if status == 404 and "model" in said.lower():
        if not upstream.model_name:
            return UpstreamError(404, upstream, answered)
        what = f"has no model {upstream.model_name}; set `model` to its name there ({said})"
        return UpstreamError(502, upstream, what)
    if status in (404, 405):
        return NoRouteError(upstream, route)
    if status in (429, 500, 502, 503, 504):
        return UpstreamError(status, upstream, answered)
    if not isinstance(_parse(body), dict):
        return ApiError(status, f"The upstream {upstream} {answered}")
    return None


def message_of(body: bytes) -> str:
    """The message in an error's body, wherever the server has put it."""
    reply = _parse(body)
    found = (
        v for path in ("error.message", "error", "message", "detail") for v in find(reply, path)
    )
    return next((value for value in found if isinstance(value, str)), "")[:MAX_QUOTE_LENGTH]


def _parse(data: bytes) -> Any:
    """None for what is not JSON. A logprob of -Infinity is passed on as it is."""
    try:
        return parse_json(as_utf8(data), parse_constant=msgspec.Raw)
    except (ValueError, RecursionError):
        return None
