"""What a forwarded request has cost and said, as far as its upstream's reply shows.

llama_serve's own counts come first, then the dialect's usage. Until either comes, we estimate.
"""

import time
from collections import defaultdict
from collections.abc import Iterator

from llama_serve.api.core.catalog import Model
from llama_serve.api.core.meter import Meter
from llama_serve.api.gateway.events import choices, part
from llama_serve.api.gateway.request import BYTES_PER_TOKEN, ClientRequest
from llama_serve.api.http.body import Json, encode

MAX_TOKEN_CHARS = 16  # An event's text counts as one token, unless it is longer than this.

# Where the dialects keep what the model wrote.
_HOLDERS = frozenset({"delta", "message", "content", "tool_calls", "function", "output"})
_TEXTS = frozenset(
    {"content", "text", "response", "delta", "reasoning_content", "reasoning", "thinking"}
    | {"arguments", "input", "partial_json"}
)
_INPUTS = (
    "prompt_tokens",
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
)


class UsageEstimate:
    def __init__(self, meter: Meter, model: Model, request: ClientRequest) -> None:
        self.counts = 0, 0  # of the prompt and the completion, as the meter has them
        self._meter, self._model = meter, model
        self._estimate, self._is_charged = request.estimated_tokens, request.is_charged
        self.restart()
        model.metrics.watch(self._measures)

    def restart(self) -> None:
        """A failed attempt costs the client nothing."""
        self._has_exact_counts = False
        self._texts: defaultdict[int, list[str]] = defaultdict(list)  # by reply
        self._native_counts: dict[int, tuple[int, int]] = {}  # llama.cpp counts each reply apart
        self._timings: Json = {}
        self._first_at = self._last_at = 0.0
        self._charge(0, 0)

    def assume_prompt(self) -> None:
        self._charge(self.counts[0] or self._estimate, self.counts[1])

    def take_counts(self, counts: tuple[int, int] | None) -> None:
        if counts:
            self._charge(*counts)
            self._has_exact_counts = True

    def take_event(self, event: Json, is_streamed: bool) -> None:
        num_estimated = 0
        if not str(event.get("type")).endswith(".done"):  # those repeat what the deltas said
            for holder in choices(event) or [event]:
                if text := "".join(_texts(holder)):
                    # Anthropic's index is that of a block.
                    self._texts[0 if "type" in event else _count(holder, "index")].append(text)
                    is_one = len(text) <= MAX_TOKEN_CHARS and is_streamed
                    num_estimated += 1 if is_one else -(-len(text) // BYTES_PER_TOKEN)
        if num_estimated and is_streamed:
            self._last_at = time.monotonic()
            self._first_at = self._first_at or self._last_at
        self._timings = part(event, "timings") or self._timings
        if not self._has_exact_counts:
            num_prompt, num_completion = self._reported(event)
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

    def _reported(self, event: Json) -> tuple[int, int]:
        """The counts in an event, with 0 for one that it lacks."""
        if "tokens_predicted" in event:
            counts = _count(event, "tokens_evaluated"), _count(event, "tokens_predicted")
            self._native_counts[_count(event, "index")] = counts
            prompts, completions = zip(*self._native_counts.values(), strict=True)
            return sum(prompts), sum(completions)
        for holder in (event, part(event, "message"), part(event, "response")):
            if usage := part(holder, "usage"):
                num_completion = _count(usage, "completion_tokens") or _count(
                    usage, "output_tokens"
                )
                num_prompt = _count(usage, _INPUTS[0]) or sum(_count(usage, n) for n in _INPUTS)
                rest = max(_count(usage, "total_tokens") - num_completion, 0)  # as rerankers give
                return num_prompt or rest, num_completion
        return _count(event, "prompt_eval_count"), _count(event, "eval_count")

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
        num_cached = min(_count(self._timings, "cache_n"), num_prompt)
        counts = {"cache_n": num_cached, "prompt_n": num_prompt - num_cached}
        return measures | counts | {"predicted_n": num_completion}


def _count(holder: Json, name: str) -> int:
    value = holder.get(name)
    return value if type(value) is int and 0 <= value < 2**40 else 0


def _texts(holder: Json) -> Iterator[str]:
    for name, value in holder.items():
        if isinstance(value, str):
            if name in _TEXTS:
                yield value
        elif value and name in ("arguments", "input"):  # a whole call's, as an object
            yield encode(value).decode()
        elif name in _HOLDERS:
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict):
                    yield from _texts(item)
