"""What residency.py knows of one local model: its state, its requests and what is asked of it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from llama_serve.api.core.catalog import LocalModel, State, UnloadedModel
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import ApiError

RETRY_S = 5  # For this long after a failed load, requests get its error and start no other.


@dataclass(eq=False)
class Slot:
    """One local model of the settings, whether or not it is in memory."""

    entry: UnloadedModel  # its name and settings, and the metrics that outlast each load
    state: State = "unloaded"
    model: LocalModel | None = None
    users: set[Meter] = field(default_factory=set)  # the requests that hold a lease
    waiting: set[Meter] = field(default_factory=set)  # those that get one when it has loaded
    last_used_at: float = 0.0
    keep_s: float | None = None  # in place of --idle_timeout, from a request's keep_alive
    must_load: bool = False
    must_unload: bool = False
    is_switched_off: bool = False  # by an admin. A model on demand never is.
    is_removed: bool = False
    failure: str = ""
    failed_at: float = -math.inf
    num_loads: int = 0  # that have ended, well or badly

    @property
    def is_on_demand(self) -> bool:
        return self.entry.settings.load == "on_demand"

    @property
    def expires_at(self) -> float:
        """When it will be unloaded for being idle, if no request comes or goes on."""
        keep_s = self.entry.settings.idle_timeout if self.keep_s is None else self.keep_s
        if keep_s < 0 or not self.is_on_demand:
            return math.inf
        return (time.monotonic() if self.users else self.last_used_at) + keep_s

    @property
    def is_staying(self) -> bool:
        """Whether it is loading or loaded, and nobody has asked to unload it."""
        return self.state in ("loading", "loaded") and not self.must_unload

    def turn_away(self, make_error: Callable[[], ApiError]) -> None:
        """End the requests that wait for the model."""
        for meter in self.waiting:
            meter.cancel(make_error())
        self.waiting.clear()

    def load_error(self) -> ApiError:
        error = ApiError(503, f"The model {self.entry.name} could not be loaded: {self.failure}")
        error.retry_after = str(RETRY_S)
        return error

    def unloaded_error(self) -> ApiError:
        return ApiError(503, f"An admin has unloaded the model {self.entry.name}")
