"""Rank 0's cycle: schedule a step, submit it, and collect whatever has finished."""

import time
from collections import deque

from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.runner import Runner
from llama_serve.engine.scheduler import Plan, Scheduler
from llama_serve.jobs import Output


class Engine:
    def __init__(self, runner: Runner, scheduler: Scheduler, budget: TokenBudget) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.budget = budget
        self._in_flight: deque[Plan] = deque()
        self._step_started_at = 0.0  # of the oldest step in flight

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.requests or self._in_flight)

    def step(self) -> list[Output]:
        if not self._in_flight:
            self._step_started_at = time.perf_counter()
        plan = self.scheduler.schedule(self.budget.next(self.scheduler.num_decoding))
        if plan:
            self.runner.submit(plan)
            self._in_flight.append(plan)
        # The new step may run on while the next is planned, unless that plan needs its tokens.
        may_overlap = plan and plan.may_overlap
        outputs = []
        while self._in_flight:
            if may_overlap and len(self._in_flight) == 1 and not self.runner.is_done():
                break
            outputs += self._collect()
        return outputs

    def _collect(self) -> list[Output]:
        plan, results = self._in_flight.popleft(), self.runner.collect()
        now = time.perf_counter()
        self.budget.observe(len(plan.step.token_ids), now - self._step_started_at)
        self._step_started_at = now
        return self.scheduler.update(plan, *results)
