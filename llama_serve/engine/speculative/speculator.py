"""Chooses the draft tokens of a model's steps, from n-grams and from at most one model proposer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.request import Request
from llama_serve.engine.speculative.costs import Costs
from llama_serve.engine.speculative.model_drafts import ModelDrafts
from llama_serve.engine.speculative.ngram import NgramProposer
from llama_serve.engine.speculative.plan import Draft, Plan
from llama_serve.engine.speculative.proposer import Proposer

# Until it is measured: the cost of one more row, as a fraction of a one-row step.
INITIAL_ROW_COSTS = {"cpu": 0.4, "cuda": 0.05}
# In a larger batch, too few draft tokens pay off to cover the search, which `Costs` cannot see.
MAX_BATCH_SIZES = {"cpu": 4, "cuda": 24}
TRIAL_INTERVAL = 16  # in steps; see `Plan.is_trial`


@dataclass(frozen=True)
class Speculation:
    """One step's drafts."""

    drafts: dict[Request, list[int]] = field(default_factory=dict)
    may_overlap: bool = True  # whether to schedule the next step while this one runs
    costs: Costs | None = None  # what the step's time is a sample of
    proposer_s: float = 0.0

    def observe_time(self, elapsed_s: float) -> None:
        """Record how long the step took, drafting included."""
        if self.costs and elapsed_s > self.proposer_s:
            num_rows = sum(map(len, self.drafts.values()))
            self.costs.observe_step(num_rows, self.may_overlap, elapsed_s - self.proposer_s)

    def observe_untimed(self) -> None:
        """Record a step that could not be timed, so that drafts do not wait for one that can."""
        if self.costs and self.costs.needs_plain_step and not any(self.drafts.values()):
            self.costs.start_interval()


NO_SPECULATION = Speculation()


class Speculator:
    def __init__(self, cache: CacheManager, device_type: str, proposer: Proposer | None) -> None:
        self._cache = cache
        self._ngrams = NgramProposer()
        self._model = ModelDrafts(proposer) if proposer else None
        if proposer:
            proposer.bind(cache)
        row = INITIAL_ROW_COSTS[device_type]
        sizes = range(1, MAX_BATCH_SIZES[device_type] + 1)
        self._costs = {size: Costs(row / (1 + row * (size - 1))) for size in sizes}
        self._num_steps = 0

    def speculate(self, decodes: Sequence[Request], num_running: int, budget: int) -> Speculation:
        """Draft up to `budget` tokens for a step of `decodes` alone, and give them KV slots.

        A draft takes only free blocks, and leaves one free for each other running request.
        """
        if num_running not in self._costs:
            return NO_SPECULATION
        self._num_steps += 1
        is_trial = self._num_steps % TRIAL_INTERVAL == 0
        is_overlapping = any(request.num_in_flight for request in decodes)
        plan = Plan(len(decodes), self._costs[len(decodes)], is_trial, is_overlapping)
        for request in decodes:
            room = self._cache.count_draft_room(request, num_running - 1)
            room = min(room, request.max_num_tokens - 1 - request.num_tokens)
            if (limit := min(room, budget // len(decodes), request.job.max_draft_tokens)) > 0:
                plan.drafts.append(Draft(request, limit))
        self._fill(plan)
        drafts = {d.request: self._reserve(d, num_running - 1) for d in plan.drafts if d.tokens}
        lengths = [len(tokens) for tokens in drafts.values() if tokens]
        may_overlap = plan.may_overlap(sum(lengths), len(lengths))
        return Speculation(drafts, may_overlap, plan.costs, plan.proposer_s)

    def forget(self, request: Request) -> None:
        self._ngrams.forget(request)
        if self._model:
            self._model.forget(request)

    def _fill(self, plan: Plan) -> None:
        """An n-gram match costs nothing, so it wins if it is as likely as the model's guesses."""
        if plan.costs.needs_plain_step:
            return
        drafts = plan.drafts
        if model := self._model:
            matches = self._ngrams.propose([draft.row for draft in drafts])
            rivals = [model.acceptance(draft.request).mean for draft in drafts]
            each = zip(drafts, matches, rivals, strict=True)
            model.fill(
                plan, [d for d, match, rival in each if not match or match.confidence < rival]
            )
            drafts = [draft for draft in drafts if not draft.tokens]
        while drafts:
            guesses = self._ngrams.propose([draft.row for draft in drafts])
            drafts = [d for d, g in zip(drafts, guesses, strict=True) if g and plan.extend(d, *g)]
        plan.trim()

    def _reserve(self, draft: Draft, num_spare_blocks: int) -> list[int]:
        """Return what the grammar and the earlier drafts leave of a draft, with its KV slots."""
        request = draft.request
        tokens = draft.tokens[: max(self._cache.count_draft_room(request, num_spare_blocks), 0)]
        if request.matcher and not request.num_in_flight:  # Else the matcher is a token behind.
            tokens = request.matcher.trim(tokens)
        self._cache.reserve_draft(request, len(tokens))
        return tokens
