"""What residency.py knows of one local model: its state, its requests and what is asked of it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from llama_serve.api.core.catalog import LocalModel, State, UnloadedModel
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import ApiError, OwnError

RETRY_S = 5  # For this long after a failed load, requests get its error and start no other.


@dataclass(eq=False)
class Slot:
    """One local model of the settings, whether or not it is in memory."""

    entry: UnloadedModel  # its name and settings, and the metrics that outlast each load
    state: State = "unloaded"
    model: LocalModel | None = None
    users: set[Meter] = field(default_factory=set)  # the requests that hold a lease
    # Those that get one when it has loaded, and whether each will use it, unlike a poll.
    waiting: dict[Meter, bool] = field(default_factory=dict)
    last_used_at: float = 0.0
    keep_s: float | None = None  # in place of --idle_timeout, from a request's keep_alive
    must_load: bool = False
    is_ordered: bool = False  # The latest load was for `must_load`, and not for a request.
    must_unload: bool = False
    is_switched_off: bool = False  # by an admin. A model on demand never is.
    is_removed: bool = False
    failure: str = ""
    failed_at: float = -math.inf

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

    @property
    def is_wanted(self) -> bool:
        """Whether its load is worth unloading another model for."""
        return any(self.waiting.values()) or (self.is_ordered and not self.must_unload)

    @property
    def is_abandoned(self) -> bool:
        """Whether it would be unloaded as soon as it had loaded."""
        return self.must_unload and not self.waiting

    def turn_away(self, make_error: Callable[[], ApiError]) -> None:
        """End the requests that wait for the model."""
        for meter in self.waiting:
            meter.cancel(make_error())
        self.waiting.clear()

    def load_error(self) -> ApiError:
        error = OwnError(503, f"The model {self.entry.name} could not be loaded: {self.failure}")
        error.retry_after = str(RETRY_S)
        return error

    def no_room_error(self) -> ApiError:
        return OwnError(
            503, f"The model {self.entry.name} is not loaded, and a GET unloads no other"
        )

    def unloaded_error(self) -> ApiError:
        return OwnError(503, f"An admin has unloaded the model {self.entry.name}")
