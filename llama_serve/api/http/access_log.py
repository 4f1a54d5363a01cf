"""The access log: one line for each request, when it ends.

A line holds nothing that the client wrote but the method and route, since an error may quote a
prompt.
"""

import logging
import re
import time
from collections.abc import Iterator

import flask

from llama_serve.api.core.caller import Caller
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import CLIENT_GONE
from llama_serve.api.http.waitress import current_client
from llama_serve.config.settings import Settings

log = logging.getLogger(__name__)

PROBES = ("/health", "/metrics", "/v1/metrics", "/slots")
_ENDINGS = {"eos": "end of turn", "word": "stop string", "limit": "token limit"}
_PLAIN_WORD = re.compile(r"[A-Za-z_.]{0,20}|v\d")


def attach(app: flask.Flask, settings: Settings) -> None:
    """Log the app's requests. Call it before any other hook is registered."""
    if not settings.quiet:
        app.before_request(_start_clock)
        app.after_request(_log_when_sent)


def _start_clock() -> None:
    flask.g.started_at = time.monotonic()


def _log_when_sent(response: flask.Response) -> flask.Response:
    request, status = flask.request, response.status_code
    if _is_routine(request) and (status < 400 or status == 503):
        return response
    # Flask's request context has ended by the time that a stream does, so read it now.
    route = request.url_rule.rule if request.url_rule else _mask(request.path)
    model = f" {flask.g.model.name}" if "model" in flask.g else ""
    subject = f"{status} {_mask(request.method)} {route}{model}"
    started_at, meter = flask.g.started_at, flask.g.get("meter") or Meter(Caller())
    client = current_client()

    def write() -> None:
        # A stream can lose its client before the generation begins.
        left_before_start = response.is_streamed and not meter.timings and client.is_gone()
        failure = meter.failure or (CLIENT_GONE if left_before_start else status)
        facts = [*_count(meter), f"{time.monotonic() - started_at:.2f} s in all"]
        if failure == CLIENT_GONE:
            facts.append("dropped by the client")
        elif failure != status:
            facts.append(f"broken off with {failure}")
        elif meter.stop_type:
            facts.append(_ENDINGS[meter.stop_type])
        log.info("%s %s: %s", time.strftime("%H:%M:%S"), subject, ", ".join(facts))

    response.call_on_close(write)
    return response


def _is_routine(request: flask.Request) -> bool:
    """Whether it is a probe, a preflight, the web page's polling, or a gateway's own traffic."""
    if request.method == "OPTIONS" or request.blueprint == "gateway":
        return True
    return request.method != "POST" and (request.blueprint == "page" or request.path in PROBES)


def _mask(path: str) -> str:
    """Star out all but plain words. An unknown path is worth logging, but may hold an API key."""
    return "/".join(part if _PLAIN_WORD.fullmatch(part) else "*" for part in path.split("/", 8))


def _count(meter: Meter) -> Iterator[str]:
    if meter.num_prompt_tokens:
        num_cached = sum(each["cache_n"] for each in meter.timings)
        yield f"prompt {meter.num_prompt_tokens} ({num_cached} cached)"
    if meter.num_completion_tokens:
        yield f"reply {meter.num_completion_tokens}"
    first = meter.timings[0] if meter.timings else {}
    if "ttft_ms" in first:
        yield f"first token {first['ttft_ms'] / 1000:.2f} s"
    if per_token_ms := first.get("predicted_per_token_ms"):
        yield f"{1000 / per_token_ms:.1f} tokens/s"
