"""One decoder's share of the engine: its runner, its requests and the size of its next step."""

from dataclasses import dataclass

from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.runner import Runner
from llama_serve.engine.scheduler import ScheduledStep, Scheduler

SMALLEST_CHUNK = 1 / 4  # of a full step. Each step reads all the weights, however small it is.


@dataclass
class ModelState:
    runner: Runner
    scheduler: Scheduler
    budget: TokenBudget
    used_s: float = 0.0  # of the ranks' time. The lane that has had least goes next.

    def schedule(self, has_other_models: bool) -> ScheduledStep | None:
        """A neighbour's request may come at any moment, and must wait for this step."""
        scheduler, num_stages = self.scheduler, self.runner.group.num_stages
        if num_stages == 1:
            return scheduler.schedule(self.budget.next(scheduler.num_decoding, has_other_models))
        # A pipeline holds one step in each stage, and moves at the pace of the largest. So steps
        # are kept alike: if there will be streams beside a prompt, the pacing starts now.
        num_decodes = -(-scheduler.num_decoding // num_stages)
        token_budget = self.budget.next(
            num_decodes, has_other_models or len(scheduler.requests) > 1
        )
        if backlog := scheduler.count_prefill_backlog():
            chunk = max(-(-backlog // num_stages), int(SMALLEST_CHUNK * self.budget.max_tokens))
            token_budget = min(token_budget, num_decodes + chunk)
        return scheduler.schedule(token_budget, max_decodes=num_decodes)
