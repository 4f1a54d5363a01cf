"""The cache of a model with recurrent layers: KV blocks, state slots, snapshots and the draft log.

A prefix can be reused only up to a snapshot. Kernels save snapshots in passing, so no step is cut
short for one, and a resumed request reads its snapshot in place. parallel/state_plan.py has the
instructions that a step carries. Lengths named `num_blocks` count KV blocks from position 0.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from llama_serve.engine.cache.manager import CacheManager, count_reusable_blocks
from llama_serve.engine.cache.snapshots import Purpose, SnapshotPool, find_resume_points
from llama_serve.engine.request import Request
from llama_serve.parallel.state_plan import (
    DRAFT_LOG_ROWS,
    MAX_DRAFT_TOKENS,
    ZERO_STATE,
    StatePlan,
    with_state_plans,
)
from llama_serve.parallel.step import BLOCK_SIZE, Step, count_blocks

MIN_FORK_BLOCKS = 2  # A fork nearer than this to an earlier snapshot gets none of its own.
LOOKAHEAD_REQUESTS = 64  # of the queue, which are searched for forks from a running prompt
SPARE_INTERVAL_BLOCKS = 128  # While slots are plentiful, a long sequence leaves one this often.


@dataclass(eq=False)
class SequenceState:
    """A running request's recurrent state, as it will be once the scheduled steps have run."""

    slot: int  # the request's own
    source: int  # where its state is: that slot, or until its first step a snapshot or ZERO_STATE
    position: int  # how many tokens that state has seen
    resume_points: dict[int, Purpose]  # by number of blocks
    inherited: list[bytes]  # the earlier snapshots that its conversation still needs
    latest: int = 0  # the number of blocks before its moving snapshot
    logged: list[int] = field(default_factory=list)  # the log rows of its last step's draft
    reserved: list[int] = field(default_factory=list)  # those for the step being scheduled

    @property
    def held_slots(self) -> list[int]:
        return [*{self.slot, self.source} - {ZERO_STATE}]


class StateCacheManager(CacheManager):
    def __init__(self, num_blocks: int, num_slots: int) -> None:
        super().__init__(num_blocks)
        self.slots = SnapshotPool(num_slots)
        self._states: dict[Request, SequenceState] = {}
        self._free_log_rows = [*range(DRAFT_LOG_ROWS)]

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self.slots.num_used

    def find_writer(self, request: Request, prefills: Iterable[Request]) -> Request | None:
        """Also find a running request whose state has yet to get past the end of the cached prefix.

        That request will see the fork in the queue, and take a snapshot there.
        """
        if writer := super().find_writer(request, prefills):
            return writer
        num_shared = self.groups[0].find_prefix(request, count_reusable_blocks(request)).num_blocks
        near = range(num_shared - MIN_FORK_BLOCKS, num_shared)
        if near.start < 0 or any(self.slots.find(request.block_hash(i)) is not None for i in near):
            return None
        position, digest = num_shared * BLOCK_SIZE, request.block_hash(num_shared - 1)
        for other, state in self._states.items():
            is_before = state.position <= position <= len(other.job.prompt)
            if is_before and other.block_hash(num_shared - 1) == digest:
                return other
        return None

    def admit(
        self, request: Request, num_growth_blocks: int = 0, limit: int | None = None
    ) -> int | None:
        """Start a request from its longest snapshot."""
        limit = count_reusable_blocks(request) if limit is None else limit
        num_shared = self.groups[0].find_prefix(request, limit).num_blocks
        hashes = [*map(request.block_hash, range(num_shared))]
        found = [index for index, key in enumerate(hashes) if self.slots.find(key) is not None]
        num_blocks = found[-1] + 1 if found else 0
        source = self.slots.find_cached_prefix(hashes[num_blocks - 1 : num_blocks])
        is_fork = num_shared - num_blocks >= MIN_FORK_BLOCKS
        if not self.slots.can_allocate(1, source):
            return None
        if super().admit(request, num_growth_blocks, num_blocks) is None:
            return None
        points = find_resume_points(request.job)
        if is_fork and num_shared not in points:
            purpose = self.slots.purpose_of(hashes[num_blocks - 1]) if found else None
            is_private = purpose not in (None, Purpose.OTHER_CONVERSATIONS)
            fork = Purpose.POSSIBLE_FORK if is_private else Purpose.OTHER_CONVERSATIONS
            points[num_shared] = fork
        inherited = self._inherit_snapshots([hashes[index] for index in found])
        self.slots.count_request()
        self._keep_snapshots(request, points, inherited)
        for other, state in self._states.items():  # However long its reply, these must not age.
            self._keep_snapshots(other, state.resume_points, state.inherited)
        slot, position = self.slots.allocate(1, source)[-1], num_blocks * BLOCK_SIZE
        state = SequenceState(slot, (*source, ZERO_STATE)[0], position, points, inherited)
        self._states[request] = state
        self.num_snapshot_misses += (num_shared - num_blocks) * BLOCK_SIZE
        return position

    def _inherit_snapshots(self, hashes: list[bytes]) -> list[bytes]:
        """Of the snapshots along a new request's prefix, return those that it leaves in use.

        It supersedes its conversation's others. Forks that it merely passes are left to age.
        """
        if hashes and self.slots.purpose_of(hashes[-1]) is Purpose.POSSIBLE_FORK:
            self.slots.keep(hashes[-1], Purpose.OTHER_CONVERSATIONS)  # Now it has proved one.
        purposes = {digest: self.slots.purpose_of(digest) for digest in hashes}
        turns = [digest for digest in hashes if purposes[digest] is Purpose.NEXT_USER_TURN]
        shared = [digest for digest in hashes if purposes[digest] is Purpose.OTHER_CONVERSATIONS]
        self.slots.demote(purposes.keys() - shared)
        return [*turns[-1:], *shared[:1], *{*shared}.intersection(hashes[-1:])]

    def _keep_snapshots(
        self, request: Request, points: Mapping[int, Purpose], inherited: Sequence[bytes]
    ) -> None:
        for digest in inherited:
            self.slots.keep(digest)
        for end in points.keys() - {0}:
            self.slots.keep(request.block_hash(end - 1), points[end])

    def count_draft_room(self, request: Request, num_spare_blocks: int) -> int:
        state = self._states[request]
        if request.num_computed_tokens > state.position + len(state.logged) + 1:
            return 0  # It ends a prefill in this step.
        room = super().count_draft_room(request, num_spare_blocks)
        return min(room, len(self._free_log_rows), MAX_DRAFT_TOKENS)

    def reserve_draft(self, request: Request, num_tokens: int) -> None:
        super().reserve_draft(request, num_tokens)
        self._states[request].reserved = [self._free_log_rows.pop() for _ in range(num_tokens)]

    def complete(self, step: Step, requests: Sequence[Request], waiting: Iterable[Request]) -> Step:
        """Add the state plans. Slots and log rows that the step uses are freed only after it."""
        queue, plans = [*islice(waiting, LOOKAHEAD_REQUESTS)], []
        first_positions = step.positions[step.token_starts[:-1]].tolist()
        for request, first in zip(requests, first_positions, strict=True):
            state = self._states[request]
            saves = self._take_snapshots(request, state, queue)
            saves.append((request.num_computed_tokens - state.position, state.slot))
            accepted = state.logged[: first - state.position]
            plans.append(StatePlan(state.source, saves, accepted, state.reserved))
        for request, plan in zip(requests, plans, strict=True):
            state = self._states[request]
            if state.source not in (state.slot, ZERO_STATE):
                self.slots.free([state.source])
            self.slots.free([slot for _, slot in reversed(plan.saves[:-1])])
            self._free_log_rows += state.logged
            state.source, state.position = state.slot, request.num_computed_tokens
            state.logged, state.reserved = state.reserved, []
        return with_state_plans(step, plans)

    def complete_read_only(self, step: Step, requests: Sequence[Request]) -> Step:
        states = map(self._states.__getitem__, requests)
        pairs = zip(states, step.positions[step.token_starts[:-1]].tolist(), strict=True)
        plans = [StatePlan(s.source, (), s.logged[: first - s.position]) for s, first in pairs]
        return with_state_plans(step, plans)

    def _take_snapshots(
        self, request: Request, state: SequenceState, queue: Sequence[Request]
    ) -> list[tuple[int, int]]:
        """Return the saves for the snapshots in a request's step, whose slots it allocates.

        The snapshot at a block's end is taken with the token after it, when all of the block's
        tokens are known to be right.
        """
        ends = range(count_blocks(state.position) or 1, count_blocks(request.num_computed_tokens))
        if not ends:
            return []
        points = {end: purpose for end, purpose in state.resume_points.items() if end in ends}
        for fork in sorted({_find_fork(request, other, ends) for other in queue} - {0}):
            near = [end for end in range(fork - MIN_FORK_BLOCKS + 1, fork) if end in points]
            points[near[0] if near else fork] = Purpose.OTHER_CONVERSATIONS
        self._drop_latest(request, state, ends[-1])
        # The moving snapshot is also where a cancelled or preempted request resumes.
        points.setdefault(ends[-1], Purpose.END_OF_REPLY)
        saves = []
        for end, purpose in sorted(points.items(), key=lambda point: -point[1]):
            digest = request.block_hash(end - 1)
            if self.slots.find(digest) is not None:
                self.slots.keep(digest, purpose)
            elif self.slots.has_room_for(purpose):
                saves.append((end * BLOCK_SIZE - state.position, self.slots.take(digest, purpose)))
                state.latest = end if purpose is Purpose.END_OF_REPLY else state.latest
        return sorted(saves)

    def _drop_latest(self, request: Request, state: SequenceState, next_end: int) -> None:
        """Give up a request's moving snapshot, now that the request has reached `next_end`."""
        end, state.latest = state.latest, 0
        hashes = [request.block_hash(end - 1)] if end else []
        if [*map(self.slots.purpose_of, hashes)] != [Purpose.END_OF_REPLY]:
            return
        if end // SPARE_INTERVAL_BLOCKS < next_end // SPARE_INTERVAL_BLOCKS:
            self.slots.demote(hashes)
        else:
            self.slots.evict(hashes)

    def release(self, request: Request) -> None:
        super().release(request)
        state = self._states.pop(request)
        self.slots.free(state.held_slots)
        self._free_log_rows += state.logged + state.reserved

    def evict(self, request: Request) -> None:
        super().evict(request)
        self.slots.evict(map(request.block_hash, range(request.num_cached_blocks)))

    def check_invariants(self, running: Sequence[Request]) -> None:
        super().check_invariants(running)
        assert self._states.keys() == set(running)
        self.slots.check_invariants(state.held_slots for state in self._states.values())
        rows = [row for state in self._states.values() for row in state.logged + state.reserved]
        assert sorted(rows + self._free_log_rows) == [*range(DRAFT_LOG_ROWS)]
        for request, state in self._states.items():
            assert 0 <= request.num_computed_tokens - state.position <= len(state.logged)


def _find_fork(request: Request, other: Request, ends: range) -> int:
    """Return how many blocks of its prompt a request shares with another, if that is in `ends`."""
    limit = min(len(request.job.prompt) // BLOCK_SIZE, count_reusable_blocks(other), ends.stop)
    candidates = range(ends.start, limit + 1)

    def differs(end: int) -> bool:
        return request.block_hash(end - 1) != other.block_hash(end - 1)

    fork = ends.start - 1 + bisect_left(candidates, True, key=differs)
    return fork if fork in ends else 0
