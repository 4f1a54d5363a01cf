"""What the fair policy knows of each owner, and how the owners stand against each other."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from llama_serve.engine.batch import Batch
from llama_serve.engine.fair_queue import OwnerQueue, Rank, Usage
from llama_serve.engine.request import Request
from llama_serve.engine.shares import Holdings
from llama_serve.parallel.step import count_blocks

MAX_LEAD_TOKENS = 256  # An owner further ahead in use has no right to its share, unless modest.
MAX_MODEST_REQUESTS = 4  # enough for a chat and its autocomplete, but not for a flood
GROWTH_TOKENS = 32  # how far ahead admission looks, while the cache is tight


def count_growth_blocks(request: Request) -> int:
    """Return how many more blocks a request may need for its next GROWTH_TOKENS."""
    # The final token is never computed, so it needs no slot.
    length = min(request.num_tokens + GROWTH_TOKENS, request.max_num_tokens - 1)
    return max(count_blocks(length) - count_blocks(request.num_tokens), 0)


@dataclass(eq=False)
class Owner:
    """An owner that has requests. `queue` ranks those that are waiting or in prefill."""

    name: str
    weight: float
    requests: dict[int, Request] = field(default_factory=dict)  # by job id
    queue: OwnerQueue = field(default_factory=OwnerQueue)
    by_length: list[tuple[int, int]] = field(default_factory=list)  # waiting: (prompt length, id)
    newcomer: Request | None = None  # the request with which it arrived, until that is admitted
    is_claiming: bool = False  # from when a new request heads its queue, until it has its share
    stuck: Request | None = None  # the first waiting request that found too few free blocks
    overdue_at: float = inf  # when `stuck` begins to hold up other requests
    num_skips: int = 0  # the latest steps in a row that gave its running prefills nothing

    @property
    def num_running(self) -> int:
        return len(self.requests) - len(self.by_length)

    def rank(self, request: Request) -> Rank:
        return self.queue.ranks[request.job.id]

    def list_candidates(self, now: float) -> list[Request]:
        """Return the waiting requests to try: one that is overdue, the first and the shortest."""
        ids = [self.stuck.job.id] if self.stuck and now >= self.overdue_at else []
        ids += [rank.job_id for rank in self.queue.queued[:1]]
        ids += [job_id for _, job_id in self.by_length[:1]]
        return [self.requests[job_id] for job_id in dict.fromkeys(ids)]


class Standings:
    """The owners' use and holdings during the planning of one step.

    Most steps need few of these figures, so each is measured on first use.
    """

    def __init__(
        self, batch: Batch, owners: Mapping[str, Owner], waiting: Mapping[str, Owner], usage: Usage
    ) -> None:
        self._batch, self._owners, self._waiting, self._usage = batch, owners, waiting, usage
        self.now = time.monotonic()
        self.refused: set[Request] = set()  # They found too few free blocks.

    @cached_property
    def places(self) -> Holdings:
        held = {name: owner.num_running for name, owner in self._owners.items()}
        return Holdings(self._batch.max_size, held, self._weights, self._waiting)

    @cached_property
    def tokens(self) -> Holdings:
        """The tokens in the KV cache. A shared prefix counts for each request that reads it."""
        held = dict.fromkeys(self._owners, 0)
        for request in self._batch.running:
            held[request.job.owner] += request.num_tokens
        return Holdings(self._batch.cache.max_tokens, held, self._weights, self._waiting)

    @cached_property
    def num_growth_blocks(self) -> int:
        return sum(map(count_growth_blocks, self._batch.running))

    @cached_property
    def overdue(self) -> Request | None:
        """The overdue request of the least served owner that has one."""
        overdue = (owner for owner in self._waiting.values() if self.now >= owner.overdue_at)
        first = min(overdue, key=lambda owner: self._usage[owner.name], default=None)
        return first.stuck if first else None

    def count(self, request: Request, sign: int) -> None:
        """Update what has been measured, after an admission (+1) or a preemption (-1)."""
        measured = vars(self)
        measured.pop("_num_backfill_blocks", None)
        if request is measured.get("overdue"):
            del measured["overdue"]
        if "places" in measured:
            self.places.add(request.job.owner, sign)
        if "tokens" in measured:
            self.tokens.add(request.job.owner, sign * request.num_tokens)
        if "num_growth_blocks" in measured:
            self.num_growth_blocks += sign * count_growth_blocks(request)

    def is_ahead(self, owner: Owner) -> bool:
        """Return whether an owner is over MAX_LEAD_TOKENS ahead of the least served that waits."""
        return (self._usage[owner.name] - self._least_used) * owner.weight > MAX_LEAD_TOKENS

    def is_modest(self, owner: Owner) -> bool:
        """Return whether an owner has few requests, running or waiting, and all fit its share."""
        if len(owner.requests) > MAX_MODEST_REQUESTS:
            return False
        if not self.places.is_within_share(owner.name, len(owner.by_length)):
            return False
        num_tokens = sum(owner.requests[job_id].num_tokens for _, job_id in owner.by_length)
        return self.tokens.is_within_share(owner.name, num_tokens)

    def has_right(self, owner: Owner, request: Request) -> bool:
        """Return whether a waiting request would keep its owner within its share."""
        if self.places.is_within_share(owner.name, 1):
            has_place = (
                request is owner.newcomer or not self.is_ahead(owner) or self.is_modest(owner)
            )
        elif request is not owner.newcomer:
            return False
        elif self._batch.is_full:  # Its share is less than one place, so it takes turns by use.
            has_place = bool(self.find_losers(owner, request))
        else:
            has_place = self._usage[owner.name] <= self._least_used
        return has_place and self.tokens.is_within_share(owner.name, request.num_tokens)

    def find_losers(self, owner: Owner, request: Request) -> set[str]:
        """Return the owners that must give up a place, or else blocks, for a rightful request."""
        others = {each.job.owner for each in self._batch.running} - {owner.name}
        if not self._batch.is_full:
            level = self.tokens.of(owner.name, request.num_tokens)
            return {name for name in others if self.tokens.of(name) > level}
        if self.places.is_within_share(owner.name, 1):
            return {name for name in others if not self.places.is_within_share(name, 0)}
        return {name for name in others if self._usage[name] >= self._usage[owner.name]}

    def is_held_up(self, owner: Owner, request: Request) -> bool:
        """Return whether the free blocks are kept for an overdue request.

        While older requests are still in its way, later ones may use the blocks that it will not
        need (backfilling). Another owner's only request need just fit beside it.
        """
        overdue = self.overdue
        if not overdue or overdue is request or not self._yields_to(overdue, owner.name):
            return False
        if not owner.num_running and owner.name != overdue.job.owner:
            return self.count_blocks_left([overdue, request]) < 0
        return count_blocks(request.num_tokens) > self._num_backfill_blocks

    def list_passers(self, overdue: Request) -> list[Request]:
        """Return the later requests that must make way for an overdue one.

        Each is another owner's only running request. Since those are not held up, they might
        otherwise overlap for ever. The rest need only be waited for, which wastes no work.
        """
        names = {name for name, owner in self._owners.items() if owner.num_running == 1}
        names = {name for name in names - {overdue.job.owner} if self._yields_to(overdue, name)}
        later = (each for each in self._batch.running if each.job.id > overdue.job.id)
        return [each for each in later if each.job.owner in names]

    def count_blocks_left(self, requests: Iterable[Request]) -> int:
        """Estimate how many blocks would be free if the cache held just these requests."""
        num_needed = sum(count_blocks(each.num_tokens) for each in requests)
        return count_blocks(self._batch.cache.max_tokens) - num_needed

    def _yields_to(self, overdue: Request, name: str) -> bool:
        return self._usage[name] >= self._usage[overdue.job.owner]

    @cached_property
    def _weights(self) -> dict[str, float]:
        return {name: owner.weight for name, owner in self._owners.items()}

    @cached_property
    def _least_used(self) -> float:
        return min(map(self._usage.__getitem__, self._waiting), default=inf)

    @cached_property
    def _num_backfill_blocks(self) -> int:
        assert self.overdue
        later = [each for each in self._batch.running if each.job.id > self.overdue.job.id]
        if len(later) == len(self._batch.running):
            return 0
        return self.count_blocks_left([self.overdue, *later])
