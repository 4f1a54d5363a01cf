"""The scheduling policy: which requests a step admits, prefills and preempts.

`FairPolicy` shares a model among owners by weight. docs/scheduling.md states its rules.
"""

import time
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from math import inf
from typing import Protocol

from llama_serve.engine.batch import Batch
from llama_serve.engine.fair_queue import MAX_WAIT_S, Usage
from llama_serve.engine.owners import Owner, Standings, count_growth_blocks
from llama_serve.engine.request import Request, Status
from llama_serve.engine.shares import Holdings, split_tokens

SHARED_FOR_S = 3600.0  # how long a model counts as shared, after two owners have used it in turn
# For TIGHT_STEPS after replies have outgrown the cache, admission leaves them room to grow.
# Otherwise most of the requests admitted would soon be preempted.
TIGHT_STEPS = 1000
MAX_GRACE_STEPS = 256  # for which a request that was preempted is spared, once it has caught up


class Policy(Protocol):
    """Holds the waiting requests, and plans each step of a Batch."""

    @property
    def num_waiting(self) -> int: ...

    @property
    def num_owners(self) -> int:
        """How many owners have requests."""

    @property
    def is_shared(self) -> bool:
        """Whether another owner's request is likely to arrive while a step runs."""

    def waiting(self) -> Iterator[Request]:
        """Yield the waiting requests, roughly in the order in which they will be admitted."""

    def add(self, request: Request) -> None: ...

    def remove(self, request: Request) -> None:
        """Forget a request, whether it is waiting or running."""

    def plan_step(self) -> None:
        """Find KV slots for the batch's decodes, and spend its spare tokens on prefill."""


@dataclass
class _Setback:
    """A running or waiting request's latest preemption."""

    step: int
    num_computed_tokens: int  # the most that it has ever had
    spared_until: float = inf  # a step, which is known once the request has caught up


class FairPolicy:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._owners: dict[str, Owner] = {}
        self._waiting: dict[str, Owner] = {}  # the owners that have waiting requests
        self._usage = Usage()
        self._setbacks: dict[Request, _Setback] = {}
        self._step = 0  # how many have been planned
        self._latest_owner: str | None = None
        self._shared_until = -inf
        self.num_waiting = 0
        self._tight_until = 0  # a step
        self._standings = Standings(batch, self._owners, self._waiting, self._usage)

    @property
    def num_owners(self) -> int:
        return len(self._owners)

    @property
    def is_shared(self) -> bool:
        return time.monotonic() < self._shared_until

    def waiting(self) -> Iterator[Request]:
        for ranks in zip_longest(*(owner.queue.queued for owner in self._waiting.values())):
            for owner, rank in zip(self._waiting.values(), ranks, strict=True):
                if rank:
                    yield owner.requests[rank.job_id]

    def add(self, request: Request) -> None:
        job = request.job
        if self._latest_owner not in (None, job.owner):
            self._shared_until = time.monotonic() + SHARED_FOR_S
        self._latest_owner = job.owner
        if not (owner := self._owners.get(job.owner)):
            self._owners[job.owner] = owner = Owner(job.owner, job.weight, newcomer=request)
        owner.weight, owner.requests[job.id] = job.weight, request
        self._enqueue(owner, request)
        owner.is_claiming |= owner.queue.queued[0].job_id == job.id

    def remove(self, request: Request) -> None:
        owner = self._owners[request.job.owner]
        if request.status is Status.WAITING:
            self._dequeue(owner, request)
        owner.queue.remove(request.job.id)
        self._setbacks.pop(request, None)
        del owner.requests[request.job.id]
        if not owner.requests:
            del self._owners[owner.name]

    def plan_step(self) -> None:
        batch = self._batch
        self._step += 1
        self._standings = Standings(batch, self._owners, self._waiting, self._usage)
        for request in [r for r in batch.decodes if r.num_computed_tokens == r.num_slots]:
            self._make_room_to_grow(request)
        if not (self._waiting or batch.prefills):
            return
        if len(self._owners) == 1:
            (owner,) = self._owners.values()
            self._serve(owner, batch.num_spare_tokens, is_share_binding=False)
            return
        if overdue := self._standings.overdue:
            self._make_way(overdue)
        claimants = [each for each in self._waiting.values() if each.is_claiming]
        for owner in sorted(claimants, key=self._turn):
            self._claim_share(owner)
        self._share_tokens()

    # The queue

    def _enqueue(self, owner: Owner, request: Request) -> None:
        if owner.name not in self._waiting:
            self._usage.join(owner.name, self._waiting, self._owners)
            self._waiting[owner.name] = owner
        if request.num_tokens > len(request.job.prompt):
            cost = -inf  # Its client is in the middle of a reply.
        else:  # Rounded up to a power of two, so that similar prompts go in order of arrival.
            cost = 1 << (self._batch.cache.count_uncached(request) - 1).bit_length()
        owner.queue.add(request.job, cost)
        insort(owner.by_length, (len(request.job.prompt), request.job.id))
        self.num_waiting += 1

    def _dequeue(self, owner: Owner, request: Request) -> None:
        owner.queue.dequeue(request.job.id)
        del owner.by_length[bisect_left(owner.by_length, (len(request.job.prompt), request.job.id))]
        self.num_waiting -= 1
        if request is owner.stuck:
            owner.stuck, owner.overdue_at = None, inf
        if request is owner.newcomer:
            owner.newcomer = None
        if not owner.by_length:
            del self._waiting[owner.name]

    def _turn(self, owner: Owner) -> tuple[float, int]:
        """Sort the waiting owners, the least served first, after those that need no admission."""
        return self._usage[owner.name] if owner.by_length else -inf, owner.num_running

    # The token budget

    def _share_tokens(self) -> None:
        """Split the spare tokens among the owners, again and again while some leave theirs unused.

        In the first round, no owner is admitted beyond its share of places and blocks.
        """
        batch = self._batch
        spent = Counter([request.job.owner for request in batch.decodes])
        admissible = () if batch.is_full else self._waiting
        names = chain(admissible, (request.job.owner for request in batch.prefills))
        hungry = [self._owners[name] for name in dict.fromkeys(names)]
        hungry.sort(key=lambda owner: (-owner.num_skips, self._turn(owner)))
        is_first_round = True
        while hungry and batch.num_spare_tokens:
            weights = {owner.name: owner.weight for owner in hungry}
            quotas, sated = split_tokens(batch.num_spare_tokens, weights, spent), set()
            for owner in hungry:
                quota = min(quotas.get(owner.name, 0), batch.num_spare_tokens)
                num_served = self._serve(owner, quota, is_share_binding=is_first_round)
                spent[owner.name] += num_served
                if num_served < quota and not is_first_round:
                    sated.add(owner)
            hungry, is_first_round = [owner for owner in hungry if owner not in sated], False
        self._account(spent)

    def _account(self, spent: Counter[str]) -> None:
        """Add the step's tokens to each owner's use, except those recomputed after preemption.

        A modest owner's lead stops growing, since it gains only tokens that the others leave.
        """
        batch, standings = self._batch, self._standings
        for request, start in batch.chunks.items():
            if setback := self._setbacks.get(request):
                stop = min(request.num_computed_tokens, setback.num_computed_tokens)
                spent[request.job.owner] -= max(stop - start, 0)
        for name, num_tokens in spent.items():
            owner = self._owners[name]
            if not (standings.is_ahead(owner) and standings.is_modest(owner)):
                self._usage.charge(name, num_tokens / owner.weight)
        served = {request.job.owner for request in batch.chunks}
        for name in {request.job.owner for request in batch.prefills}:
            owner = self._owners[name]
            owner.num_skips = 0 if name in served else owner.num_skips + 1

    def _serve(self, owner: Owner, quota: int, is_share_binding: bool) -> int:
        """Spend up to `quota` tokens on an owner's requests, in order, and return how many."""
        batch, num_served = self._batch, 0
        passed: set[Request] = set()
        while num_served < quota and (request := self._choose_next(owner, passed)):
            # A request whose prefix another is about to compute gives its turn to that one.
            writer = batch.find_writer(request) if request.status is Status.WAITING else None
            if writer:
                may_run = writer in batch.prefills
            elif request.status is Status.WAITING:
                is_allowed = not is_share_binding or self._standings.has_right(owner, request)
                may_run = is_allowed and self._admit(owner, request)
            else:
                may_run = True
            if may_run and (num_tokens := self._prefill(writer or request, quota - num_served)):
                num_served += num_tokens
            else:
                passed.add(request)
        return num_served

    def _choose_next(self, owner: Owner, passed: set[Request]) -> Request | None:
        """Return the owner's first request, running or waiting, that has tokens to prefill."""
        running = (each for each in self._batch.prefills if each.job.owner == owner.name)
        choices = [each for each in running if each.num_uncomputed] + self._list_candidates(owner)
        return min((each for each in choices if each not in passed), key=owner.rank, default=None)

    def _prefill(self, request: Request, max_tokens: int) -> int:
        # A sliding window gets its blocks by the chunk. Other chunks will free some after the step.
        if not (self._batch.chunks or self._make_room_to_grow(request)):
            return 0
        num_tokens = self._batch.prefill(request, max_tokens)
        queue = self._owners[request.job.owner].queue
        queue.advance(num_tokens)
        if not request.num_uncomputed:
            queue.remove(request.job.id)
        setback = self._setbacks.get(request)
        if setback and request.num_computed_tokens >= setback.num_computed_tokens:
            grace = min(self._step - setback.step, MAX_GRACE_STEPS)
            setback.spared_until = min(setback.spared_until, self._step + grace)
        return num_tokens

    # Places and blocks

    def _list_candidates(self, owner: Owner) -> list[Request]:
        # A request that was preempted with a token in flight must wait for that token.
        candidates = owner.list_candidates(self._standings.now)
        return [r for r in candidates if not (r.num_in_flight or r in self._standings.refused)]

    def _admit(self, owner: Owner, request: Request, is_claim: bool = False) -> bool:
        batch, standings = self._batch, self._standings
        if batch.is_full or standings.is_held_up(owner, request):
            return False
        num_growth_blocks = 0
        if self._step < self._tight_until and batch.running and not is_claim:
            # Half is enough, since other replies end meanwhile.
            num_growth_blocks = (standings.num_growth_blocks + count_growth_blocks(request)) // 2
        if not batch.admit(request, num_growth_blocks):
            standings.refused.add(request)
            if not owner.stuck:
                owner.stuck, owner.overdue_at = request, standings.now + MAX_WAIT_S
            return False
        self._dequeue(owner, request)
        standings.count(request, 1)
        return True

    # Preemption

    def _claim_share(self, owner: Owner) -> None:
        """Admit the owner's next request if that is within its share, preempting others if need be.

        This comes before any chunk is planned, so that every running request can be preempted. Only
        a request that has never run may claim, so two cannot take turns at preempting each other.
        """
        batch, standings = self._batch, self._standings
        new = (each for each in self._list_candidates(owner) if each.started_at is None)
        if not (request := next((each for each in new if standings.has_right(owner, each)), None)):
            owner.is_claiming = bool(owner.newcomer)  # It has nothing, and its turn will come.
            return
        own = (owner.rank(each) for each in batch.prefills if each.job.owner == owner.name)
        is_next = all(owner.rank(request) < rank for rank in own)
        if not is_next or batch.find_writer(request):
            return
        num_preemptions = batch.num_preemptions
        while not self._admit(owner, request, is_claim=True):
            if standings.is_held_up(owner, request):
                return
            losers = standings.find_losers(owner, request)
            victims = [r for r in batch.running if r.job.owner in losers and not self._is_spared(r)]
            if not victims:  # Try again only if the claim has cost nothing, and may yet succeed.
                owner.is_claiming = bool(losers) and batch.num_preemptions == num_preemptions
                return
            self._preempt(victims, standings.places if batch.is_full else standings.tokens)

    def _make_way(self, overdue: Request) -> None:
        """Admit an overdue request once only passers are in its way, by preempting those."""
        batch, standings = self._batch, self._standings
        owner = self._owners[overdue.job.owner]
        victims = [each for each in standings.list_passers(overdue) if not self._is_spared(each)]
        if not victims or standings.count_blocks_left({overdue, *batch.running} - {*victims}) < 0:
            return
        while not self._admit(owner, overdue, is_claim=True):
            if not victims:  # It lacks something else, such as a state slot. Do not retry at once.
                owner.overdue_at = standings.now + MAX_WAIT_S
                return
            victims.remove(self._preempt(victims, standings.tokens))

    def _make_room_to_grow(self, request: Request) -> bool:
        """Preempt until a request's next token has a KV slot. Return False if it was preempted."""
        batch = self._batch
        while request.status is Status.RUNNING and not batch.reserve_next(request):
            victims = [each for each in batch.running if not self._is_spared(each)]
            self._preempt(victims or batch.running, self._standings.tokens)
            self._tight_until = self._step + TIGHT_STEPS
        return request.status is Status.RUNNING

    def _is_spared(self, request: Request) -> bool:
        """An owner's last running request gets as many steps as its latest preemption cost it."""
        setback = self._setbacks.get(request)
        is_last = self._owners[request.job.owner].num_running == 1
        return bool(setback and is_last and self._step <= setback.spared_until)

    def _preempt(self, victims: list[Request], holdings: Holdings) -> Request:
        """Of the owner that holds the most, preempt the newest victim of the worst priority."""
        names = dict.fromkeys(each.job.owner for each in reversed(victims))
        owner = self._owners[max(names, key=lambda name: (holdings.of(name), self._usage[name]))]
        own = (each for each in victims if each.job.owner == owner.name)
        request = max(own, key=lambda each: (each.job.priority, each.job.id))
        earlier = self._setbacks.get(request, request)
        furthest = max(request.num_computed_tokens, earlier.num_computed_tokens)
        self._setbacks[request] = _Setback(self._step, furthest)
        self._batch.preempt(request)
        self._standings.count(request, -1)
        owner.queue.remove(request.job.id)
        self._enqueue(owner, request)
        return request
