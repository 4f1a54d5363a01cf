"""The engine's step on rank 0: choose a model, schedule, submit, and collect finished steps.

Models share the ranks fairly by time, not by steps: after a large model's step of 200 ms, a small
model may run twenty of 10 ms.
"""

import time
from collections import deque
from dataclasses import dataclass

from llama_serve.engine.model_state import ModelState
from llama_serve.engine.progress import ProgressReporter
from llama_serve.engine.sampling.constraint import Constraint
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Job, Output


@dataclass(frozen=True)
class PendingStep:
    """A step that has been submitted and not yet collected."""

    model: ModelState
    scheduled: ScheduledStep
    started_at: float
    submit_s: float  # how long scheduling and submitting took
    max_tokens_ahead: int  # the size of the largest step in flight when this one was submitted


class Engine:
    def __init__(self, *models: ModelState) -> None:
        self.models = dict(enumerate(models))  # by `Job.model`; they may come and go between steps
        self._in_flight: deque[PendingStep] = deque()
        self._progress = ProgressReporter()
        self._turn_used_s = 0.0  # the `used_s` of the model that was chosen last
        self._charged_until = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight) or any(m.scheduler.requests for m in self.models.values())

    def add(self, job: Job, matcher: Constraint | None = None) -> None:
        model = self.models[job.model]
        # A model earns no credit while it is idle, or it would starve the others afterwards.
        model.used_s = max(model.used_s, self._turn_used_s)
        model.scheduler.add(job, matcher)
        self._progress.watch(job, model.scheduler)

    def remove(self, job_id: int) -> None:
        for model in self.models.values():
            model.scheduler.remove(job_id)

    def step(self) -> list[Output]:
        """Submit at most one step, and return the outputs of the steps that had to be collected."""
        if not self._in_flight:
            self._charged_until = time.perf_counter()
        if (outputs := self._submit()) is None:
            return self._collect() if self._in_flight else []
        while self._in_flight and self._must_collect():
            outputs += self._collect()
        return outputs + self._progress.report()

    def collect_all(self) -> list[Output]:
        """Wait for the steps in flight, and return their outputs."""
        return [output for _ in range(len(self._in_flight)) for output in self._collect()]

    def _submit(self) -> list[Output] | None:
        """Submit a step of the busy model that has used the least time.

        Return the outputs that were collected meanwhile, or None if the model had no step. If it
        must wait for a step in flight, the other models wait too.
        """
        if not (busy := [model for model in self.models.values() if model.scheduler.requests]):
            return None
        model = min(busy, key=lambda model: model.used_s)
        self._turn_used_s, started_at = model.used_s, self._charged_until
        if not (scheduled := model.schedule(has_other_models=len(self.models) > 1)):
            return None
        outputs, submit_s = [], 0.0
        if self._in_flight and _reads_tokens_in_flight(scheduled):
            # The device runs this step's layers while the host advances grammars and penalties.
            sample = model.runner.submit_layers(scheduled)
            submit_s, outputs = self._charge(model), self.collect_all()
            sample()
        else:
            model.runner.submit(scheduled)
        submit_s += self._charge(model)
        max_ahead = max((len(each.scheduled.step.token_ids) for each in self._in_flight), default=0)
        self._in_flight.append(PendingStep(model, scheduled, started_at, submit_s, max_ahead))
        return outputs

    def _must_collect(self) -> bool:
        """Return whether to collect the oldest step in flight before submitting another."""
        oldest = self._in_flight[0]
        runner = oldest.model.runner
        if runner.group.num_stages > 1:
            return len(self._in_flight) >= runner.group.num_stages
        # One step may keep running while the next is scheduled.
        may_overlap = oldest.scheduled.speculation.may_overlap
        return len(self._in_flight) > 1 or runner.is_done() or not may_overlap

    def _collect(self) -> list[Output]:
        pending = self._in_flight.popleft()
        model, scheduled = pending.model, pending.scheduled
        results = model.runner.collect()
        num_tokens, step_s = len(scheduled.step.token_ids), pending.submit_s + self._charge(model)
        if model.runner.group.num_stages == 1:
            model.observe_time(scheduled, step_s)
        elif num_tokens >= pending.max_tokens_ahead:
            # A step behind a larger one in the pipeline would measure the larger one's time.
            model.observe_time(scheduled, self._charged_until - pending.started_at)
        else:
            scheduled.speculation.observe_untimed()
        return model.scheduler.update(scheduled, *results)

    def _charge(self, model: ModelState) -> float:
        """Add the time since the previous charge to the model's `used_s`, and return that time."""
        now = time.perf_counter()
        elapsed_s, self._charged_until = now - self._charged_until, now
        model.used_s += elapsed_s
        return elapsed_s


def _reads_tokens_in_flight(scheduled: ScheduledStep) -> bool:
    """Return whether a grammar or penalty in a newly scheduled step needs an uncollected token."""
    return any(
        request.reads_history and request.num_in_flight > 1 for request, _ in scheduled.sampled
    )
