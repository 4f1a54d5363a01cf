"""Decides what each step computes. Plain Python, with no tensors.

There are no phases. Each request has tokens that are known and tokens that are computed, and a
step spends a budget on closing the gap, oldest request first.
"""

import time
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from llama_serve.engine.blocks import BlockPool
from llama_serve.engine.grammar import Matcher
from llama_serve.engine.request import Request
from llama_serve.jobs import Job, Logprobs, Output
from llama_serve.parallel.step import BLOCK_SIZE, Step

NO_TOKEN_ERROR = "no token can be chosen: the logits are not finite, or every token is banned"


@dataclass(frozen=True)
class Plan:
    step: Step
    sampled: list[Request]  # one for each of the step's first logit rows
    scored: list[tuple[Request, int]]  # for the other rows: a prompt, and its next token


class Scheduler:
    def __init__(self, num_blocks: int, max_batch_size: int) -> None:
        self.blocks = BlockPool(num_blocks)
        self.max_batch_size = max_batch_size
        self.requests: dict[int, Request] = {}  # by job id
        self.running: list[Request] = []  # oldest first; only the last can still be in its prompt
        self.waiting: deque[Request] = deque()

    def add(self, job: Job, matcher: Matcher | None = None) -> None:
        self.requests[job.id] = request = Request(job, matcher)
        self.waiting.append(request)

    def remove(self, job_id: int) -> None:
        if request := self.requests.pop(job_id, None):
            (self.running if request.block_table else self.waiting).remove(request)
            self._release(request)

    @property
    def num_decoding(self) -> int:
        return sum(request.num_tokens > len(request.job.prompt) for request in self.running)

    def schedule(self, token_budget: int) -> Plan | None:
        sampled: list[Request] = []
        scored: list[tuple[Request, int]] = []
        requests, token_ids, first_positions, logit_rows, scored_rows = [], [], [], [], []
        num_tokens = index = 0
        while num_tokens < token_budget and (index < len(self.running) or self._admit()):
            request = self.running[index]
            index += 1
            if request.num_tokens == request.max_num_tokens:
                continue  # Its last token is on the way.
            if not self._grow(request):
                break
            requests.append(request)
            first_positions.append(request.num_computed_tokens)
            token_ids.append(self._advance(request, token_budget - num_tokens))
            num_tokens += len(token_ids[-1])
            for position in request.take_scorable():
                scored.append((request, request.tokens[position]))
                scored_rows.append(num_tokens - request.num_computed_tokens + position - 1)
            if request.num_computed_tokens == request.num_tokens:
                request.num_in_flight += 1
                request.sample_row = len(sampled)
                sampled.append(request)
                logit_rows.append(num_tokens - 1)
        if not requests:
            return None
        tables = [request.block_table for request in requests]
        step = Step.of(token_ids, first_positions, tables, logit_rows + scored_rows)
        return Plan(step, sampled, scored)

    def update(
        self, plan: Plan, tokens: list[int], logprobs: Mapping[int, Logprobs]
    ) -> list[Output]:
        """Take in a step's results, by logit row. Requests that have ended are passed over."""
        now = time.perf_counter()
        for row, (request, _) in enumerate(plan.scored, len(plan.sampled)):
            request.prompt_logprobs.append(logprobs[row])
        return [
            self._append(request, token, logprobs.get(row), now)
            for row, (request, token) in enumerate(zip(plan.sampled, tokens, strict=True))
            if self.requests.get(request.job.id) is request
        ]

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return False
        request = self.waiting[0]
        # The cache keeps no logits, so tokens whose logits are wanted are always computed.
        first_wanted = (request.unscored.start if request.unscored else len(request.tokens)) - 1
        num_reusable = first_wanted // BLOCK_SIZE if request.job.cache_prompt else 0
        cached = self.blocks.find(map(request.block_hash, range(num_reusable)))
        blocks = self.blocks.acquire(_num_blocks(request) - len(cached), cached)
        if blocks is None:
            return False
        request.block_table = array("i", blocks)
        request.num_computed_tokens = len(cached) * BLOCK_SIZE
        if request.started_at is None:
            request.started_at = time.perf_counter()
            request.num_cached_tokens = request.num_computed_tokens
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, request: Request) -> bool:
        """Find room for the next token by preempting the newest requests, perhaps this one."""
        while len(request.block_table) < _num_blocks(request):
            if blocks := self.blocks.acquire(1):
                request.block_table.extend(blocks)
                continue
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            if newest is request:
                return False
        return True

    def _advance(self, request: Request, limit: int) -> list[int]:
        """Count up to `limit` more tokens as computed, and return their ids."""
        start = request.num_computed_tokens
        stop = request.num_computed_tokens = min(request.num_tokens, start + limit)
        # Blocks are offered before they are written, so requests that arrive together share them
        # too. A block that ended in a token in flight has had to wait a step for its hash.
        num_known = min(stop, len(request.tokens))
        for index in range(max(start - 1, 0) // BLOCK_SIZE, num_known // BLOCK_SIZE):
            self.blocks.publish(request.block_table[index], request.block_hash(index))
        return request.tokens[start:stop] + [-1 - request.sample_row] * (stop - num_known)

    def _append(
        self, request: Request, token: int, logprobs: Logprobs | None, now: float
    ) -> Output:
        job = request.job
        request.num_in_flight -= 1
        request.tokens.append(token)
        request.reply_counts[token] += 1
        tokens, error = [token], ""
        finish: Literal["stop", "length", "error"] | None = None
        if job.max_tokens == 0:
            tokens, finish = [], "length"
        elif token < 0:
            tokens, finish = [], "error"
            error = (request.matcher and request.matcher.error) or NO_TOKEN_ERROR
        elif token in job.stop_ids:
            finish = "stop"
        elif len(request.tokens) == request.max_num_tokens:
            finish = "length"
        if finish:
            self.remove(job.id)
        elif request.matcher:
            request.matcher.accept(token)
        assert request.started_at is not None
        prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, []
        return Output(
            job.id,
            tokens,
            request.num_cached_tokens,
            now - request.started_at,
            finish,
            error,
            [logprobs] if logprobs and tokens else [],
            prompt_logprobs,
        )

    def _release(self, request: Request) -> None:
        self.blocks.release(request.block_table)
        request.block_table = array("i")

    def check_invariants(self) -> None:
        self.blocks.check_invariants(request.block_table for request in self.running)
        assert sorted(r.job.id for r in [*self.running, *self.waiting]) == sorted(self.requests)
        assert len(self.running) <= self.max_batch_size


def _num_blocks(request: Request) -> int:
    return -(-request.num_tokens // BLOCK_SIZE)
