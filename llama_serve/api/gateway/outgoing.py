"""The client's request, as an upstream is to get it."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlencode

import flask

from llama_serve.api.gateway.counts import TICKET_HEADER
from llama_serve.api.gateway.defaults import with_defaults
from llama_serve.api.gateway.translation import as_openai_request
from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.tgi import TgiRequest
from llama_serve.api.wire import read_body, validate
from llama_serve.settings import Settings

VIA_HEADER = "X-Gateway-Via"  # the ids of the remote models that a request has passed
MAX_HOPS = 8
BYTES_PER_TOKEN = 4  # for estimates

_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions")
_FREE = ("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens")
# No other header of the client's goes on, least of all keys and cookies.
_PASSED_HEADERS = ("Anthropic-Version", "Anthropic-Beta", "Originator")
_COUNT_FIELDS = ("tokens_evaluated", "tokens_predicted")
# In the order in which a model sees them.
_PROMPT_FIELDS = (
    *("instructions", "system", "tools", "messages", "input", "content", "query", "documents"),
    *("texts", "input_extra", "input_prefix", "prompt", "input_suffix", "suffix"),
)
_NOT_TEXT = frozenset({"type", "data", "images", "image_url", "cache_control"})
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*")  # Claude Code's; never the same


class Shipment(NamedTuple):
    """One attempt's request, and how it differs from the client's."""

    upstream: Upstream
    route: str
    headers: dict[str, str]
    body: bytes | None = None
    query: str = ""
    is_translated: bool = False
    hides_usage: bool = False
    hidden_fields: tuple[str, ...] = ()
    tgi_opening: str | None = None  # of the `generated_text` that the client expects

    @property
    def target(self) -> str:
        return self.route + (self.query and f"?{self.query}")


class Outgoing:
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
        self.prompt = b"\n".join(_texts([body.get(name) for name in _PROMPT_FIELDS]))
        self.ticket = secrets.token_hex(16)
        self._query = request.args.to_dict()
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

    def ship_to(self, upstream: Upstream, is_translated: bool = False) -> Shipment:
        named = {"model": upstream.model_name} if upstream.model_name else {}
        headers = self._headers | upstream.credentials
        if self.method != "POST":
            return Shipment(upstream, self.route, headers, query=urlencode(self._query | named))

        route, body = self.route, self._body | named
        if is_translated:
            route, body = "/v1/completions", as_openai_request(body)
        hides_usage, hidden_fields = False, tuple[str, ...]()
        if not upstream.tells_counts:
            options, fields = body.get("stream_options", {}), body.get("response_fields")
            if route in _OPENAI_ROUTES and body.get("stream") and isinstance(options, dict):
                hides_usage = not options.get("include_usage")
                body["stream_options"] = options | {"include_usage": True}
            if fields and isinstance(fields, list) and not body.get("stream"):
                hidden_fields = tuple(name for name in _COUNT_FIELDS if name not in fields)
                body["response_fields"] = [*fields, *hidden_fields]
        return Shipment(
            upstream,
            route,
            headers,
            json.dumps(body, separators=(",", ":")).encode(),  # keeps a NaN, to be refused by name
            is_translated=is_translated,
            hides_usage=hides_usage,
            hidden_fields=hidden_fields,
            tgi_opening=self._tgi_opening,
        )


def read_via() -> list[str]:
    return re.findall(r"[0-9a-f]{16}", flask.request.headers.get(VIA_HEADER, ""))


def _texts(value: object) -> Iterator[bytes]:
    """Roughly what the model will read, in any dialect."""
    if isinstance(value, str):
        yield _BILLING_LINE.sub("", value).encode(errors="replace")
    elif isinstance(value, int):  # a token id: with its separator, as long as a token's text
        yield (value % 2**24).to_bytes(BYTES_PER_TOKEN - 1)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in _NOT_TEXT:
                yield from _texts(item)
