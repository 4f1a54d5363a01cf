"""Scheduling for models in which an image's rows attend to each other both ways (Gemma 3 and 4).

A row's KV then depends on the later rows of its span, so no chunk may end inside one. A chunk may
begin there, after a prefix cache hit, since the cached rows were computed with the whole span.

A chunk that would end inside a span runs on to the span's end, beyond its share of the token
budget. The excess is a debt, which later steps' budgets pay off before another chunk may do the
same. So other requests get as many steps as if the image had been cut. A request that had to wait
gets the first chunk of a later step, in which its span is sure to fit.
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

    def __init__(self, cache: CacheManager, max_size: int) -> None:
        super().__init__(cache, max_size)
        self._debt = 0  # in tokens
        self._stalled: list[Request] = []  # those that were refused a span, earliest first
        # The step that is being planned:
        self._token_budget = 0
        self._may_exceed = True
        self._first: Request | None = None  # No chunk may come before this request's.

    def begin_step(self, token_budget: int, max_decodes: int | None) -> None:
        super().begin_step(token_budget, max_decodes)
        self._token_budget, self._may_exceed = token_budget, not self._debt
        self._debt = max(self._debt - token_budget, 0)
        # At least every other step keeps the policy's order.
        may_reorder = self._stalled and self._may_exceed and not self._first
        self._first = self._stalled[0] if may_reorder else None

    def reserve_next(self, request: Request) -> bool:
        """If the next token is in a span whose turn has come, give slots to all of the span."""
        span = _find_cut_span(request, request.num_computed_tokens + 1)
        if span and self._may_exceed and self._first in (None, request):
            return self.cache.reserve(request, span.stop) == span.stop
        return super().reserve_next(request)

    def prefill(self, request: Request, max_tokens: int) -> int:
        if self._first in self._stalled and request is not self._first:
            return 0
        start = request.num_computed_tokens
        num_tokens = super().prefill(request, self._find_stop(request, start + max_tokens) - start)
        if num_tokens > max_tokens:
            self._debt, self._may_exceed = num_tokens - max_tokens, False
            self.num_spare_tokens = max(self.num_spare_tokens, 0)
        if num_tokens and request in self._stalled:
            self._stalled.remove(request)
        elif not num_tokens and request not in self._stalled and _find_cut_span(request, start + 1):
            self._stalled.append(request)
        return num_tokens

    def remove(self, request: Request) -> None:
        super().remove(request)
        if request in self._stalled:
            self._stalled.remove(request)

    def _find_stop(self, request: Request, stop: int) -> int:
        """Move a chunk's end out of any span: to the span's end if that fits, or else back."""
        if not request.images:
            return stop
        start = request.num_computed_tokens
        if self._may_exceed and (span := _find_cut_span(request, stop)):
            largest_step = max(self._token_budget, MAX_SPAN_TOKENS + self.max_size)
            num_planned = self._token_budget - self.num_spare_tokens
            stop = min(span.stop, start + largest_step - num_planned)
        stop = min(stop, self.cache.count_room(request))
        return max(span.start, start) if (span := _find_cut_span(request, stop)) else stop


def _find_cut_span(request: Request, stop: int) -> Span | None:
    """Return the span that a chunk which ends before position `stop` would cut."""
    return next(request.images.within(stop, stop), None) if request.images else None
