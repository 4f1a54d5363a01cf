"""Runs a proposer that takes time, a draft model or an MTP head, for as long as that pays.

Every guess is compared with the token that is later sampled, even if no step verified it. So while
guesses miss, a probe costs only the proposer's own pass.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from llama_serve.engine.request import Request
from llama_serve.engine.speculative.acceptance import Acceptance
from llama_serve.engine.speculative.plan import Draft, Plan
from llama_serve.engine.speculative.proposer import Guess, Proposer

PROBE_SHARE = 0.015  # of the time of the steps for which the proposer does not pay
MAX_DEBT = 4  # in plain steps, so that one stall does not put the probes off for long
EXPECTED_TOKENS = 200  # A reply is taken to go on for this long, or for as long as it has so far.


@dataclass
class History:
    acceptance: Acceptance
    position: int  # of the first of `guesses`
    checked: int  # the position of the latest guess that was checked
    guesses: list[Guess] = field(default_factory=list)  # not yet checked


class ModelDrafts:
    def __init__(self, proposer: Proposer) -> None:
        self.proposer = proposer
        self._acceptance = Acceptance()  # over all requests; a new one starts from it
        self._histories: dict[Request, History] = {}
        self._probe_credit = 0.0  # in plain steps

    def acceptance(self, request: Request) -> Acceptance:
        """Check the request's guesses against its new tokens, and return its record."""
        if not (history := self._histories.get(request)):
            length = len(request.tokens)
            history = self._histories[request] = History(self._acceptance.copy(), length, length)
        for guess, token in zip(history.guesses, request.tokens[history.position :], strict=False):
            for record in (history.acceptance, self._acceptance):
                num_tokens = max(history.position - history.checked, 1)
                record.observe(guess.confidence, guess.token == token, num_tokens)
            history.checked = history.position
            history.position += 1
            history.guesses = history.guesses[1:] if guess.token == token else []
            if not history.guesses:
                break
        return history.acceptance

    def forget(self, request: Request) -> None:
        self.acceptance(request)
        del self._histories[request]
        self.proposer.forget(request)

    def fill(self, plan: Plan, drafts: Sequence[Draft]) -> None:
        """Extend empty drafts, a token at a time, while the next pass should gain what it costs."""
        counts = ((draft, self.proposer.count_backlog(draft.request)) for draft in drafts)
        if not (backlogs := {draft: count for draft, count in counts if count is not None}):
            return
        row_price = plan.rate * plan.costs.per_row(1)  # A trial is no reason to begin.
        surplus = self._expect_surplus(plan, [*backlogs], row_price) / len(backlogs)
        read_price = plan.rate * plan.costs.per_read
        chosen = [
            d for d, n in backlogs.items() if surplus * _count_left(d.request) > n * read_price
        ]
        if not chosen or not self._repays_stall(plan, chosen, row_price):
            self._probe(plan, *min(backlogs.items(), key=lambda pair: pair[1]))
            return
        plan.awaits_tokens = True
        chosen = [draft for draft in chosen if not draft.request.num_in_flight]
        while chosen and (chosen := self._run_pass(plan, chosen)):
            if self._expect_surplus(plan, chosen, plan.row_price) <= 0:
                break

    def _expect_surplus(self, plan: Plan, drafts: Sequence[Draft], row_price: float) -> float:
        records = ((self._histories[draft.request].acceptance, draft.chance) for draft in drafts)
        gain = sum(record.expect_gain(chance, row_price) for record, chance in records)
        return gain - plan.rate * plan.costs.per_pass

    def _repays_stall(self, plan: Plan, drafts: Sequence[Draft], row_price: float) -> bool:
        """Return whether the passes should gain more than the batch loses with its overlap."""
        records = [self._histories[draft.request].acceptance for draft in drafts]
        owed = plan.rate * plan.costs.stall
        for length in range(max(draft.limit for draft in drafts)):
            if owed <= 0:
                break
            pairs = zip(records, drafts, strict=True)
            gain = sum(
                r.expect_gain(r.mean**length, row_price) for r, d in pairs if length < d.limit
            )
            if (surplus := gain - plan.rate * plan.costs.per_pass) <= 0:
                break
            owed -= surplus
        return owed <= 0

    def _probe(self, plan: Plan, draft: Draft, backlog: int) -> None:
        """Save up for one pass, its backlog included, and run it. A likely guess is verified."""
        costs = plan.costs
        expected = costs.per_pass + backlog * costs.per_read
        if self._probe_credit < expected + costs.stall:
            self._probe_credit += PROBE_SHARE
        elif draft.request.num_in_flight:
            plan.awaits_tokens = True
        else:
            plan.is_trial = True
            self._run_pass(plan, [draft])
            # In a pipeline, a batch of this size may never have been timed.
            spent = plan.proposer_s / costs.plain_s if costs.plain_s < inf else expected
            loss = sum(max(costs.per_row(1) - chance / plan.rate, 0) for chance in draft.chances)
            num_stalls = 1 + bool(draft.tokens)  # to get the last token, and to verify the guess
            self._probe_credit -= spent + loss + num_stalls * costs.stall
            self._probe_credit = max(self._probe_credit, -MAX_DEBT)

    def _run_pass(self, plan: Plan, drafts: Sequence[Draft]) -> list[Draft]:
        """Ask for one more token of each draft. Return the drafts that may go on."""
        backlog, started_at = self._count_backlog(drafts), time.perf_counter()
        guesses = self.proposer.propose([draft.row for draft in drafts])
        elapsed_s = time.perf_counter() - started_at
        plan.costs.observe_pass(max(backlog - self._count_backlog(drafts), 0), elapsed_s)
        plan.proposer_s += elapsed_s
        plan.proposer_cost += plan.costs.per_pass
        going_on = []
        for draft, guess in zip(drafts, guesses, strict=True):
            if guess:
                history = self._histories[draft.request]
                if not draft.tokens:
                    history.position, history.guesses = len(draft.request.tokens), []
                history.guesses.append(guess)
                if plan.extend(draft, guess.token, history.acceptance.of(guess.confidence)):
                    going_on.append(draft)
        return going_on

    def _count_backlog(self, drafts: Sequence[Draft]) -> int:
        return sum(self.proposer.count_backlog(draft.request) or 0 for draft in drafts)


def _count_left(request: Request) -> int:
    num_generated = request.num_tokens - len(request.job.prompt)
    return min(max(EXPECTED_TOKENS, num_generated), request.max_num_tokens - request.num_tokens)
