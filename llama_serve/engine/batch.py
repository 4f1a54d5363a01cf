"""The running requests, and the work that the next step will do for them.

A policy (policy.py) decides whom to admit, prefill and preempt. This class carries that out, and
keeps the rule that makes any order safe: a prefill chunk's blocks enter the prefix cache as soon as
the chunk is planned, so a request with a chunk in the step cannot be preempted.
"""

import time
from bisect import insort

from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.request import Request, Status


class Batch:
    def __init__(self, cache: CacheManager, max_size: int) -> None:
        self.cache = cache
        self.max_size = max_size
        self.running: list[Request] = []  # oldest first, which is by job id
        self.num_preemptions = 0
        # The step that is being planned:
        self.decodes: list[Request] = []  # Each gets one token.
        self.prefills: list[Request] = []  # These may get a chunk.
        self.chunks: dict[Request, int] = {}  # each chunk's first position
        self.num_spare_tokens = 0  # of the token budget

    @property
    def is_full(self) -> bool:
        return len(self.running) >= self.max_size

    def begin_step(self, token_budget: int, max_decodes: int | None) -> None:
        """Plan a token for each decoding request. If too many decode, the longest waiting go.

        With `max_decodes` the step is a pipeline micro-batch, which cannot read a token in flight.
        A request with a draft in flight sits any step out, since its next position is not known.
        """
        self.decodes, self.prefills, self.chunks = [], [], {}
        for request in self.running:
            num_tokens = request.num_tokens
            if num_tokens == request.max_num_tokens:
                continue  # The request's final token is in flight.
            if request.num_in_flight and (request.has_draft or max_decodes is not None):
                continue
            has_one_left = request.num_computed_tokens + 1 == num_tokens
            is_decode = has_one_left and num_tokens > len(request.job.prompt)
            (self.decodes if is_decode else self.prefills).append(request)
        limit = token_budget if max_decodes is None else min(token_budget, max_decodes)
        if len(self.decodes) > limit:
            self.decodes = sorted(self.decodes, key=lambda request: request.committed_at)[:limit]
        self.num_spare_tokens = token_budget - len(self.decodes)

    def end_step(self) -> dict[Request, int]:
        """Mark the decodes as computed. Return the first position of each request in the step."""
        starts = {request: request.num_computed_tokens for request in self.decodes}
        for request in self.decodes:
            request.num_computed_tokens += 1
            self.cache.publish(request)
        # In this order, a chunk that writes a shared block comes before those that read it.
        starts |= sorted(self.chunks.items(), key=lambda chunk: (chunk[1], chunk[0].job.id))
        self.decodes, self.prefills, self.chunks = [], [], {}
        return starts

    def admit(self, request: Request, num_growth_blocks: int) -> bool:
        """Start a waiting request, unless fewer than `num_growth_blocks` would stay free."""
        assert not self.is_full
        if (num_cached_tokens := self.cache.admit(request, num_growth_blocks)) is None:
            return False
        request.status = Status.RUNNING
        request.used_prefix_cache = bool(num_cached_tokens)
        request.num_computed_tokens = num_cached_tokens
        if request.started_at is None:
            request.started_at, request.num_cached_tokens = time.perf_counter(), num_cached_tokens
        insort(self.running, request, key=lambda each: each.job.id)
        self.prefills.append(request)
        return True

    def find_writer(self, request: Request) -> Request | None:
        """Return a running request that will soon compute more of a waiting request's prefix."""
        return self.cache.find_writer(request, self.prefills)

    def reserve_next(self, request: Request) -> bool:
        """Give a running request's next token a KV slot. Return False if no block is free."""
        start = request.num_computed_tokens
        return self.cache.reserve(request, start + 1) > start

    def prefill(self, request: Request, max_tokens: int) -> int:
        """Add up to `max_tokens` to the request's chunk, as blocks allow, and return how many."""
        start = request.num_computed_tokens
        stop = self.cache.reserve(request, min(start + max_tokens, request.num_tokens))
        if stop > start:
            self.chunks.setdefault(request, start)
            self.num_spare_tokens -= stop - start
            request.num_computed_tokens = stop
            self.cache.publish(request)
        return stop - start

    def preempt(self, request: Request) -> None:
        """Free a running request's place and blocks. Its tokens will be recomputed."""
        assert request not in self.chunks
        self.remove(request)
        request.status = Status.WAITING
        self.num_preemptions += 1
        if request in self.decodes:
            self.decodes.remove(request)
            self.num_spare_tokens += 1
        elif request in self.prefills:
            self.prefills.remove(request)

    def remove(self, request: Request) -> None:
        self.cache.release(request)
        self.running.remove(request)
