"""The server's totals over all models: requests by status, and tokens by key."""

import threading
from collections import Counter

import flask

from llama_serve.api.core.caller import Caller
from llama_serve.api.http.outcomes import Outcome, report_outcome


class Traffic:
    def __init__(self) -> None:
        self._statuses: Counter[int] = Counter()
        # By the key's owner and name, and the kind of token. Callers without a key are left out,
        # since their addresses have no bound.
        self._tokens: Counter[tuple[str, str, str]] = Counter()
        self._lock = threading.Lock()

    def count_when_sent(self, response: flask.Response) -> flask.Response:
        report_outcome(response, self._count)
        return response

    def _count(self, outcome: Outcome) -> None:
        meter, caller = outcome.meter, outcome.meter.caller
        with self._lock:
            self._statuses[outcome.status] += 1
            if caller.name and (meter.num_prompt_tokens or meter.num_completion_tokens):
                self._tokens[caller.owner, caller.name, "prompt"] += meter.num_prompt_tokens
                self._tokens[caller.owner, caller.name, "completion"] += meter.num_completion_tokens

    def requests_by_status(self) -> Counter[int]:
        with self._lock:
            return self._statuses.copy()

    def tokens_by_key(self, reader: Caller) -> Counter[tuple[str, str]]:
        """Tokens by key name and kind. A key that is only for the models sees only its own."""
        visible: Counter[tuple[str, str]] = Counter()
        with self._lock:
            for (owner, name, kind), num_tokens in self._tokens.items():
                if reader.access != "models" or owner == reader.owner:
                    visible[name, kind] += num_tokens
        return visible


def current_traffic() -> Traffic:
    traffic: Traffic = flask.current_app.extensions["traffic"]
    return traffic
