"""The engine's state for one model: its runner, scheduler, token budget and images' rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_serve.engine.batch import Batch
from llama_serve.engine.bidirectional import BidirectionalBatch, require_room
from llama_serve.engine.budget import SMALLEST_CHUNK, TokenBudget
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.cache.states import StateCacheManager
from llama_serve.engine.images import hold_images
from llama_serve.engine.long_rope import LongRopeScheduler
from llama_serve.engine.runner import Runner
from llama_serve.engine.scheduler import ScheduledStep, Scheduler
from llama_serve.engine.speculative.proposer import Proposer
from llama_serve.ipc.messages import Job, Rows
from llama_serve.layers.decoder import Decoder


def make_scheduler(
    model: Decoder,
    num_blocks: int | Sequence[int],
    max_batch_size: int,
    proposer: Proposer | None = None,
) -> Scheduler:
    """Return the scheduler that suits a model. `num_blocks` is as for its `cache.allocate`."""
    sizes = model.cache.list_pools(num_blocks)
    if model.cache.is_recurrent:
        cache: CacheManager = StateCacheManager(*sizes)
    else:
        cache = CacheManager(sizes, model.cache.windows)
    device_type = model.ops.device.type
    if model.short_context is None:
        batch_class = BidirectionalBatch if model.has_bidirectional_images else Batch
        return Scheduler(cache, max_batch_size, device_type, batch_class, proposer)
    return LongRopeScheduler(cache, max_batch_size, device_type, model.short_context, proposer)


@dataclass
class ModelState:
    runner: Runner
    scheduler: Scheduler
    budget: TokenBudget
    used_s: float = 0.0  # time spent on this model's steps; the model with the least goes next
    image_rows: dict[bytes, Rows] = field(default_factory=dict)  # by digest, until DropRows

    def hold_images(self, job: Job) -> Job:
        """Return the job with references to its images' rows. Raises ImageError."""
        model = self.runner.model
        width, is_bidirectional = model.config.hidden_size, model.has_bidirectional_images
        job = hold_images(job, self.image_rows, width, is_bidirectional)
        if is_bidirectional:
            require_room(job, self.scheduler.cache)
        return job

    def observe_time(self, scheduled: ScheduledStep, elapsed_s: float) -> None:
        self.budget.observe(len(scheduled.step.token_ids), elapsed_s)
        scheduled.speculation.observe_time(elapsed_s)

    def schedule(self, has_other_models: bool) -> ScheduledStep | None:
        """Choose a token budget and schedule the model's next step.

        With `has_other_models`, or on a model that several owners share, steps are always kept
        short: another's request may arrive at any moment, and must wait for the running step.
        """
        scheduler, num_stages = self.scheduler, self.runner.group.num_stages
        others_may_wait = has_other_models or scheduler.policy.is_shared
        num_owners = scheduler.policy.num_owners
        if num_stages == 1:
            token_budget = self.budget.next(scheduler.num_decoding, others_may_wait, num_owners)
            return scheduler.schedule(token_budget)
        # A pipeline holds one micro-batch in each stage and moves at the pace of the largest, so
        # decodes and prefill are split evenly over the stages. With several requests, steps are
        # kept short from the start, since one request will soon decode beside another's prefill.
        num_decodes = -(-scheduler.num_decoding // num_stages)
        others_may_wait = others_may_wait or len(scheduler.requests) > 1
        token_budget = self.budget.next(num_decodes, others_may_wait, num_owners)
        if backlog := scheduler.count_prefill_backlog():
            chunk = max(-(-backlog // num_stages), int(SMALLEST_CHUNK * self.budget.max_tokens))
            token_budget = min(token_budget, num_decodes + chunk)
        return scheduler.schedule(token_budget, max_decodes=num_decodes)
