"""One upstream's answer, on its way to becoming the client's."""

from collections.abc import Iterator
from http.client import HTTPResponse, IncompleteRead

from llama_serve.api.gateway import events
from llama_serve.api.gateway.counts import COUNTS_FRAME, COUNTS_HEADER, FRAME_ENDS, parse_counts
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, pieces
from llama_serve.api.gateway.refusals import UpstreamError, refusal
from llama_serve.api.gateway.request import UpstreamRequest
from llama_serve.api.gateway.translation import NativeReply
from llama_serve.api.gateway.usage import UsageEstimate
from llama_serve.api.http.body import Json, encode
from llama_serve.api.http.errors import ApiError


class Reply:
    def __init__(
        self,
        response: HTTPResponse,
        sent: UpstreamRequest,
        model_name: str,
        usage: UsageEstimate,
    ) -> None:
        self.status = response.status
        self.content_type = response.headers.get("Content-Type", "application/json")
        mimetype = response.headers.get_content_type()  # text/plain if the server names none
        if mimetype == "text/plain" and sent.asks_for_stream and self.status == 200:
            self.content_type = mimetype = "text/event-stream"
        self._frame_end = FRAME_ENDS.get(mimetype, b"")
        self.is_stream = response.status == 200 and bool(self._frame_end)
        self.has_begun = False  # for the client, after which no other upstream can take over
        self.is_over = False  # The stream has said its last word.
        self.ending = b""  # all that `read` has held back
        self._response, self._sent, self._usage = response, sent, usage
        self._upstream, self._model_name = sent.upstream, model_name
        self._native = NativeReply(model_name) if sent.is_translated else None
        self._is_ending = False  # The last event may have been the reply's last.
        self._last_event: Json = {}
        self._last_response: Json = {}  # in the Responses dialect

    def read(self) -> Iterator[bytes]:
        """After each piece of the body, what the client may have at once, which may be nothing."""
        if not self.is_stream:
            body = bytearray()
            for piece in pieces(self._response):
                body += piece
                yield b""
            self.ending = self._whole(bytes(body))
            return
        try:
            for frames in events.split_frames(pieces(self._response), self._frame_end):
                chunk = b""
                for frame in frames:
                    self.ending += self._frame(frame)
                    if not self._is_ending:
                        chunk, self.ending = chunk + self.ending, b""
                self.has_begun |= bool(chunk)
                yield chunk
        except NETWORK_ERRORS:
            if not self.is_over:
                raise
        # Without these, a body that was cut looks like one that has ended.
        is_delimited = self._response.chunked or "Content-Length" in self._response.headers
        if not (self._is_ending or is_delimited):
            raise IncompleteRead(b"")
        if self._native and "error" not in self._last_event:
            self.ending += b"data: %b\n\n" % encode(self._native.final({}, self._usage.counts))

    def failure(self, error: ApiError) -> bytes:
        route = self._sent.route
        return events.failure_frame(route, error, self._last_event, self._last_response)

    def _whole(self, body: bytes) -> bytes:
        if self.status != 200:
            self._usage.restart()
            if error := refusal(self._upstream, self._sent.route, self.status, body):
                raise error
            return body
        self._usage.take_counts(parse_counts(self._response.headers.get(COUNTS_HEADER, "")))
        reply = events.parse_json(body)
        if not isinstance(reply, dict | list):
            raise UpstreamError(502, self._upstream, "did not answer with JSON; check its URL")
        for item in reply if isinstance(reply, list) else [reply]:
            if isinstance(item, dict):
                self._take(item)
                for name in self._sent.hidden_fields:
                    item.pop(name, None)
        if self._native and isinstance(reply, dict):
            reply = self._native.final(reply, self._usage.counts)
        elif self._sent.tgi_opening is not None and isinstance(reply, dict):
            texts = [choice.get("text") or "" for choice in events.choices(reply)[:1]]
            reply["generated_text"] = "".join([self._sent.tgi_opening, *texts])
        return encode(reply)

    def _frame(self, frame: bytes) -> bytes:
        if frame.startswith(COUNTS_FRAME):
            told = frame.removeprefix(COUNTS_FRAME).decode("latin-1")
            self._usage.take_counts(parse_counts(told))
            return b""
        head, event = events.parse_frame(frame)
        if not event:  # a comment, or OpenAI's last word
            if events.is_done(frame):
                self._is_ending = self.is_over = True
            return b"" if self._native else frame + self._frame_end
        if (error := events.part(event, "error")).get("code") == 503 and not self.has_begun:
            raise UpstreamError(503, self._upstream, f"failed: {error.get('message')}")

        self._take(event)
        is_usage = bool(event.get("usage") and not event.get("choices"))
        self._is_ending = events.is_ending(event) or (self._is_ending and is_usage)
        self.is_over = bool(event.get("error"))
        if is_usage and self._sent.hides_usage:
            return b""
        if self._native and not self.is_over:
            event = self._native.partial(event)
        return head + encode(event) + self._frame_end

    def _take(self, event: Json) -> None:
        self._usage.take_event(event, self.is_stream)
        self._last_event = event
        self._last_response = events.part(event, "response") or self._last_response
        if self._upstream.model_name:
            events.rename(event, self._model_name)
