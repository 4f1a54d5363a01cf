"""Rank 0's cycle: choose a model, schedule a step, submit it, and collect whatever has finished.

Models take turns that are fair in time, not in steps. After a large model's step of 200 ms, a small
one may take twenty of 10 ms.
"""

import time
from collections import deque
from dataclasses import dataclass

from llama_serve.engine.model_state import ModelState
from llama_serve.engine.sampling.grammar import Matcher
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Job, Output


@dataclass(frozen=True)
class PendingStep:
    model: ModelState
    scheduled: ScheduledStep
    started_at: float
    submit_s: float
    max_tokens_ahead: int  # the tokens of the largest step that was in flight before it


class Engine:
    def __init__(self, *models: ModelState) -> None:
        """One lane for each decoder, in the order that `Job.model` counts."""
        self.models = models
        self._in_flight: deque[PendingStep] = deque()
        self._turn_used_s = 0.0  # the `used_s` at which the latest turn began
        self._charged_until = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight) or any(model.scheduler.requests for model in self.models)

    def add(self, job: Job, matcher: Matcher | None = None) -> None:
        model = self.models[job.model]
        model.used_s = max(model.used_s, self._turn_used_s)  # An idle model saves up no time.
        model.scheduler.add(job, matcher)

    def remove(self, job_id: int) -> None:
        for model in self.models:
            model.scheduler.remove(job_id)

    def step(self) -> list[Output]:
        if not self._in_flight:
            self._charged_until = time.perf_counter()
        if not self._submit():
            return self._collect() if self._in_flight else []
        outputs = []
        while self._in_flight and self._must_collect():
            outputs += self._collect()
        return outputs

    def _submit(self) -> bool:
        """If the model whose turn it is must wait for a step in flight, so must the others."""
        if not (busy := [model for model in self.models if model.scheduler.requests]):
            return False
        model = min(busy, key=lambda model: model.used_s)
        self._turn_used_s, started_at = model.used_s, self._charged_until
        if scheduled := model.schedule(has_other_models=len(self.models) > 1):
            model.runner.submit(scheduled)
            sizes = (len(pending.scheduled.step.token_ids) for pending in self._in_flight)
            pending = PendingStep(
                model, scheduled, started_at, self._charge(model), max(sizes, default=0)
            )
            self._in_flight.append(pending)
        return scheduled is not None

    def _must_collect(self) -> bool:
        oldest = self._in_flight[0]
        runner = oldest.model.runner
        if runner.group.num_stages > 1:
            return len(self._in_flight) >= runner.group.num_stages
        # The newest step may run on while the next is planned, unless that plan needs its tokens.
        return len(self._in_flight) > 1 or not oldest.scheduled.may_overlap or runner.is_done()

    def _collect(self) -> list[Output]:
        pending = self._in_flight.popleft()
        model, scheduled = pending.model, pending.scheduled
        results = model.runner.collect()
        num_tokens, step_s = len(scheduled.step.token_ids), pending.submit_s + self._charge(model)
        if model.runner.group.num_stages == 1:
            model.budget.observe(num_tokens, step_s)
        elif num_tokens >= pending.max_tokens_ahead:  # A smaller step's time is that of the queue.
            model.budget.observe(num_tokens, self._charged_until - pending.started_at)
        return model.scheduler.update(scheduled, *results)

    def _charge(self, model: ModelState) -> float:
        """The time since the last charge goes to this lane."""
        now = time.perf_counter()
        elapsed_s, self._charged_until = now - self._charged_until, now
        model.used_s += elapsed_s
        return elapsed_s
