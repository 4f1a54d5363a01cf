"""What became of a request, once its response has ended. The log and the metrics both read it."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import flask
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from llama_serve.api.core.caller import Caller
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import CLIENT_GONE, cause_of
from llama_serve.api.http.request_ids import current_client_id, current_request_id
from llama_serve.api.http.waitress import current_client

PROBES = ("/health", "/metrics", "/v1/metrics", "/slots", "/admin/requests")
_PLAIN_WORD = re.compile(r"[A-Za-z_.]{0,20}|v\d")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    id: str
    client_id: str
    method: str
    route: str
    model: str
    sent_status: int  # in the response's headers
    status: int  # `sent_status`, unless a stream broke off or the client left
    cause: str  # of an error
    duration_s: float
    meter: Meter


class App(flask.Flask):
    """Notes each request's arrival and its error, whichever dialect's handler answers that."""

    def preprocess_request(self) -> ResponseReturnValue | None:
        flask.g.started_at = time.monotonic()
        return super().preprocess_request()

    def handle_user_exception(self, e: Exception) -> HTTPException | ResponseReturnValue:
        flask.g.cause = cause_of(e)
        response = super().handle_user_exception(e)
        # Its frames may hold the error. Such a cycle would keep the body until a collection.
        e.__traceback__ = None
        return response


def report_outcome(response: flask.Response, listener: Callable[[Outcome], None]) -> None:
    """Call `listener` when the response has ended, except for a probe or poll that went well."""
    request, g, status = flask.request, flask.g, response.status_code
    if _is_routine(request) and (status < 400 or status == 503):
        return
    # Flask's request context has ended by the time that a stream does, so read it now.
    request_id, client_id, client = current_request_id(), current_client_id(), current_client()
    method = _mask(request.method)
    route = request.url_rule.rule if request.url_rule else _mask(request.path)
    model = g.model.name if "model" in g else ""
    meter = g.get("meter") or Meter(g.get("caller") or Caller())
    started_at, cause = g.started_at, g.get("cause", "")
    is_streamed = response.is_streamed  # With the response itself, `report` would make a cycle.

    def report() -> None:
        # A stream can lose its client before the generation begins.
        left_before_start = is_streamed and not meter.timings and client.is_gone()
        listener(
            Outcome(
                id=request_id,
                client_id=client_id,
                method=method,
                route=route,
                model=model,
                sent_status=status,
                status=meter.failure or (CLIENT_GONE if left_before_start else status),
                cause=meter.cause or cause,
                duration_s=time.monotonic() - started_at,
                meter=meter,
            )
        )

    response.call_on_close(report)


def _is_routine(request: flask.Request) -> bool:
    """Whether it is a probe, a preflight, the web page's polling, or a gateway's own traffic."""
    if request.method == "OPTIONS" or request.blueprint == "gateway":
        return True
    if request.endpoint == "page.markdown":  # several times a second while a reply streams
        return True
    return request.method != "POST" and (request.blueprint == "page" or request.path in PROBES)


def _mask(path: str) -> str:
    """Star out all but plain words. An unknown path is worth logging, but may hold an API key."""
    return "/".join(part if _PLAIN_WORD.fullmatch(part) else "*" for part in path.split("/", 8))
