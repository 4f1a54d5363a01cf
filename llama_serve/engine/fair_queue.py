"""Fair queueing: which owner goes next, and which of an owner's jobs. See docs/scheduling.md.

The engine's policy, the grammar compiler and the transformers workers share these parts. Each has
its own unit of cost, such as tokens or seconds.
"""

import time
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from llama_serve.ipc.messages import Job

MAX_WAIT_S = 10.0  # for how long others may pass a job that does not fit, or has a worse priority
MAX_IDLE_OWNERS = 1024  # whose use is remembered


class Usage:
    """Each owner's use divided by its weight. The counts start afresh when no owner is waiting."""

    def __init__(self) -> None:
        self._used: dict[str, float] = {}

    def __getitem__(self, owner: str) -> float:
        return self._used[owner]

    def __len__(self) -> int:
        return len(self._used)

    def join(self, owner: str, waiting: Collection[str], running: Iterable[str] = ()) -> None:
        """Add an owner to the `waiting` ones. It starts no lower than they, so it has no credit.

        An owner that is ahead stays so, or it could clear its debt by pausing between requests.
        The `running` owners lose their credit too, and go on being counted.
        """
        floor = min(map(self._used.__getitem__, waiting), default=0.0)
        remembers = waiting and len(self._used) - len(waiting) < MAX_IDLE_OWNERS
        self._used = {
            name: used
            for name, used in self._used.items()
            if name in waiting or (remembers and used > floor)
        }
        for name in (owner, *running):
            self._used.setdefault(name, floor)

    def charge(self, owner: str, weighted_cost: float) -> None:
        if owner in self._used:
            self._used[owner] += weighted_cost


class Rank(NamedTuple):
    """A job's position among its owner's jobs. The least goes first."""

    priority: int
    finish: float  # the virtual time at which an equal share for each job would finish this one
    job_id: int


class OwnerQueue:
    """One owner's jobs, by priority and then by virtual finish time (weighted fair queueing).

    A cheap job passes a costly one, but only until the virtual time has caught up with the costly
    one. A job keeps its rank from `add` to `remove`, and is queued from `add` to `dequeue`.
    """

    def __init__(self) -> None:
        self.ranks: dict[int, Rank] = {}  # by job id, oldest first
        self.queued: list[Rank] = []  # sorted
        self._costs: dict[int, float] = {}
        self._virtual_time = 0.0
        self._promoted_at = 0.0

    def add(self, job: Job, cost: float) -> None:
        if not self.ranks:
            self._promoted_at = time.monotonic()
        self._costs[job.id] = cost
        self.ranks[job.id] = rank = Rank(job.priority, self._virtual_time + cost, job.id)
        insort(self.queued, rank)

    def dequeue(self, job_id: int) -> bool:
        """Take a job out of `queued`, and return whether it was there."""
        index = bisect_left(self.queued, rank := self.ranks[job_id])
        if is_queued := self.queued[index : index + 1] == [rank]:
            del self.queued[index]
        return is_queued

    def remove(self, job_id: int) -> None:
        if job_id in self.ranks:
            self.dequeue(job_id)
            del self.ranks[job_id], self._costs[job_id]

    def advance(self, cost: float) -> None:
        """Count work that was done for any of the jobs."""
        if self.ranks:
            self._virtual_time += cost / len(self.ranks)
            if time.monotonic() - self._promoted_at > MAX_WAIT_S:
                self._promote_oldest()

    def _promote_oldest(self) -> None:
        """Give the oldest job the best priority that any has, so that a low one cannot starve."""
        self._promoted_at = time.monotonic()
        priority, _, job_id = next(iter(self.ranks.values()))
        if (best := min(self.ranks.values()).priority) < priority:
            is_queued = self.dequeue(job_id)
            self.ranks[job_id] = rank = Rank(best, self._virtual_time + self._costs[job_id], job_id)
            if is_queued:
                insort(self.queued, rank)


class FairQueue:
    """The waiting jobs of all owners. Iteration gives the least served owner's jobs first."""

    def __init__(self) -> None:
        self._jobs: dict[int, Job] = {}
        self._queues: dict[str, OwnerQueue] = {}  # of the owners that have jobs here
        self._usage = Usage()

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return (self._jobs[rank.job_id] for queue in self._in_turn() for rank in queue.queued)

    def heads(self) -> list[Job]:
        """Return each owner's first job, the least served owner's first."""
        return [self._jobs[queue.queued[0].job_id] for queue in self._in_turn()]

    def add(self, job: Job, cost: float) -> None:
        """Queue a job. `cost` is an estimate, which orders it among its owner's jobs."""
        if job.owner not in self._queues:
            self._usage.join(job.owner, self._queues)
            self._queues[job.owner] = OwnerQueue()
        self._jobs[job.id] = job
        self._queues[job.owner].add(job, cost)

    def remove(self, job_id: int) -> None:
        if job := self._jobs.pop(job_id, None):
            self._queues[job.owner].remove(job_id)
            if not self._queues[job.owner].queued:
                del self._queues[job.owner]

    def charge(self, job: Job, cost: float) -> None:
        """Count work that was done for a job, which need not be in the queue any more."""
        self._usage.charge(job.owner, cost / job.weight)
        if queue := self._queues.get(job.owner):
            queue.advance(cost)

    def _in_turn(self) -> list[OwnerQueue]:
        # Of owners with equal use, the one that came last goes first: it has had nothing yet.
        owners = [*reversed(self._queues)]
        owners.sort(key=self._usage.__getitem__)
        return [self._queues[owner] for owner in owners]
