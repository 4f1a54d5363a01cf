"""Prometheus's view of one model, under llama-server's names so that its dashboards fit."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# For each key of a reply's `timings`: the counter that sums it, and its help.
_COUNTERS = {
    "prompt_n": ("prompt_tokens_total", "Prompt tokens computed"),
    "cache_n": ("prompt_tokens_cached_total", "Prompt tokens taken from the cache"),
    "prompt_ms": ("prompt_seconds_total", "Time to the first token"),
    "predicted_n": ("tokens_predicted_total", "Tokens generated"),
    "predicted_ms": ("tokens_predicted_seconds_total", "Time from the first token to the last"),
    "draft_n": ("spec_decode_num_draft_tokens_total", "Guesses tried"),
    "draft_n_accepted": ("spec_decode_num_accepted_tokens_total", "Guesses that were right"),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._counters = {
            key: Counter(f"llamacpp:{name}", meaning, registry=registry)
            for key, (name, meaning) in _COUNTERS.items()
        }
        self._running = Gauge("llamacpp:requests_processing", "In the batch", registry=registry)
        self._queued = Gauge("llamacpp:requests_deferred", "In the queue", registry=registry)

    def count(self, timings: Mapping[str, float]) -> None:
        """Once for each reply, however it ended. So a token costs nothing here."""
        for key, counter in self._counters.items():
            counter.inc(timings.get(key, 0) / (1000 if key.endswith("_ms") else 1))

    def render(self, num_jobs: int, max_batch_size: int) -> bytes:
        self._running.set(min(num_jobs, max_batch_size))
        self._queued.set(max(num_jobs - max_batch_size, 0))
        return generate_latest(self._registry)
