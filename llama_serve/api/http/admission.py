"""The limit on requests, running and queued together. Each holds a thread while it lasts.

An owner that is alone may fill the queue. Extra places, beyond the limit, then let in the owners
that have less than their share, and the first is refused until the queue has drained to the limit.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flask

from llama_serve.api.core.catalog import Catalog, LocalModel
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings

DEFAULT_MAX_REQUESTS = 512
LARGEST_DEFAULT_BATCH = 256  # an embedding model's
EXTRA_PLACES = 64  # Half are kept for owners that have no request at all.


@dataclass(eq=False)
class _Place:
    """One admitted request."""

    owner: str
    weight: float
    num_replies: int = 0  # known only once the body has been read

    @property
    def size(self) -> int:
        return max(self.num_replies, 1)


class AdmissionLimit:
    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._places: set[_Place] = set()
        self._catalog = catalog
        self._lock = threading.Lock()
        batch_sizes = [model.max_batch_size for model in settings.local_models]
        self._num_local_models = len(batch_sizes)
        self._num_beyond_batches = settings.max_queue
        if self._num_beyond_batches is None:
            self._max_limit = max(DEFAULT_MAX_REQUESTS, 2 * sum(size or 0 for size in batch_sizes))
            return
        if settings.takes_members or any(model.upstreams for model in settings.models):
            self._num_beyond_batches += DEFAULT_MAX_REQUESTS  # Upstreams have queues of their own.
        # An upper bound, since threads are started before the models report their batch sizes.
        num_running = sum(size or LARGEST_DEFAULT_BATCH for size in batch_sizes)
        self._max_limit = num_running + self._num_beyond_batches

    @property
    def max_requests(self) -> int:
        """The most requests that can be admitted at once, and so the threads that they need."""
        return self._max_limit + EXTRA_PLACES

    @property
    def num_admitted(self) -> int:
        return len(self._places)

    def acquire(self, meter: Meter) -> Callable[[], None]:
        """Take a place for the request, or raise 503. Return the function that releases it."""
        limit, place = self._current_limit(), _Place(meter.caller.owner, meter.caller.weight)
        with self._lock:
            if not self._has_room(place, limit):
                # The Continue editor extension retries when it reads "overloaded".
                raise ApiError(
                    503,
                    f"The server is overloaded with {limit} requests; try again, or raise "
                    "--max_queue",
                )
            self._places.add(place)
        flask.g.queue_place = place
        return partial(self._release, place)

    def _has_room(self, new: _Place, limit: int) -> bool:
        weights = {place.owner: place.weight for place in (*self._places, new)}
        if len(weights) == 1:
            return len(self._places) < limit
        if sum(place.size for place in self._places) < limit:
            return True
        if not (held := sum(place.size for place in self._places if place.owner == new.owner)):
            return len(self._places) < limit + EXTRA_PLACES
        share = limit * new.weight / sum(weights.values())
        return held + 1 <= share and len(self._places) < limit + EXTRA_PLACES // 2

    def _release(self, place: _Place) -> None:
        with self._lock:
            self._places.discard(place)

    def _current_limit(self) -> int:
        if self._num_beyond_batches is None:
            return self._max_limit
        local = [model for model in self._catalog.models if isinstance(model, LocalModel)]
        # A model that is not loaded has a place for the request that will load it.
        num_unloaded = max(self._num_local_models - len(local), 0)
        num_running = sum(model.limits.max_batch_size for model in local) + num_unloaded
        return min(num_running + self._num_beyond_batches, self._max_limit)


def count_reply() -> None:
    """Count one of the current request's replies towards its owner's share of the queue."""
    if place := flask.g.get("queue_place"):
        place.num_replies += 1
