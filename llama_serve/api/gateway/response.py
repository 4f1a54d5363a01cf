"""One upstream's answer, turned into the client's reply or into an error that names the cause."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from functools import partial
from http.client import HTTPResponse
from typing import Any

import msgspec
from werkzeug.http import http_date, parse_date

from llama_serve.api.core.catalog import Model
from llama_serve.api.dialects.base import EventInfo, Streaming, find, join_texts
from llama_serve.api.gateway.counts import COUNTS_FRAME, COUNTS_HEADER, parse_counts
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, TooLargeError, pieces, read_into
from llama_serve.api.gateway.pings import Repeats, is_ping
from llama_serve.api.gateway.request import UpstreamRequest
from llama_serve.api.gateway.translation import NativeReply
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.gateway.usage import UsageEstimate
from llama_serve.api.http.body import Json, as_utf8, encode
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.streams import Framing
from llama_serve.config.limits import MAX_UPSTREAM_EVENT_BYTES, MAX_UPSTREAM_REPLY_BYTES
from llama_serve.text.chat.messages import map_strings

MAX_QUOTE_LENGTH = 500
# Until a stream's first event, all is held back, so that an empty stream can still get 502. After
# this long a ping goes through, as it keeps the client's connection alive during a long prefill.
HOLD_COMMENTS_S = 1
# With an `upstream_timeout` up to this, early pings are dropped, so that the client can still get
# status 504. Proxies commonly allow 60 s of silence.
MAX_SILENCE_S = 30
MAX_HELD_BYTES = 2**20  # before the first event
PROGRESS_BYTES = 2**20  # Each such part of a whole reply counts as progress; a trickle does not.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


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
        self, response: HTTPResponse, sent: UpstreamRequest, model: Model, usage: UsageEstimate
    ) -> None:
        self.status = response.status
        self.retry_after = _read_retry_after(response) if self.status >= 400 else None
        # The request decides this, since simple servers send a wrong Content-Type, or none.
        is_stream = sent.num_streamed is not None and self.status == 200
        self.streaming = sent.spec.streaming if sent.spec and is_stream else None
        self.has_begun = False  # The client has had a byte, so no other upstream can take over.
        self.is_over = False  # The upstream has nothing more to say, though it may not hang up.
        self.ending = bytearray()  # all that `read` has held back
        self.progress = 0  # It grows when the reply does, and not with pings.
        self._response, self._sent, self._usage = response, sent, usage
        self._upstream, self._model_name = sent.upstream, model.name
        self._passes_early_pings = model.settings.upstream_timeout > MAX_SILENCE_S
        self._repeats = Repeats()
        self._num_text_chars = 0  # which `usage` keeps, for the dialog log
        self._native = NativeReply(model.name) if sent.is_translated else None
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
        what, limit = "a reply", MAX_UPSTREAM_REPLY_BYTES
        if self.status != 200:
            what, limit = "an error", MAX_UPSTREAM_EVENT_BYTES
        for _ in read_into(body, self._response, what, limit):
            self.progress = len(body) // PROGRESS_BYTES
            yield b""
        whole = bytes(body)
        body.clear()
        self.ending += self._rewrite_whole(whole)

    def error_frame(self, error: ApiError) -> bytes:
        assert self.streaming
        event = self.streaming.error_event(error, self._last_event, self._last_envelope)
        return self.streaming.framing.frame(event)

    def _rewrite_whole(self, body: bytes) -> bytes:
        if self.status != 200:
            self._usage.restart()
            if error := refusal(self._upstream, self._sent.route, self.status, body):
                error.retry_after = self.retry_after if error.status == self.status else None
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
            for frames in self._split(streaming.framing):
                chunk = b""
                for frame in frames:
                    chunk += self._pass_on(frame, streaming)
                TooLargeError.check("an ending", len(self.ending), MAX_UPSTREAM_EVENT_BYTES)
                TooLargeError.check("a reply", self._num_text_chars, MAX_UPSTREAM_REPLY_BYTES)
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

    def _split(self, framing: Framing) -> Iterator[list[bytes]]:
        """As `Framing.split`, with a bound on the unfinished frame that it holds."""
        num_held = 0

        def bounded_pieces() -> Iterator[bytes]:
            nonlocal num_held
            for piece in pieces(self._response):
                num_held += len(piece)
                TooLargeError.check("an event", num_held, MAX_UPSTREAM_EVENT_BYTES)
                yield piece

        for frames in framing.split(bounded_pieces()):
            num_held = 0 if frames else num_held
            yield frames

    def _pass_on(self, frame: bytes, streaming: Streaming) -> bytes:
        """Take in a frame, and return what the client may have now. The rest joins `ending`."""
        if frame.startswith(COUNTS_FRAME):
            counts = frame.removeprefix(COUNTS_FRAME).decode("latin-1")
            self._usage.take_counts(parse_counts(counts))
            return b""
        other_lines, data = streaming.framing.parse(frame)
        event = _parse(data) if data else None
        if all(line.startswith(b":") for line in frame.strip().splitlines()):  # or it is blank
            return self._pass_ping(frame, streaming.framing)
        if isinstance(event, dict) and is_ping(event):
            passed = self._pass_ping(frame, streaming.framing)
            self._last_event = event if passed else self._last_event  # for its sequence_number
            return passed
        self.ending += self._rewrite_frame(frame, other_lines, data, event, streaming)
        if self._is_closing or not self._has_events:
            return b""
        chunk, self.ending = bytes(self.ending), bytearray()
        return chunk

    def _pass_ping(self, frame: bytes, framing: Framing) -> bytes:
        is_late = time.monotonic() - self._opened_at > HOLD_COMMENTS_S
        is_wanted = self._has_events or (self._passes_early_pings and is_late and frame.strip())
        is_cut = self._response.closed  # The stream's last bytes are only part of a frame.
        if not is_wanted or is_cut or self._is_closing or self._native:
            return b""
        return frame + framing.end

    def _rewrite_frame(
        self, frame: bytes, other_lines: bytes, data: bytes, event: object, streaming: Streaming
    ) -> bytes:
        framing = streaming.framing
        if not isinstance(event, dict):
            if data == b"[DONE]":
                self._is_closing = self.is_over = True
                self._is_whole |= streaming.ends_with_done
            elif self._response.closed:  # The stream's last bytes are only part of a frame.
                return b""
            return b"" if self._native else frame + framing.end
        if find(event, "error.code") == [503] and not self.has_begun:
            raise UpstreamError(503, self._upstream, f"failed: {message_of(data)}")

        info, is_error = self._take(event), bool(event.get("error"))
        is_own = streaming.event_field in event or any(info.texts.values())
        if is_own and not self.is_over and not self._repeats.is_repeat(event, info):
            self.progress += 1
        self._num_text_chars += sum(map(len, info.texts.values()))
        self._finished.update(info.finished)
        self._has_events |= is_error or (streaming.event_field in event and bool(info.texts))
        self.is_over |= is_error or info.is_last
        self._is_whole |= is_error or info.is_last or len(self._finished) == self._sent.num_streamed
        self._is_closing |= self._is_whole or info.is_closing
        if (restored := self._sent.restore(event)) is None:
            return b""
        if self._native and not is_error:
            restored = self._native.partial(restored)
        return other_lines + framing.prefix + encode(restored) + framing.end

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


def _read_retry_after(response: HTTPResponse) -> str | None:
    """The Retry-After header, if it is a number of seconds or a date."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", value):
        return value
    with contextlib.suppress(OverflowError):
        if date := parse_date(value):
            return http_date(date)
    return None


def _parse(data: bytes) -> Any:
    """None for what is not JSON. NaN and the infinities, as in logprobs, are passed on as they are.

    Unlike a request, a reply may have them at any size.
    """
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(data)
    try:
        # Calling a hook that is written in Python lets other threads take the GIL.
        value = json.loads(as_utf8(data), parse_constant=msgspec.Raw, object_hook=lambda o: o)
        return map_strings(value, partial(_LONE_SURROGATE.sub, "\ufffd"))
    except (ValueError, RecursionError):
        return None
