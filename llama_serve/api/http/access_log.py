"""The access log: one line for each request, when it ends.

A line holds nothing that the client wrote but the method, the route and the client's own id.
"""

import json
import logging
import re
import time
from typing import Any

import flask

from llama_serve.api.http.errors import CLIENT_GONE
from llama_serve.api.http.outcomes import Outcome, report_outcome
from llama_serve.api.http.settings import current_settings

log = logging.getLogger(__name__)

_ENDINGS = {"eos": "end of turn", "word": "stop string", "limit": "token limit"}
_PLAIN_NAME = re.compile(r"\w[\w.@#+-]*")
_PHRASES = {  # of a line of text, by the facts that each needs
    "prompt_tokens": "prompt {prompt_tokens} ({cached_tokens} cached)",
    "completion_tokens": "reply {completion_tokens}",
    "queue_s": "queued {queue_s:.2f} s",
    "first_token_s": "first token {first_token_s:.2f} s",
    "tokens_per_s": "{tokens_per_s:.1f} tokens/s",
    "duration_s": "{duration_s:.2f} s in all",
    "ending": "{ending}",
    "error": "error: {error}",
}


def log_when_sent(response: flask.Response) -> flask.Response:
    if not current_settings().quiet:
        report_outcome(response, _write)
    return response


def _write(outcome: Outcome) -> None:
    facts = _facts(outcome)
    key = facts.get("key", "-")
    subject = [
        time.strftime("%Y-%m-%d %H:%M:%S"),
        outcome.id,
        outcome.client_id and f"({json.dumps(outcome.client_id)})",
        key if "key" not in facts or _PLAIN_NAME.fullmatch(key) else json.dumps(key),
        f"{outcome.sent_status} {outcome.method} {outcome.route}",
        outcome.model,
    ]
    phrases = (phrase.format_map(facts) for name, phrase in _PHRASES.items() if name in facts)
    log.info("%s: %s", " ".join(filter(None, subject)), ", ".join(phrases), extra={"facts": facts})


def _facts(outcome: Outcome) -> dict[str, Any]:
    """The line's fields in JSON. Those that do not apply to the request are left out."""
    meter = outcome.meter
    first = meter.timings[0] if meter.timings else {}
    num_cached = sum(each["cache_n"] for each in meter.timings)
    per_token_ms = first.get("predicted_per_token_ms")
    facts = {
        "id": outcome.id,
        "client_id": outcome.client_id,
        "key": meter.caller.name,
        "status": outcome.sent_status,
        "final_status": outcome.status,
        "method": outcome.method,
        "route": outcome.route,
        "model": outcome.model,
        "prompt_tokens": meter.num_prompt_tokens or None,
        "cached_tokens": num_cached if meter.num_prompt_tokens else None,
        "completion_tokens": meter.num_completion_tokens or None,
        "queue_s": meter.queue_s(),
        "first_token_s": first["ttft_ms"] / 1000 if "ttft_ms" in first else None,
        "tokens_per_s": 1000 / per_token_ms if per_token_ms else None,
        "duration_s": outcome.duration_s,
        "ending": _ending(outcome),
        "error": "" if outcome.status == CLIENT_GONE else outcome.cause,
    }
    return {
        name: round(value, 4) if isinstance(value, float) else value
        for name, value in facts.items()
        if value not in (None, "")
    }


def _ending(outcome: Outcome) -> str:
    if outcome.status == CLIENT_GONE:
        return "dropped by the client"
    if outcome.status != outcome.sent_status:
        return f"broken off with {outcome.status}"
    return _ENDINGS.get(outcome.meter.stop_type or "", "")
