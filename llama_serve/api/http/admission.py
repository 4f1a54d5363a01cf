"""The limit on requests, running and queued together. Each holds a thread while it lasts."""

import threading
from collections.abc import Callable

from llama_serve.api.core.catalog import Catalog, LocalModel
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings

DEFAULT_MAX_REQUESTS = 512
LARGEST_DEFAULT_BATCH = 256  # an embedding model's


class AdmissionLimit:
    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self.num_admitted = 0
        self._catalog = catalog
        self._lock = threading.Lock()
        batch_sizes = [model.max_batch_size for model in settings.local_models]
        self._num_beyond_batches = settings.max_queue
        if self._num_beyond_batches is None:
            self.max_requests = max(
                DEFAULT_MAX_REQUESTS, 2 * sum(size or 0 for size in batch_sizes)
            )
            return
        if settings.takes_members or any(model.upstreams for model in settings.models):
            self._num_beyond_batches += DEFAULT_MAX_REQUESTS  # Upstreams have queues of their own.
        # An upper bound, since threads are started before the models report their batch sizes.
        num_running = sum(size or LARGEST_DEFAULT_BATCH for size in batch_sizes)
        self.max_requests = num_running + self._num_beyond_batches

    def acquire(self, meter: Meter) -> Callable[[], None]:
        """Take a place for the request, or raise 503. Return the function that releases it."""
        limit = self._current_limit()
        with self._lock:
            if self.num_admitted >= limit:
                # The Continue editor extension retries when it reads "overloaded".
                raise ApiError(
                    503,
                    f"The server is overloaded with {limit} requests; try again, or raise "
                    "--max_queue",
                )
            self.num_admitted += 1
        return self._release

    def _release(self) -> None:
        with self._lock:
            self.num_admitted -= 1

    def _current_limit(self) -> int:
        if self._num_beyond_batches is None:
            return self.max_requests
        local = (model for model in self._catalog.models if isinstance(model, LocalModel))
        return sum(model.limits.max_batch_size for model in local) + self._num_beyond_batches
