"""The group of a model that takes only some of the ranks.

Every step still goes to all ranks, so they keep one order of work, and notice a dead peer as usual.
Tensors pass only among the model's ranks. If rank 0 is not one of them, it has a link to the first:
a process group of two, which is NCCL between GPUs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from llama_serve.parallel.group import LOADING_TIMEOUT_S, Group, ProcessGroups, are_on_this_node
from llama_serve.parallel.peer_errors import translate_peer_errors
from llama_serve.parallel.step import Message


@dataclass(frozen=True, kw_only=True)
class Subgroup(Group):
    """One rank's view of a model's ranks. A rank outside them is a lone rank."""

    parent: Group
    members: tuple[int, ...]  # the model's ranks in `parent`
    link: dist.ProcessGroup | None  # on rank 0 and the first member, if they differ

    @property
    def world(self) -> Group:
        return self.parent

    @property
    def has_shard(self) -> bool:
        return self.parent.rank in self.members

    @property
    def ranks(self) -> Sequence[int]:
        return self.members if self.has_shard else (self.parent.rank,)

    @property
    def world_size(self) -> int:
        return self.parent.size

    def send(self, message: Message) -> None:
        self.parent.send(message)

    def receive(self) -> Message:
        return self.parent.receive()

    def broadcast(self, x: Tensor) -> Tensor:
        return super().broadcast(self.from_rank_0(x) if self.link else x)

    def from_rank_0(self, x: Tensor) -> Tensor:
        """Copy rank 0's `x` into the first member's. Both must call this."""
        return self._over_link(x, source=0)

    def to_rank_0(self, x: Tensor) -> Tensor:
        """Copy the first member's `x` into rank 0's. Both must call this."""
        return self._over_link(x, source=self.members[0])

    def _over_link(self, x: Tensor, source: int) -> Tensor:
        # Unlike gloo's sends, its broadcasts follow `set_timeout`, and take tensors on a GPU.
        with translate_peer_errors(f"rank {0 if self.world_rank else self.members[0]}"):
            dist.broadcast(x, source, self.link)
        return x


def take_ranks(world: Group, ranks: Sequence[int], timeout_s: float) -> Group:
    """Return the group for a model on `ranks`. All ranks must call this, in the same order.

    It may run beside steps, since NCCL connects only on first use, which is in the warm-up.
    """
    world.barrier()  # A rank that has failed says so here, and none waits for it to connect.
    if len(members := tuple(sorted(ranks))) == world.world_size:
        return world
    assert world.num_stages == 1
    backend = dist.get_backend(world.tensors)
    tensors = _connect(world.subset_tensors, members, backend, timeout_s)
    ends = (0, members[0]) if members[0] else ()
    link = _connect(world.subset_tensors, ends, backend, timeout_s)
    agreements = _connect(world.subset_agreements, members, "gloo", LOADING_TIMEOUT_S)
    has_shard = world.rank in members
    return Subgroup(
        world.device,
        members.index(world.rank) if has_shard else 0,
        len(members) if has_shard else 1,
        world.num_local_ranks,
        tensors=tensors,
        is_on_one_node=are_on_this_node(members, world.rank, world.num_local_ranks),
        agreements=agreements,
        parent=world,
        members=members,
        link=link,
    )


@translate_peer_errors()
def _connect(
    made: ProcessGroups, ranks: tuple[int, ...], backend: str, timeout_s: float
) -> dist.ProcessGroup | None:
    """Return the process group of `ranks`, or None on a rank that has no peer in it."""
    if len(ranks) > 1 and (ranks, backend) not in made:
        group = dist.new_group(ranks, timedelta(seconds=timeout_s), backend)
        made[ranks, backend] = group if dist.get_rank() in ranks else None
    return made.get((ranks, backend))
