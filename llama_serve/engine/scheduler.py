"""Continuous batching: decides which tokens each step computes. Plain Python, with no tensors.

There are no separate prefill and decode phases. Each request has tokens that are known and tokens
that are computed, and a step spends its token budget on the difference. Every decoding request gets
a token, and the policy (policy.py) deals out the rest as chunks of prefill. The policy also chooses
whom to admit and whom to preempt. Spare budget may go to speculative decoding.
"""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Literal

from llama_serve.engine.batch import Batch
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.images import with_images
from llama_serve.engine.policy import FairPolicy, Policy
from llama_serve.engine.request import Request, Row, Status
from llama_serve.engine.sampling.constraint import Constraint
from llama_serve.engine.speculative.proposer import Proposer
from llama_serve.engine.speculative.speculator import NO_SPECULATION, Speculation, Speculator
from llama_serve.ipc.messages import Job, Logprobs, Occupancy, Output
from llama_serve.parallel.step import Step

NO_TOKEN_ERROR = "no token can be chosen: the logits are not finite, or every token is banned"


@dataclass(frozen=True)
class ScheduledStep:
    """A Step for the ranks, and what rank 0 must do with each row of its logits."""

    step: Step
    sampled: list[Row]  # the first logit rows; the rows of one request are adjacent
    scored: list[tuple[Request, int]]  # the other rows, for prompt logprobs: (request, next token)
    speculation: Speculation = NO_SPECULATION


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        max_batch_size: int,
        device_type: str = "cpu",
        batch_class: type[Batch] = Batch,
        proposer: Proposer | None = None,
    ) -> None:
        self.cache = cache
        self.speculator = Speculator(cache, device_type, proposer)
        self.requests: dict[int, Request] = {}  # by job id
        self._ids_with_images: set[int] = set()
        self.batch = batch_class(cache, max_batch_size)
        self.running = self.batch.running
        self.policy: Policy = FairPolicy(self.batch)

    def add(self, job: Job, matcher: Constraint | None = None) -> None:
        self._enqueue(Request(job, matcher))

    def remove(self, job_id: int) -> None:
        if request := self.requests.pop(job_id, None):
            self._ids_with_images.discard(job_id)
            self.policy.remove(request)
            self.speculator.forget(request)
            if request.status is Status.RUNNING:
                self.batch.remove(request)
            request.status = Status.FINISHED

    @property
    def waiting(self) -> Iterator[Request]:
        return self.policy.waiting()

    @property
    def num_preemptions(self) -> int:
        return self.batch.num_preemptions

    @property
    def num_decoding(self) -> int:
        return sum(request.num_tokens > len(request.job.prompt) for request in self.running)

    def count_prefill_backlog(self) -> int:
        """Count the prefill tokens of running and admissible requests, as if none were cached."""
        admissible = islice(self.waiting, self.batch.max_size - len(self.running))
        gaps = [request.num_uncomputed for request in self.running]
        return sum(gap for gap in gaps if gap > 1) + sum(
            request.num_tokens for request in admissible
        )

    def occupancy(self, num_compiling: int = 0) -> Occupancy:
        """Report the load. Jobs whose grammars are still compiling count as waiting."""
        num_waiting = self.policy.num_waiting + num_compiling
        num_tokens, num_misses = self.cache.num_held_tokens, self.cache.num_snapshot_misses
        num_running = len(self.running)
        return Occupancy(num_running, num_waiting, num_tokens, self.num_preemptions, num_misses)

    def schedule(self, token_budget: int, max_decodes: int | None = None) -> ScheduledStep | None:
        """Return the next step, of at most `token_budget` tokens, or None if nothing can run.

        With `max_decodes`, the step is a pipeline micro-batch: it decodes at most that many
        sequences, and needs no token from a step in flight.
        """
        self.batch.begin_step(token_budget, max_decodes)
        self.policy.plan_step()
        if not (starts := self.batch.end_step()):
            return None
        sampled: list[Row] = []
        scored: list[tuple[Request, int]] = []
        token_ids, scored_rows = [], []
        logit_rows: list[int] = []
        num_tokens, speculation = 0, self._speculate(starts)
        for request, start in starts.items():
            stop = request.num_computed_tokens
            # A token that is still in flight gets a negative placeholder (see `Step.token_ids`).
            token_ids.append(request.tokens[start:stop] or [-1 - request.sample_row])
            num_tokens += stop - start
            for position in request.take_scorable() if request.unscored else ():
                scored.append((request, request.tokens[position]))
                scored_rows.append(num_tokens - stop + position - 1)
            if stop == request.num_tokens:
                request.sample_row = len(sampled)
                sampled.append(Row(request))
                logit_rows.append(num_tokens - 1)
                if draft := speculation.drafts.get(request):
                    sampled += [Row(request, draft[: count + 1]) for count in range(len(draft))]
                    logit_rows += range(num_tokens, num_tokens + len(draft))
                    token_ids[-1] += draft
                    num_tokens += len(draft)
                request.num_in_flight += 1
                request.has_draft = bool(draft)
        requests, first_positions = [*starts], [*starts.values()]
        rows, model = logit_rows + scored_rows, requests[0].job.model
        step = Step.of(token_ids, first_positions, self.cache.tables(requests), rows, model)
        step = self.cache.complete(step, requests, self.waiting)
        self.cache.commit(requests)
        if self._ids_with_images:
            step = with_images(step, [request.images for request in requests])
        step = self._complete_step(step, requests)
        return ScheduledStep(step, sampled, scored, speculation)

    def update(
        self, scheduled: ScheduledStep, tokens: list[int], logprobs: Mapping[int, Logprobs]
    ) -> list[Output]:
        """Commit a step's results, given by logit row, and return each sampled request's Output.

        Requests that have finished or been cancelled since the step was scheduled are skipped.
        """
        now = time.perf_counter()
        for row, (request, _) in enumerate(scheduled.scored, len(scheduled.sampled)):
            request.prompt_logprobs.append(logprobs[row])
        outputs = []
        starts = [
            row for row, (_, draft_tokens) in enumerate(scheduled.sampled) if not draft_tokens
        ]
        for start, stop in pairwise([*starts, len(scheduled.sampled)]):
            request, draft = scheduled.sampled[stop - 1]
            if self.requests.get(request.job.id) is not request:
                continue
            if tokens[start] < 0 and self._retry_without_prefix_cache(request):
                continue
            own_logprobs = (
                [logprobs[row] for row in range(start, stop)] if start in logprobs else []
            )
            outputs.append(
                self._commit_tokens(request, draft, tokens[start:stop], own_logprobs, now)
            )
        return outputs

    def _complete_step(self, step: Step, requests: Sequence[Request]) -> Step:
        """Let a subclass add model-specific inputs. `requests` has one entry for each sequence."""
        return step

    def _enqueue(self, request: Request) -> None:
        self.requests[request.job.id] = request
        if request.images:
            self._ids_with_images.add(request.job.id)
        self.policy.add(request)

    def _speculate(self, starts: Mapping[Request, int]) -> Speculation:
        """Return a step's drafts. There are none while a request is waiting or in prefill."""
        if self.policy.num_waiting or self.num_decoding < len(self.running):
            return NO_SPECULATION
        if any(start + 1 < request.num_tokens for request, start in starts.items()):
            return NO_SPECULATION  # A preempted request computes its tokens again.
        return self.speculator.speculate([*starts], len(self.running), self.batch.num_spare_tokens)

    def _retry_without_prefix_cache(self, request: Request) -> bool:
        """Handle a request for which no token could be sampled. Return whether it is retried.

        Masked attention still computes 0 * NaN, so one NaN corrupts the KV of earlier tokens in its
        step. The request's blocks are therefore evicted. If it had a prefix cache hit, the NaN may
        be another request's, so it is recomputed without the prefix cache.
        """
        if request.matcher and request.matcher.error:
            return False
        self.cache.evict(request)
        if not request.used_prefix_cache:
            return False
        request.may_use_prefix_cache = False
        self._requeue(request)
        return True

    def _requeue(self, request: Request) -> None:
        """Free a request's KV and queue a copy, so that `update` ignores its steps in flight."""
        self.remove(request.job.id)
        requeued = copy.copy(request)
        requeued.status, requeued.num_in_flight = Status.WAITING, 0
        self._enqueue(requeued)

    def _commit_tokens(
        self,
        request: Request,
        draft: Sequence[int],
        sampled: list[int],
        logprobs: list[Logprobs],
        now: float,
    ) -> Output:
        """Append the sampled tokens, up to the first that rejects the draft or ends the request."""
        job, num_known = request.job, len(request.tokens)
        request.num_in_flight -= 1
        request.committed_at = now
        for token, draft_token in zip(sampled, [*draft, None], strict=True):
            if (finish := append_token(request, token)) or token != draft_token:
                break
            request.num_computed_tokens += 1
        if draft and request.status is Status.RUNNING:
            self.cache.publish(request)
            self.cache.commit([request])
        if finish:
            self.remove(job.id)
        tokens, error = request.tokens[num_known:], ""
        if finish == "error":
            error = (request.matcher and request.matcher.error) or NO_TOKEN_ERROR
        assert request.started_at is not None
        prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, []
        return Output(
            job.id,
            tokens,
            request.num_cached_tokens,
            now - request.started_at,
            finish,
            error,
            logprobs[: len(tokens)],
            prompt_logprobs,
            len(draft),
        )

    def check_invariants(self) -> None:
        self.cache.check_invariants(self.running)
        assert all(request.status is Status.RUNNING for request in self.running)
        assert all(request.status is Status.WAITING for request in self.waiting)
        assert sorted(r.job.id for r in [*self.running, *self.waiting]) == sorted(self.requests)
        assert len(self.running) <= self.batch.max_size
        assert len(self.running) + self.policy.num_waiting == len(self.requests)


def append_token(request: Request, token: int) -> Literal["stop", "length", "error"] | None:
    """Append a sampled token, and return the finish reason if the request ends with it."""
    if token < 0:
        return "error"
    if request.job.max_tokens == 0:
        return "length"
    request.tokens.append(token)
    if request.reads_history:
        request.reply_counts[token] += 1
    if token in request.job.stop_ids:
        return "stop"
    if len(request.tokens) == request.max_num_tokens:
        return "length"
    if request.matcher:
        request.matcher.accept(token)
    return None
