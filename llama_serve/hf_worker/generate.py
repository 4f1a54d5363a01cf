"""Generates text with transformers. Jobs take turns, each for one token or one prefill chunk.

Owners share the turns by the time that they have taken, and the batch's places by weight.
"""

import time
from collections import Counter, OrderedDict
from math import inf
from typing import Any

import msgspec
import torch
from torch import Tensor

from llama_serve.backends.reference import ReferenceBackend
from llama_serve.backends.transfer import Upload
from llama_serve.engine.fair_queue import FairQueue, Usage
from llama_serve.engine.request import Request, Row
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.sampling.sampler import Sampler
from llama_serve.engine.scheduler import NO_TOKEN_ERROR, append_token
from llama_serve.errors import first_line
from llama_serve.hf_worker.context import Context, Traits
from llama_serve.ipc.messages import Job, Logprobs, Occupancy, Output
from llama_serve.parallel.group import Group
from llama_serve.text.load import ModelText

DEFAULT_BATCH_SIZE = 16  # Jobs share no forward pass, so more would only take memory.
COMPILING_POLL_S = 0.002


class TextGenerator:
    def __init__(
        self, model: Any, text: ModelText, max_seq_len: int, max_batch_size: int | None
    ) -> None:
        self._traits = Traits(model)
        self._max_seq_len = max_seq_len
        self._ops = ReferenceBackend(Group(model.device), torch.float32)  # for its sampling
        self._requests: dict[int, Request] = {}  # waiting or running, by job id
        self._used_s = Usage()
        self._waiting = FairQueue()
        self._running: OrderedDict[int, tuple[Request, Context]] = OrderedDict()  # in turn
        self.max_batch_size = max_batch_size or DEFAULT_BATCH_SIZE
        self.vocab_size = self._traits.vocab_size
        self._compiler = GrammarCompiler(text, self.vocab_size)

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self._compiler.is_busy)

    @property
    def occupancy(self) -> Occupancy:
        num_tokens = sum(context.num_read for _, context in self._running.values())
        return Occupancy(len(self._running), len(self._waiting), num_tokens)

    def add(self, job: Job) -> None:
        if opening := self._traits.opening:  # The decoder has a context of its own.
            room = self._max_seq_len + 1 - len(opening)
            job = msgspec.structs.replace(job, max_tokens=min(job.max_tokens, room))
        if job.is_constrained:
            self._compiler.add(job)
        else:
            self._enqueue(Request(job))

    def remove(self, job_id: int) -> None:
        self._compiler.remove(job_id)
        self._waiting.remove(job_id)
        self._running.pop(job_id, None)
        self._requests.pop(job_id, None)

    def step(self) -> list[Output]:
        """Run the least served owner's next job for one token or one prefill chunk."""
        for job, matcher in self._compiler.take_finished():
            self._enqueue(Request(job, matcher))
        admitted = []
        while self._waiting and (job_id := self._admit_next()) is not None:
            admitted.append(job_id)
        for job_id in sorted(self._running.keys() & admitted):  # Turns go in order of arrival.
            self._running.move_to_end(job_id)
        if not self._running:
            time.sleep(COMPILING_POLL_S)
            return []
        request, context = min(self._running.values(), key=lambda r: self._used_s[r[0].job.owner])
        job, num_read, started_at = request.job, context.num_read, time.perf_counter()
        self._running.move_to_end(job.id)
        try:
            output = self._advance(request, context)
        except Exception as error:  # such as a lack of memory on the GPU
            output = Output(job.id, [], 0, 0.0, "error", f"the model failed: {first_line(error)}")
        self._used_s.charge(job.owner, (time.perf_counter() - started_at) / job.weight)
        self._waiting.charge(job, max(context.num_read - num_read, 1))
        if output and output.finish:
            self.remove(job.id)
        return [output] if output else []

    def _enqueue(self, request: Request) -> None:
        self._requests[request.job.id] = request
        self._waiting.add(request.job, len(request.tokens))

    def _admit_next(self) -> int | None:
        """Start a job of the owner with the fewest places. Return its id, or None if it waits."""
        held = Counter(request.job.owner for request, _ in self._running.values())
        job = min(self._waiting.heads(), key=lambda job: held[job.owner] / job.weight)
        request = self._requests[job.id]
        is_full = len(self._running) >= self.max_batch_size
        if is_full and (request.started_at or not self._preempt_for(job, held)):
            return None
        if not held[job.owner]:
            self._used_s.join(job.owner, {each.job.owner for each, _ in self._running.values()})
        self._waiting.remove(job.id)
        request.started_at = request.started_at or time.perf_counter()
        self._running[job.id] = request, Context(self._traits, job.prompt)
        return job.id

    def _preempt_for(self, job: Job, held: Counter[str]) -> bool:
        """Free a place for an owner that has none, if another has several. Return whether it did.

        There is no prefix cache here, so the victim is the job that has the least to recompute.
        """
        owner, num_places = held.most_common(1)[0]
        if held[job.owner] or num_places < 2:
            return False
        own = (pair for pair in self._running.values() if pair[0].job.owner == owner)
        victim, _ = min(own, key=lambda pair: (-pair[0].job.priority, pair[1].num_read))
        del self._running[victim.job.id]
        victim.prompt_logprobs = []
        self._waiting.add(victim.job, -inf)
        return True

    def _advance(self, request: Request, context: Context) -> Output | None:
        job, start, num_known = request.job, context.num_read, len(request.tokens)
        is_scoring = job.score_prompt and start < len(job.prompt) == num_known
        logits = context.read(request.tokens, every_row=is_scoring)
        if is_scoring:
            request.prompt_logprobs += _score(job, logits, job.prompt[start + 1 :][: len(logits)])
        if context.num_read < num_known:
            return None

        upload = Upload()
        sampler = Sampler([Row(request)], self.vocab_size, upload)
        upload.send(logits.device)
        finish = append_token(request, int(sampler.sample(self._ops, logits[-1:].clone())))
        tokens, error = request.tokens[num_known:], ""
        if finish == "error":
            error = (request.matcher and request.matcher.error) or NO_TOKEN_ERROR
        logprobs = [] if job.num_top_logprobs is None else _score(job, logits[-1:], tokens)
        prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, []
        assert request.started_at is not None
        elapsed_s = time.perf_counter() - request.started_at
        return Output(job.id, tokens, 0, elapsed_s, finish, error, logprobs, prompt_logprobs)


def _score(job: Job, logits: Tensor, tokens: list[int]) -> list[Logprobs]:
    """Return each token's logprobs from its row of `logits`, which may have one extra row."""
    table = logits[: len(tokens)].log_softmax(dim=1)
    own = table[range(len(tokens)), tokens].tolist()
    best = table.topk(min(job.num_top_logprobs or 0, table.shape[1]))
    return [
        Logprobs(logprob, list(zip(top_ids, values, strict=True)))
        for logprob, top_ids, values in zip(own, best[1].tolist(), best[0].tolist(), strict=True)
    ]
