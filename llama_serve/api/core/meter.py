"""One request's account: what it has used, how long it may last, and whose cache it shares."""

import time
from collections.abc import Sequence

import flask

from llama_serve.api.http.errors import CLIENT_GONE, ApiError


class Meter:
    """This one counts, but charges nobody. With a database, requests get charging.py's."""

    def __init__(self, cache_salt: bytes = b"", timeout_s: float | None = None) -> None:
        self.cache_salt = cache_salt
        self.timeout_s = timeout_s
        self.started_at = time.monotonic()
        self.num_prompt_tokens = 0
        self.num_completion_tokens = 0
        # For the request's line in the log:
        self.timings: list[dict[str, float]] = []  # of each prompt's first reply
        self.stop_type: str | None = None
        self.failure = 0  # the status of what broke the reply off

    def admit(self, num_prompt_tokens: int, max_completion_tokens: int | None = None) -> None:
        """Call it before any work, and before headers are sent: it may refuse the request.

        A request with several replies may call it for each, and the numbers add up.
        """

    def add(self, num_prompt_tokens: int, num_completion_tokens: int) -> None:
        """Count tokens as they accrue. It touches only memory."""
        self.num_prompt_tokens += num_prompt_tokens
        self.num_completion_tokens += num_completion_tokens

    def check(self) -> None:
        """Call it while waiting or streaming: it raises if the request must end."""
        if self.timeout_s and time.monotonic() - self.started_at > self.timeout_s:
            raise ApiError(408, f"The request ran past the server's limit of {self.timeout_s:g} s")

    def break_off(self, error: BaseException) -> None:
        """GeneratorExit, which is no Exception, ends a stream whose client has gone."""
        unforeseen = 500 if isinstance(error, Exception) else CLIENT_GONE
        self.failure = error.status if isinstance(error, ApiError) else unforeseen

    def settle(self, model: str, replies: Sequence[str] = ()) -> None:
        """Make the charge durable, or raise 503. Only the first call counts.

        Call it before the reply's last bytes, and when the request breaks off.
        """

    def close(self) -> None:
        """The response has ended. It never raises."""


def current_meter() -> Meter:
    """The meter of the request in hand. Take it before streaming, which has no such request."""
    meter: Meter = flask.g.meter
    return meter
