"""Ollama's `keep_alive`: how long a model on demand stays loaded after the request."""

import re
from datetime import UTC, datetime

import flask

from llama_serve.api.core.catalog import Model, Need, current_catalog
from llama_serve.api.core.residency import current_residency
from llama_serve.api.http.body import Json, json_response, read_body
from llama_serve.errors import InputError

FOR_EVER = -1.0
MAX_KEEP_S = 1e9  # A longer time counts as for ever.
# Go's durations, such as "1h30m". A bare number is seconds.
_UNITS_S = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9, "": 1}
_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_PART = re.compile(rf"{_NUMBER}(h|ms|us|µs|ns|m|s|\Z)")
_DURATION = re.compile(rf"[-+]?(?:{_PART.pattern}){{1,8}}")
_EMPTY_REPLIES: dict[str, Json] = {
    "/api/chat": {"message": {"role": "assistant", "content": ""}},
    "/api/generate": {"response": ""},
}


def apply(need: Need) -> flask.Response | None:
    """Note the request's keep_alive. Answer one that only asks to unload, without loading."""
    body = read_body()
    if (given := body.get("keep_alive")) is None:
        return None
    reply = _EMPTY_REPLIES.get(str(flask.request.url_rule))
    is_empty = reply and not any(map(body.get, ("messages", "prompt", "suffix")))
    model = current_catalog().choose_for_request("any" if is_empty else need)
    if not _is_on_demand(model):
        return None
    flask.g.keep_s = keep_s = parse_duration(given)
    if keep_s or not (reply and is_empty):
        return None
    flask.g.model = model
    current_residency().expire(model.name)
    stamp = {"model": model.name, "created_at": datetime.now(UTC)}
    return json_response(stamp | reply | {"done": True, "done_reason": "unload"})


def parse_duration(given: object) -> float:
    """Return seconds, or FOR_EVER, for which any negative value stands."""
    if isinstance(given, str) and _DURATION.fullmatch(given):
        seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _PART.findall(given))
        given = -seconds if given[0] == "-" else seconds
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise InputError('keep_alive: it must be seconds, or a duration such as "5m" or "1h30m"')
    return float(given) if 0 <= given <= MAX_KEEP_S else FOR_EVER


def _is_on_demand(model: Model) -> bool:
    return model.settings.load == "on_demand" and not model.settings.upstreams
