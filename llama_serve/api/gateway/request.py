"""The client's request, as an upstream is to get it."""

import json
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlencode

import flask

from llama_serve.api.core.conversation import without_billing_header
from llama_serve.api.dialects.openai.completions import TgiRequest
from llama_serve.api.gateway.counts import TICKET_HEADER
from llama_serve.api.gateway.defaults import with_defaults
from llama_serve.api.gateway.translation import as_openai_request
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.http.body import read_body, validate
from llama_serve.config.settings import Settings

VIA_HEADER = "X-Gateway-Via"  # the ids of the remote models that a request has passed
BYTES_PER_TOKEN = 4  # for estimates

_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions")
_FREE = ("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens")
# Nothing else of the client's headers or query goes on, least of all keys and cookies.
_PASSED_QUERY = ("model", "fail_on_no_slot")
_PASSED_HEADERS = ("Anthropic-Version", "Anthropic-Beta", "Originator")
_COUNT_FIELDS = ("tokens_evaluated", "tokens_predicted")
# In the order in which a model sees them.
_PROMPT_FIELDS = (
    *("instructions", "system", "tools", "messages", "input", "content", "query", "documents"),
    *("texts", "input_extra", "input_prefix", "prompt", "input_suffix", "suffix"),
)
_NOT_TEXT = frozenset({"type", "data", "images", "image_url", "cache_control"})


class UpstreamRequest(NamedTuple):
    """One attempt's request, and how it differs from the client's."""

    upstream: Upstream
    route: str  # with its query, if it has one
    headers: dict[str, str]
    body: bytes | None = None
    asks_for_stream: bool = False
    is_translated: bool = False
    hides_usage: bool = False
    hidden_fields: tuple[str, ...] = ()
    tgi_opening: str | None = None  # of the `generated_text` that the client expects


class ClientRequest:
    """Made inside the request's context, and usable outside it."""

    def __init__(self, settings: Settings, via: list[str], cache_salt: bytes) -> None:
        request = flask.request
        assert request.url_rule
        self.method = "POST" if request.method == "POST" else "GET"  # Flask sees to HEAD.
        self.route = request.url_rule.rule
        self.is_charged = self.method == "POST" and self.route not in _FREE
        body, self._tgi_opening = read_body() if self.method == "POST" else {}, None
        if self.route == "/generate":  # Every upstream has the same under OpenAI's name.
            self.route = "/v1/completions"
            if "inputs" in body:
                asked = validate(body, TgiRequest)
                body, self._tgi_opening = asked.as_completion(), asked.opening
        self._body = with_defaults(self.route, body, settings)
        self.prompt = "\n".join(_texts(map(body.get, _PROMPT_FIELDS))).encode(errors="replace")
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
        return -(-len(self.prompt) // BYTES_PER_TOKEN)

    def for_upstream(self, upstream: Upstream, is_translated: bool = False) -> UpstreamRequest:
        named = {"model": upstream.model_name} if upstream.model_name else {}
        headers = self._headers | upstream.credentials
        if self.method != "POST":
            query = urlencode(self._query | named)
            return UpstreamRequest(upstream, self.route + (query and f"?{query}"), headers)

        route, body = self.route, self._body | named
        if is_translated:
            route, body = "/v1/completions", as_openai_request(body)
        hides_usage, hidden_fields = False, tuple[str, ...]()
        if not upstream.reports_counts:
            options, fields = body.get("stream_options", {}), body.get("response_fields")
            if route in _OPENAI_ROUTES and body.get("stream") and isinstance(options, dict):
                hides_usage = not options.get("include_usage")
                body["stream_options"] = options | {"include_usage": True}
            if fields and isinstance(fields, list) and not body.get("stream"):
                hidden_fields = tuple(name for name in _COUNT_FIELDS if name not in fields)
                body["response_fields"] = [*fields, *hidden_fields]
        return UpstreamRequest(
            upstream,
            route,
            headers,
            json.dumps(body, separators=(",", ":")).encode(),  # keeps a NaN, to be refused by name
            asks_for_stream=bool(body.get("stream")),
            is_translated=is_translated,
            hides_usage=hides_usage,
            hidden_fields=hidden_fields,
            tgi_opening=self._tgi_opening,
        )


def read_via() -> list[str]:
    return re.findall(r"[0-9a-f]{16}", flask.request.headers.get(VIA_HEADER, ""))


def _texts(values: Iterable[object]) -> list[str]:
    """Roughly what the model will read, in any dialect. An agent's request has thousands."""
    texts = []
    for value in values:
        if isinstance(value, str):
            texts.append(without_billing_header(value))
        elif isinstance(value, dict):
            texts += _texts([item for name, item in value.items() if name not in _NOT_TEXT])
        elif isinstance(value, list):
            texts += _texts(value)
        elif isinstance(value, int):  # a token id: with its separator, as long as a token's text
            texts.append(f"{value % 16**3:03x}")
    return texts
