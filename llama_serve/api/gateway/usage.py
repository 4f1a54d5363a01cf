"""A forwarded request's token counts and reply texts, as far as the upstream's answer shows them.

A llama_serve upstream's exact counts come first, then the dialect's usage, then an estimate.
"""

import time
from collections import defaultdict

from llama_serve.api.core.catalog import Model
from llama_serve.api.core.meter import Meter
from llama_serve.api.dialects.base import EventInfo, count
from llama_serve.api.gateway.request import BYTES_PER_TOKEN, ClientRequest
from llama_serve.api.http.body import Json

MAX_TOKEN_CHARS = 16  # An event's text counts as one token, unless it is longer than this.


class UsageEstimate:
    def __init__(self, meter: Meter, model: Model, request: ClientRequest) -> None:
        self.counts = 0, 0  # of the prompt and the completion, as the meter has them
        self._meter, self._model = meter, model
        self._estimate, self._is_charged = request.estimated_tokens, request.spec is not None
        self.restart()
        model.metrics.watch(self._measures)

    def restart(self) -> None:
        """Forget the attempt so far, since one that fails costs the client nothing."""
        self._has_exact_counts = False
        self._texts: defaultdict[int, list[str]] = defaultdict(list)  # by reply
        self._reported: dict[int, tuple[int, int]] = {}  # by EventInfo.usage_index
        self._timings: Json = {}
        self._first_at = self._last_at = 0.0
        self._charge(0, 0)

    def assume_prompt(self) -> None:
        self._charge(self.counts[0] or self._estimate, self.counts[1])

    def take_counts(self, counts: tuple[int, int] | None) -> None:
        if counts:
            self._charge(*counts)
            self._has_exact_counts = True

    def take_event(self, event: Json, info: EventInfo, is_streamed: bool) -> None:
        num_estimated = 0
        for index, text in info.texts.items():
            if text:
                self._texts[index].append(text)
                is_one = len(text) <= MAX_TOKEN_CHARS and is_streamed
                num_estimated += 1 if is_one else -(-len(text) // BYTES_PER_TOKEN)
        if num_estimated and is_streamed:
            self._last_at = time.monotonic()
            self._first_at = self._first_at or self._last_at
        if isinstance(timings := event.get("timings"), dict):  # llama-server adds them to any API
            self._timings = timings
        if not self._has_exact_counts:
            num_prompt = num_completion = 0
            if any(info.usage):
                self._reported[info.usage_index] = info.usage
                num_prompt, num_completion = map(sum, zip(*self._reported.values(), strict=True))
            self._charge(
                num_prompt or self.counts[0] or self._estimate,
                num_completion or self.counts[1] + num_estimated,
            )

    def settle(self) -> None:
        if any(self.counts):
            self._model.metrics.count(measures := self._measures(), self._measures)
            self._meter.timings.append(measures)
        else:
            self._model.metrics.unwatch(self._measures)
        replies = ["".join(self._texts[index]) for index in sorted(self._texts)]
        self._meter.settle(self._model.name, replies)

    def _charge(self, num_prompt_tokens: int, num_completion_tokens: int) -> None:
        if not self._is_charged:
            return
        self._meter.add(num_prompt_tokens - self.counts[0], num_completion_tokens - self.counts[1])
        self.counts = num_prompt_tokens, num_completion_tokens

    def _measures(self) -> dict[str, float]:
        num_prompt, num_completion = self.counts
        measures: dict[str, float] = {}
        if self._first_at:
            elapsed_ms = 1000 * (self._last_at - self._first_at)
            measures = {
                "ttft_ms": 1000 * (self._first_at - self._meter.started_at),
                "predicted_ms": elapsed_ms,
                "predicted_per_token_ms": elapsed_ms / max(num_completion - 1, 1),
            }
        measures |= {k: v for k, v in self._timings.items() if type(v) in (int, float) and v >= 0}
        num_cached = min(count(self._timings, "cache_n"), num_prompt)
        counts = {"cache_n": num_cached, "prompt_n": num_prompt - num_cached}
        return measures | counts | {"predicted_n": num_completion}
