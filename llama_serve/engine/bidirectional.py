"""Scheduling for models in which an image's rows attend to each other both ways (Gemma 3 and 4).

A row's KV then depends on the later rows of its span, so no chunk may end inside one. A chunk may
begin there, after a prefix cache hit, since the cached rows were computed with the whole span.

A chunk that would end inside a span runs on to the span's end, beyond its share of the token
budget. The excess is a debt, which later steps' budgets pay off before another chunk may do the
same. So other requests get as many steps as if the image had been cut.
"""

from llama_serve.engine.batch import Batch
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.images import ImageError, ImageSpans, Span
from llama_serve.engine.request import Request
from llama_serve.ipc.messages import Job
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.step import count_blocks

MAX_SPAN_TOKENS = 1120  # Gemma 4's largest image


def count_largest_step(model: Decoder, max_token_budget: int, max_batch_size: int) -> int:
    """Return the most tokens that a step of the model may have, which its runner must hold."""
    if not model.has_bidirectional_images:
        return max_token_budget
    return max(max_token_budget, MAX_SPAN_TOKENS + max_batch_size)


def require_room(job: Job, cache: CacheManager) -> None:
    """Raise ImageError if no step could compute one of the job's spans, even on an idle server."""
    num_tokens = ImageSpans(job.images).max_uncut_tokens
    problem = f"this model computes an image in one step, and one of {num_tokens} tokens"
    if num_tokens > MAX_SPAN_TOKENS:
        raise ImageError(f"{problem} is over the limit of {MAX_SPAN_TOKENS}")
    num_blocks = count_blocks(len(job.prompt) + job.max_tokens)
    if any(min(num_blocks, g.count_needed(num_tokens)) > g.pool.num_blocks for g in cache.sliding):
        raise ImageError(
            f"{problem} does not fit its sliding window's KV cache; lower --image_max_tokens or "
            "--max_seq_len, or raise --memory_fraction"
        )


class BidirectionalBatch(Batch):
    """A Batch whose chunks never end inside a span. Its steps keep to `count_largest_step`."""

    _token_budget = 0  # of the step that is being planned
    _debt = 0  # in tokens

    def begin_step(self, token_budget: int, max_decodes: int | None) -> None:
        super().begin_step(token_budget, max_decodes)
        self._token_budget, self._debt = token_budget, max(self._debt - token_budget, 0)

    def reserve_next(self, request: Request) -> bool:
        """If the next token is in a span whose turn has come, give slots to all of the span."""
        span = _find_cut_span(request, request.num_computed_tokens + 1)
        if not span or self._debt:
            return super().reserve_next(request)
        return self.cache.reserve(request, span.stop) == span.stop

    def prefill(self, request: Request, max_tokens: int) -> int:
        start = request.num_computed_tokens
        stop = start + max_tokens
        if (span := _find_cut_span(request, stop)) and not self._debt:
            num_planned = self._token_budget - self.num_spare_tokens
            largest_step = max(self._token_budget, MAX_SPAN_TOKENS + self.max_size)
            stop = min(span.stop, start + largest_step - num_planned)
        stop = min(stop, self.cache.count_room(request))
        if span := _find_cut_span(request, stop):
            stop = max(span.start, start)
        num_tokens = super().prefill(request, stop - start)
        self._debt += max(num_tokens - max_tokens, 0)
        self.num_spare_tokens = max(self.num_spare_tokens, 0)
        return num_tokens


def _find_cut_span(request: Request, stop: int) -> Span | None:
    """Return the span that a chunk which ends before position `stop` would cut."""
    return next(request.images.within(stop, stop), None) if request.images else None
