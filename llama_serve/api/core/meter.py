"""One request's accounting: its caller, token counts, deadline and prefix cache salt."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import flask

from llama_serve.api.core.caller import Caller
from llama_serve.api.http.errors import CLIENT_GONE, ApiError, cause_of


@dataclass(slots=True)
class JobProgress:
    """How far one of a request's jobs has come, by the engine's latest report."""

    num_prompt_tokens: int
    repeats_prompt: bool  # It is a further choice for a prompt, which counts once.
    state: Literal["queued", "prefill", "decoding", "finished"] = "queued"
    num_processed: int = 0  # of the prompt, cached tokens included
    began_at: float | None = None  # when it first left the queue


class Meter:
    """Counts tokens and charges nobody. With --database, requests get charging.py's subclass."""

    def __init__(
        self, caller: Caller, cache_salt: bytes = b"", timeout_s: float | None = None
    ) -> None:
        self.caller = caller
        self.cache_salt = cache_salt
        self.timeout_s = timeout_s
        self.started_at = time.monotonic()
        self.num_prompt_tokens = 0
        self.num_completion_tokens = 0
        self.is_waiting_for_model = False  # while the model that it asks for loads
        self.model_name = ""  # once the model is chosen
        self.jobs: list[JobProgress] = []  # once they are sent to be generated
        self._cancellation: ApiError | None = None
        # For the request's line in the log:
        self.timings: list[dict[str, float]] = []  # of each prompt's first reply
        self.stop_type: str | None = None
        self.failure = 0  # the status of the error that cut the reply short, if any
        self.cause = ""  # of that error

    def admit(self, num_prompt_tokens: int, max_completion_tokens: int | None = None) -> None:
        """Reserve quota, or refuse the request. Call it before any work, and before headers go out.

        A request with several replies may call it for each, and the numbers add up.
        """

    def add(self, num_prompt_tokens: int, num_completion_tokens: int) -> None:
        """Count tokens as they accrue. It touches only memory."""
        self.num_prompt_tokens += num_prompt_tokens
        self.num_completion_tokens += num_completion_tokens

    def cancel(self, error: ApiError) -> None:
        """From any thread, have the request end with `error` at its next `check`."""
        self._cancellation = error

    @property
    def is_cancelled(self) -> bool:
        return self._cancellation is not None

    def queue_s(self) -> float | None:
        """The time from arrival until a job left the queue, or until now if none has.

        None if the request has sent no job to be generated, and waits for no model.
        """
        if not (self.jobs or self.is_waiting_for_model):
            return None
        times = (job.began_at for job in self.jobs if job.began_at is not None)
        return max(min(times, default=time.monotonic()) - self.started_at, 0.0)

    def check(self) -> None:
        """Raise if the request must end. Call it regularly while waiting or streaming."""
        if self._cancellation:
            raise self._cancellation
        if self.timeout_s and time.monotonic() - self.started_at > self.timeout_s:
            raise ApiError(408, f"The request ran past the server's limit of {self.timeout_s:g} s")

    def break_off(self, error: BaseException) -> None:
        """Record why the reply was cut short. GeneratorExit means that the client has gone."""
        if self.failure:  # One failure closes the generators behind it, too.
            return
        unforeseen = 500 if isinstance(error, Exception) else CLIENT_GONE
        self.failure = error.status if isinstance(error, ApiError) else unforeseen
        self.cause = cause_of(error) if isinstance(error, Exception) else ""

    def settle(self, model: str, replies: Sequence[str] = ()) -> None:
        """Make the charge durable, or raise 503. Only the first call counts.

        Call it before the reply's last bytes, and when the request breaks off.
        """

    def close(self) -> None:
        """Release what the request holds, once its response has ended. It never raises."""


def current_meter() -> Meter:
    """The current request's meter. Take it before streaming, which runs outside the request."""
    meter: Meter = flask.g.meter
    return meter
