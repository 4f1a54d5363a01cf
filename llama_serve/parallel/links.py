"""Sends known values over every link between the ranks, and times an all-reduce.

A broken link need not fail or hang. Peer access between some GPUs delivers zeros, and a model on
them would write fluent nonsense.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from llama_serve.errors import FatalError
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Step
from llama_serve.parallel.subsets import Subgroup

WIDTH = 1024
LARGE_ROWS = {"cpu": 128, "cuda": 1024}  # NCCL has other protocols for 4 MiB than for one row.
CURES = {
    "cpu": "test the machines' memory, and any network between them",
    "cuda": "peer access between the GPUs may be broken: set NCCL_P2P_DISABLE=1, or turn off the "
    "IOMMU and ACS; if that does not help, set NCCL_SHM_DISABLE=1, and between machines "
    "NCCL_IB_DISABLE=1",
}
NUM_ROUNDS, NUM_CALLS = 3, 8  # for timing


class Collectives(Protocol):
    """A Group, or a back end, which may have a faster way between the same ranks."""

    def all_reduce(self, x: Tensor) -> Tensor: ...

    def gather(self, x: Tensor, columns: Sequence[range]) -> Tensor: ...


def check_links(group: Group, collectives: Collectives) -> None:
    """Raise FatalError on every rank if any receives a wrong value. Every rank must call this."""
    if group.world_size == 1:
        return
    problems = []
    for num_rows in (1, LARGE_ROWS[group.device.type]):
        # Whole numbers, whose sums are exact. None is zero, and their period is a prime.
        known = torch.arange(num_rows * WIDTH, device=group.device) % 251 + 1
        for what, found, expected in _transfer(group, collectives, known.view(-1, WIDTH).float()):
            if num_wrong := int((found != expected).sum()):
                problems.append(
                    f"{what} gave rank {group.world_rank} {num_wrong} wrong values "
                    f"of {expected.numel()}; {CURES[group.device.type]}"
                )
    if problem := group.world.share(problems[0].encode() if problems else b""):
        raise FatalError(f"a link between the ranks corrupts data: {problem.decode()}")


def time_all_reduce(group: Group, collectives: Collectives, width: int) -> float:
    """Return the seconds that one row takes in the slowest stage. Every rank must call this."""
    row, times_ns = torch.zeros(1, width, device=group.device), []
    for _ in range(NUM_ROUNDS):
        start_ns = time.perf_counter_ns()
        for _ in range(NUM_CALLS):
            collectives.all_reduce(row)
        group.synchronize()
        times_ns.append(time.perf_counter_ns() - start_ns)
    return max(group.all_gather_int(min(times_ns))) / NUM_CALLS / 1e9


def _transfer(
    group: Group, collectives: Collectives, known: Tensor
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name of each transfer to this rank, what arrived, and what should have."""
    if (size := group.size) > 1:
        total = collectives.all_reduce(known * (group.rank + 1))
        yield "an all-reduce", total, known * sum(range(1, size + 1))
    if size > 1 and group.stage == 0:  # Only the first stage has logits to gather.
        columns = [range(*edges) for edges in pairwise(WIDTH * i // size for i in range(size + 1))]
        ours = columns[group.rank]
        whole = collectives.gather(known[:, ours.start : ours.stop].contiguous(), columns)
        if group.rank == 0:
            yield "a gather", whole, known
    if group.pipeline:
        before = (group.stage - 1) % group.num_stages
        arrived = _pass_around(group, known + group.stage)
        yield f"a send from stage {before}", arrived, known + before
    if isinstance(group, Subgroup) and group.link:  # Rank 0 samples for a model that it is not in.
        blank, is_rank_0 = torch.zeros_like(known), group.world_rank == 0
        yield "a send from rank 0", group.from_rank_0(known if is_rank_0 else blank), known
        yield "a send to rank 0", group.to_rank_0(blank if is_rank_0 else known), known


def _pass_around(group: Group, states: Tensor) -> Tensor:
    """Send `states` to the next stage, as a step would, and return the previous stage's."""
    assert group.pipeline
    pipeline, arrived = group.pipeline, torch.zeros_like(states)
    if group.stage == 0:
        pipeline.send_forward(Step.of([[0]], [0], [[0]], []), states)
        return pipeline.post_receive_back(arrived)()
    step = pipeline.receive()
    assert isinstance(step, Step)
    pipeline.receive_states(step, arrived)
    if group.stage < group.num_stages - 1:
        pipeline.send_forward(step, states)
    else:
        pipeline.send_back(states)
    return arrived
