"""The client's request, as an upstream is to get it."""

import json
import re
import secrets
from typing import NamedTuple
from urllib.parse import urlencode

import flask
import msgspec

from llama_serve.api.dialects import openai
from llama_serve.api.dialects.base import Restore, RouteSpec, WithHistory, read_field
from llama_serve.api.dialects.openai.completions import TgiRequest
from llama_serve.api.gateway.counts import TICKET_HEADER
from llama_serve.api.gateway.translation import as_openai_request
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.http.body import Json, read_body, validate
from llama_serve.api.http.image_fields import take_images
from llama_serve.config.settings import Settings
from llama_serve.errors import InputError

VIA_HEADER = "X-Gateway-Via"  # the ids of the remote models that a request has passed
BYTES_PER_TOKEN = 4  # for estimates
TOKENS_PER_IMAGE = 512  # likewise; models take from 64 to several thousand

# No other header or query field of the client's is passed on, least of all keys and cookies.
_PASSED_QUERY = ("model", "fail_on_no_slot")
_PASSED_HEADERS = ("Anthropic-Version", "Anthropic-Beta", "Originator")


class UpstreamRequest(NamedTuple):
    """The request of one attempt, and how to read the answer to it."""

    upstream: Upstream
    route: str  # with its query, if it has one
    headers: dict[str, str]
    body: bytes | None = None
    spec: RouteSpec | None = None  # of `route`; None if the route is free
    num_streamed: int | None = None  # the replies to expect in a stream; None for a whole reply
    restore: Restore = lambda event: event
    is_translated: bool = False
    tgi_opening: str | None = None  # what precedes the reply in TGI's `generated_text`


class ClientRequest:
    """What the client has asked. It is made in Flask's request context, and outlives that."""

    def __init__(
        self,
        spec: RouteSpec | None,
        with_history: WithHistory,
        settings: Settings,
        via: list[str],
        cache_salt: bytes,
    ) -> None:
        request = flask.request
        assert request.url_rule
        self.method = "POST" if request.method == "POST" else "GET"  # Flask sees to HEAD.
        self.route = request.url_rule.rule
        self.spec = spec
        body, self._tgi_opening = read_body() if self.method == "POST" else {}, None
        body, self._keep = with_history(body)
        if self.route == "/generate":  # Sent as OpenAI's route, which every upstream has.
            self.route = "/v1/completions"
            if "inputs" in body:
                asked = validate(body, TgiRequest)
                body, self._tgi_opening = asked.as_completion(), asked.opening
        self._body = spec.with_defaults(body, settings) if spec else body
        text, images = take_images(body)
        self.prompt = spec.prompt_text(text).encode(errors="replace") if spec else b""
        self.num_images = len(images)
        self.ticket = secrets.token_hex(16)
        self._query = {name: request.args[name] for name in _PASSED_QUERY if name in request.args}
        self._headers = {
            **{name: value for name in _PASSED_HEADERS if (value := request.headers.get(name))},
            **({"X-Cache-Salt": cache_salt.hex()} if cache_salt else {}),
            "Content-Type": "application/json",
            "User-Agent": "llama_serve",
            TICKET_HEADER: self.ticket,
            VIA_HEADER: " ".join(via),
        }

    @property
    def estimated_tokens(self) -> int:
        return -(-len(self.prompt) // BYTES_PER_TOKEN) + self.num_images * TOKENS_PER_IMAGE

    def for_upstream(self, upstream: Upstream, is_translated: bool = False) -> UpstreamRequest:
        named = {"model": upstream.model_name} if upstream.model_name else {}
        headers = self._headers | upstream.credentials
        if self.method != "POST":
            query = urlencode(self._query | named)
            return UpstreamRequest(upstream, self.route + (query and f"?{query}"), headers)

        route, spec, body = self.route, self.spec, self._body | named
        if is_translated and self.num_images:
            raise InputError(
                "prompt: the model's upstream has only OpenAI's API, whose text completions take "
                "no images; send them to /v1/chat/completions"
            )
        if is_translated:
            route, spec, body = "/v1/completions", openai.COMPLETIONS, as_openai_request(body)
        if not spec:
            return UpstreamRequest(upstream, route, headers, _dump(body))
        body, restore = spec.instrument(body, not upstream.reports_counts)
        num_streamed = None
        if spec.streaming and read_field(body, "stream", spec.streaming.is_default):
            num_streamed = spec.streaming.count_replies(body)

        def restore_and_keep(event: Json) -> Json | None:
            restored = restore(event)
            return restored and self._keep(restored)

        reading = spec, num_streamed, restore_and_keep, is_translated, self._tgi_opening
        return UpstreamRequest(upstream, route, headers, _dump(body), *reading)


def read_via() -> list[str]:
    return re.findall(r"[0-9a-f]{16}", flask.request.headers.get(VIA_HEADER, ""))


def _dump(body: Json) -> bytes:
    """The body's JSON. Each image is encoded alone, since an encoder holds the GIL."""
    text, images = take_images(body, stand_in := secrets.token_hex(16))
    data = json.dumps(text, separators=(",", ":")).encode()  # keeps a NaN, to be refused by name
    first, *rests = data.split(f'"{stand_in}"'.encode())
    pieces = [first]
    for image, rest in zip(images, rests, strict=True):
        pieces += [msgspec.json.encode(image), rest]
    return b"".join(pieces)
