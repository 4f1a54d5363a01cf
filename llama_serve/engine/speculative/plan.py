"""The drafts for one step, and the rule for their length: the most tokens for the time spent."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from llama_serve.engine.request import Request, Row
from llama_serve.engine.speculative.costs import Costs

# A request with a draft in flight sits out an overlapped step. If such requests have more than this
# share of the rows, that costs more than overlap saves.
MAX_IDLED_SHARE = 1 / 4


@dataclass(eq=False)
class Draft:
    request: Request
    limit: int
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token is accepted, so falling

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    @property
    def row(self) -> Row:
        return Row(self.request, self.tokens.copy())


class Plan:
    """Times are in plain steps, as in costs.py, and prices and gains in tokens."""

    def __init__(self, batch_size: int, costs: Costs, is_trial: bool, is_overlapping: bool) -> None:
        self.costs = costs
        # In a trial rows count as cheaper than measured, so that a high estimate is tried again.
        self.is_trial = is_trial
        self.drafts: list[Draft] = []
        self.proposer_s = 0.0
        self.proposer_cost = 0.0
        self.awaits_tokens = False  # whether a model proposer will want this step's on the host
        self._batch_size = batch_size
        self._is_overlapping = is_overlapping  # whether the step before is still in flight
        self._num_rows = self._num_drafts = 0
        self._gain = 0.0

    @property
    def rate(self) -> float:
        """The tokens that a unit of time gives, by this plan or by plain steps: time's price."""
        return max(self._rate(self._num_rows, self._num_drafts, self._gain), self._batch_size)

    @property
    def row_price(self) -> float:
        return self.rate * self._per_row(self._num_rows + 1)

    def may_overlap(self, num_rows: int, num_drafts: int) -> bool:
        """Return whether the next step may overlap this one, without the requests that draft."""
        is_few = num_drafts + num_rows <= MAX_IDLED_SHARE * (self._batch_size + num_rows)
        return is_few and not self.awaits_tokens

    def extend(self, draft: Draft, token: int, acceptance: float) -> bool:
        """Add a token to a draft if it pays for its row. Return whether another may follow."""
        if (chance := draft.chance * acceptance) < self.row_price:
            return False
        self._num_drafts += not draft.tokens
        draft.tokens.append(token)
        draft.chances.append(chance)
        self._num_rows += 1
        self._gain += chance
        return len(draft.tokens) < draft.limit and token not in draft.request.job.stop_ids

    def trim(self) -> None:
        """Keep the likeliest tokens, as many as give the best rate. Rows do not all cost alike."""
        ranked = [(c, i == 0, d) for d in self.drafts for i, c in enumerate(d.chances)]
        ranked.sort(key=lambda entry: -entry[0])
        gains: Sequence[float] = [0, *accumulate(chance for chance, _, _ in ranked)]
        num_drafts = [0, *accumulate(int(is_first) for _, is_first, _ in ranked)]
        best = max(range(len(gains)), key=lambda n: self._rate(n, num_drafts[n], gains[n]))
        for _, _, draft in ranked[best:]:
            del draft.tokens[-1], draft.chances[-1]

    def _rate(self, num_rows: int, num_drafts: int, gain: float) -> float:
        cost = 1 + self.proposer_cost
        per_row = self._per_row(num_rows)
        if not self.may_overlap(num_rows, num_drafts):
            cost += self.costs.stall
        elif self._is_overlapping:  # Each request that drafts loses its row of the next step.
            gain, num_rows = gain - num_drafts, num_rows - num_drafts
        return (self._batch_size + gain) / (cost + num_rows * per_row)

    def _per_row(self, num_rows: int) -> float:
        cost = self.costs.per_row(num_rows)
        return min(cost, 1 / self._batch_size) / 2 if self.is_trial else cost
