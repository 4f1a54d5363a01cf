"""Scheduling for LongRoPE (Phi-3.5, Phi-4-mini), whose frequencies depend on a sequence's length.

As in transformers, a sequence of up to `short_context` tokens is rotated by the short frequencies,
and a longer one, from its first token, by the long ones. So a reply that grows past that length
must compute its KV again, and the two kinds of KV must never meet in the prefix cache.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.request import Request
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.speculative.proposer import Proposer
from llama_serve.ipc.messages import Logprobs, Output
from llama_serve.parallel.step import Step


class LongRopeScheduler(Scheduler):
    """Tells each step which frequencies to use, and recomputes a request that becomes long."""

    def __init__(
        self,
        cache: CacheManager,
        max_batch_size: int,
        device_type: str,
        short_context: int,
        proposer: Proposer | None,
    ) -> None:
        super().__init__(cache, max_batch_size, device_type, proposer=proposer)
        self._short_context = short_context

    def _enqueue(self, request: Request) -> None:
        if self._is_long(request):
            _use_long_cache(request)
        super()._enqueue(request)

    def _complete_step(self, step: Step, requests: Sequence[Request]) -> Step:
        variants = np.array([*map(self._is_long, requests)], np.int32)
        return replace(step, rope_variants=variants.repeat(np.diff(step.token_starts)))

    def _commit_tokens(
        self,
        request: Request,
        draft: Sequence[int],
        sampled: list[int],
        logprobs: list[Logprobs],
        now: float,
    ) -> Output:
        if self._is_long(request):
            return super()._commit_tokens(request, draft, sampled, logprobs, now)
        # Drop tokens sampled past `short_context`: their rows used the short frequencies.
        room = self._short_context - len(request.tokens)
        output = super()._commit_tokens(request, draft[:room], sampled[: room + 1], logprobs, now)
        if self._is_long(request) and not output.finish:
            self._requeue(request)
        return output

    def _is_long(self, request: Request) -> bool:
        return len(request.tokens) > self._short_context


def _use_long_cache(request: Request) -> None:
    """Salt the request's block hashes, so that it shares blocks only with other long sequences."""
    request.set_cache_salt(hashlib.sha256(b"long RoPE" + request.job.cache_salt).digest())
