"""One model's totals since start-up. They are updated once per reply, and never per token."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping

from prometheus_client import Histogram

SUMMED = (
    "prompt_n",
    "cache_n",
    "prompt_ms",
    "predicted_n",
    "predicted_ms",
    "draft_n",
    "draft_n_accepted",
)
BUCKETS_S = [step * 10.0**power / 1000 for power in range(5) for step in (1, 2, 5)]  # 1 ms to 50 s

Timings = Mapping[str, float]  # The keys are llama-server's, and `ttft_ms`.
Progress = Callable[[], Timings]  # of a reply under way; any thread may call it


class Metrics:
    def __init__(self) -> None:
        self.time_to_first_token = _histogram(
            "time_to_first_token", "From a request's arrival to its first token"
        )
        self.time_per_token = _histogram("time_per_token", "A reply's mean time between tokens")
        self.queue_time = _histogram("queue_time", "From a request's arrival to its first step")
        self._sums: defaultdict[str, float] = defaultdict(int)
        self._under_way: set[Progress] = set()
        self._lock = threading.Lock()

    def watch(self, progress: Progress) -> None:
        """Include a running reply in `live_sums` until it is counted."""
        with self._lock:
            self._under_way.add(progress)

    def unwatch(self, progress: Progress) -> None:
        with self._lock:
            self._under_way.discard(progress)

    def count(self, timings: Timings, watched: Progress | None = None) -> None:
        """Add a reply to the totals. Call it once for each reply, however that ended."""
        with self._lock:
            self._under_way.discard(watched)
            self._sums["replies"] += 1
            for key in SUMMED:
                self._sums[key] += timings.get(key, 0)
        if "ttft_ms" in timings:
            self.time_to_first_token.observe(timings["ttft_ms"] / 1000)
        if per_token_ms := timings.get("predicted_per_token_ms"):
            self.time_per_token.observe(per_token_ms / 1000)

    def sums(self) -> defaultdict[str, float]:
        with self._lock:
            return self._sums.copy()

    def live_sums(self) -> defaultdict[str, float]:
        """The totals with the running replies added, at the caller's cost and not the streams'."""
        with self._lock:
            sums, under_way = self._sums.copy(), list(self._under_way)
        for timings in (progress() for progress in under_way):
            for key in SUMMED:
                sums[key] += timings.get(key, 0)
        return sums


def _histogram(name: str, meaning: str) -> Histogram:
    return Histogram(f"llama_serve:{name}_seconds", meaning, buckets=BUCKETS_S, registry=None)
