"""Relays one request to an upstream and back, with retries, timeouts, cancellation and charging."""

import contextlib
import itertools
import time
from collections.abc import Generator
from functools import partial

import flask
from werkzeug.wsgi import ClosingIterator

from llama_serve.api.core.catalog import Model
from llama_serve.api.core.meter import Meter
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, POLL_S, TooLargeError, describe
from llama_serve.api.gateway.pool import Pool, hash_prefixes
from llama_serve.api.gateway.request import ClientRequest, UpstreamRequest
from llama_serve.api.gateway.response import NoRouteError, Reply, UpstreamError
from llama_serve.api.gateway.translation import TRANSLATED_ROUTES
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.gateway.usage import UsageEstimate
from llama_serve.api.http.body import JSON_TYPE
from llama_serve.api.http.errors import ApiError, ClientGoneError, EngineGoneError, as_api_error
from llama_serve.api.http.streams import STREAM_HEADERS
from llama_serve.api.http.waitress import current_client

ASK_EVERY_S = 1  # how often a silent upstream is asked for the request's token counts

# Yields what the client may have at once. Returns the reply's end, which must wait for the charge.
Exchange = Generator[bytes, None, bytes]


class Relay:
    def __init__(self, model: Model, pool: Pool, request: ClientRequest, meter: Meter) -> None:
        self._model, self._pool, self._request, self._meter = model, pool, request, meter
        self._usage = UsageEstimate(meter, model, request)
        self._client = current_client()
        self._tried: list[Upstream] = []
        self._reply: Reply | None = None  # of the latest attempt
        self._heard_at = self._asked_at = 0.0  # of the last progress, and the last ask for counts
        self._progress: object = None  # as it was at `_heard_at`
        self._is_overdue = False

    @property
    def _has_begun(self) -> bool:
        return self._reply is not None and self._reply.has_begun

    def respond(self) -> flask.Response:
        """The client's response. It awaits the first chunk, so that early failures get a status."""
        chunks = self._chunks()
        first = next(chunks)
        assert self._reply
        if not (streaming := self._reply.streaming):
            retry_after = self._reply.retry_after
            headers = {"Retry-After": retry_after} if retry_after else {}
            return flask.Response(first, self._reply.status, headers, content_type=JSON_TYPE)
        frames = ClosingIterator(itertools.chain([first], chunks), chunks.close)
        return flask.Response(frames, headers=STREAM_HEADERS, mimetype=streaming.framing.mimetype)

    def _chunks(self) -> Generator[bytes, None, None]:
        """The response's body. The request is charged before the client can see any kind of end."""
        try:
            try:
                last = yield from self._try_upstreams()
            except BaseException as error:
                self._meter.break_off(error)
                with contextlib.suppress(ApiError):  # Report the first error.
                    self._usage.settle()
                raise
            self._usage.settle()
        except Exception as error:
            if not (self._reply and self._has_begun):
                raise
            last = self._reply.error_frame(as_api_error(error))
        yield last

    def _try_upstreams(self) -> Exchange:
        prefixes = hash_prefixes(self._request.prompt, self._meter.cache_salt)
        failure: ApiError | None = None
        while candidates := self._pool.available(self._tried):
            self._meter.check()  # Probes, or the attempt before, may have taken seconds.
            if self._request.num_images:
                candidates = [each for each in candidates if each.sees_images] or candidates
            with self._pool.lease(candidates, prefixes) as upstream:
                self._tried.append(upstream)
                try:
                    return (yield from self._ask(upstream))
                except UpstreamError as error:
                    if self._has_begun:
                        raise
                    self._usage.restart()
                    failure = failure if upstream.problem else error  # `outage` says more.
        raise failure or self._pool.outage(self._model.name)

    def _ask(self, upstream: Upstream) -> Exchange:
        """Send the request on the client's route, or on OpenAI's if the upstream lacks that."""
        can_translate = self._request.route in TRANSLATED_ROUTES
        if not (can_translate and upstream.needs_translation):
            try:
                return (yield from self._exchange(self._request.for_upstream(upstream)))
            except NoRouteError:
                if not can_translate:
                    raise
        ending = yield from self._exchange(self._request.for_upstream(upstream, is_translated=True))
        upstream.needs_translation = True
        return ending

    def _exchange(self, sent: UpstreamRequest) -> Exchange:
        upstream, request = sent.upstream, self._request
        self._reply = None
        self._progress = None
        self._note_progress()
        wait = partial(self._wait, upstream)
        try:
            with upstream.peer.call(
                request.method, sent.route, sent.headers, sent.body, wait
            ) as response:
                self._reply = reply = Reply(response, sent, self._model, self._usage)
                try:
                    for chunk in reply.read():
                        self._note_progress()
                        if chunk:
                            yielded_at = time.monotonic()
                            yield chunk
                            # Time that a slow client takes is not the upstream's silence.
                            self._heard_at += time.monotonic() - yielded_at
                            self._check(upstream)
                except GeneratorExit:
                    self._count_abandoned(upstream)
                    raise
                return bytes(reply.ending)
        except TooLargeError as error:
            error.__traceback__ = None  # which holds all that was read
            raise UpstreamError(502, upstream, f"sent {error}") from None
        except NETWORK_ERRORS as error:
            upstream.fail(error)
            raise UpstreamError(502, upstream, f"failed: {describe(error)}") from None

    def _wait(self, upstream: Upstream) -> None:
        """Called regularly while the upstream has the request; raises to give up."""
        silent_s = time.monotonic() - self._heard_at
        if self._reply and self._reply.is_over:
            if silent_s >= POLL_S:
                raise TimeoutError  # The reply is whole, though the upstream has not hung up.
            return
        is_frozen = upstream.is_silent and silent_s >= POLL_S
        if is_frozen and not self._has_begun and self._pool.up(self._tried):
            raise UpstreamError(504, upstream, "answers no probe")
        if self._client.is_gone():
            self._count_abandoned(upstream)
            raise ClientGoneError
        is_overdue = silent_s > (timeout_s := self._model.settings.upstream_timeout)
        if is_overdue or time.monotonic() - self._asked_at > ASK_EVERY_S:
            self._ask_counts(upstream)
            self._asked_at = time.monotonic()
        self._check(upstream)
        # It takes two calls with a read between, in case this process was the one that stalled.
        was_overdue, self._is_overdue = self._is_overdue, not self._note_progress() and is_overdue
        if was_overdue and self._is_overdue:
            if not self._has_begun:
                self._usage.restart()
            raise ApiError(504, f"The upstream {upstream} was silent for {timeout_s:g} s")

    def _note_progress(self) -> bool:
        """Restart the timeout if the reply or its token counts have grown, and say if they have."""
        progress = self._reply.progress if self._reply else 0, self._usage.counts
        if progress == self._progress:
            return False
        self._progress, self._is_overdue = progress, False
        self._heard_at = self._asked_at = time.monotonic()
        return True

    def _ask_counts(self, upstream: Upstream) -> None:
        if upstream.reports_counts and not upstream.is_silent:
            self._usage.take_counts(upstream.ask_counts(self._request.ticket))

    def _count_abandoned(self, upstream: Upstream) -> None:
        """Take the counts of a request whose client has gone, while the upstream still has them."""
        self._ask_counts(upstream)
        self._usage.assume_prompt()  # With no token yet, the upstream may still have done prefill.

    def _check(self, upstream: Upstream) -> None:
        if self._pool.is_closed:
            raise EngineGoneError
        try:
            self._meter.check()
        except ApiError:
            self._ask_counts(upstream)  # Hanging up makes the upstream forget them.
            raise
