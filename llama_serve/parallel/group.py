"""The process groups of the ranks that share a model, and all their collectives.

The ranks are divided into pipeline stages of consecutive ranks; without --pipeline there is one.
Each stage is a tensor-parallel group: fairscale's model-parallel group, which is NCCL on GPUs.
Rank 0's steps and commands travel on gloo even between GPUs, because a wait on gloo costs no
processor time, and ends as soon as a peer exits. What the ranks must agree on while they load a
model has a gloo group of its own, so that one thread can load while another runs steps.
"""

import io
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from llama_serve.parallel.peer_errors import translate_peer_errors
from llama_serve.parallel.pipeline import (
    SPARE_DEPTH,
    NcclPipelineGroup,
    PipelineGroup,
    warm_up_pipeline,
)
from llama_serve.parallel.point_to_point import Sends
from llama_serve.parallel.sharding import Shard, count_stage_ranks
from llama_serve.parallel.step import Command, Message, Step, decode, encode, encoded_size
from llama_serve.parallel.store import open_store

PACKET_SIZE = 2048  # integers; most steps fit, and so cost one broadcast
HOST = torch.device("cpu")
# Downloading and reading weights may take hours. A rank that dies is noticed without this timeout.
LOADING_TIMEOUT_S = 86_400

# By ranks and torch's back end. A rank outside a process group has None.
ProcessGroups = dict[tuple[tuple[int, ...], str], dist.ProcessGroup | None]


class FailedElsewhereError(Exception):
    """Another rank has called `Group.abandon` in place of the collective that this rank is in."""


def are_on_this_node(ranks: Sequence[int], own_rank: int, num_local_ranks: int) -> bool:
    first = own_rank - int(os.environ.get("LOCAL_RANK", own_rank))
    return all(0 <= rank - first < num_local_ranks for rank in ranks)  # as torchrun numbers them


@dataclass(frozen=True)
class Group:
    """One rank's view of its stage. The default is a lone rank, whose collectives do nothing."""

    device: torch.device
    rank: int = 0  # within the stage, like `size`
    size: int = 1
    num_local_ranks: int = 1  # on this node, in whichever stage
    tensors: dist.ProcessGroup | None = None  # the stage's tensor-parallel group
    commands: dist.ProcessGroup | None = None  # the same ranks on gloo; None: the world
    is_on_one_node: bool = False
    stage: int = 0
    num_stages: int = 1
    pipeline: PipelineGroup | None = None
    agreements: dist.ProcessGroup | None = None  # `ranks` on gloo; None: the world
    shares: tuple[float, ...] = ()  # of the model, as in Shard
    # What subsets.py has made. They outlast their models, for the next one on the same ranks.
    subset_tensors: ProcessGroups = field(default_factory=dict, compare=False)
    subset_agreements: ProcessGroups = field(default_factory=dict, compare=False)

    @property
    def world(self) -> "Group":
        """The group of all ranks, which is this one unless its model takes only some."""
        return self

    @property
    def has_shard(self) -> bool:
        """Whether this rank holds a part of the group's model."""
        return True

    @property
    def ranks(self) -> Sequence[int]:
        """The world ranks of all the group's stages."""
        return range(self.num_stages * self.size)

    @property
    def world_rank(self) -> int:
        return self.ranks[self.stage * self.size + self.rank]

    @property
    def world_size(self) -> int:
        return self.num_stages * self.size

    @property
    def shard(self) -> Shard:
        return Shard(self.rank, self.size, self.stage, self.num_stages, self.shares)

    @classmethod
    def join(
        cls, device: torch.device, timeout_s: float, backend: str | None = None, num_stages: int = 1
    ) -> "Group":
        return cls.meet(timeout_s).divide(device, num_stages, timeout_s, backend)

    @classmethod
    def meet(cls, timeout_s: float) -> "Group":
        """Connect to the other ranks on gloo. Until `divide`, they can only agree on values."""
        if (size := int(os.environ["WORLD_SIZE"])) == 1:
            return cls(HOST)
        rank, num_local_ranks = int(os.environ["RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if num_local_ranks == size:  # One node: do not listen on the network.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        timeout = timedelta(seconds=timeout_s)
        store = open_store(timeout)
        dist.init_process_group("gloo", timeout=timeout, world_size=size, rank=rank, store=store)
        agreements = dist.new_group(timeout=timedelta(seconds=LOADING_TIMEOUT_S))
        return cls(HOST, rank, size, num_local_ranks, agreements=agreements)

    def divide(
        self, device: torch.device, num_stages: int, timeout_s: float, backend: str | None = None
    ) -> "Group":
        """Divide the ranks into stages, on their devices. On "gloo", ranks may share a GPU."""
        size = count_stage_ranks(self.size, num_stages)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if self.size == 1:
            return Group(device)
        from fairscale.nn import model_parallel  # Slow to import, and one rank needs no groups.

        # fairscale's unused groups inherit gloo, so NCCL makes no idle communicator. No device_id
        # is bound: each group takes the device of its first tensor, below.
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        with redirect_stdout(io.StringIO()):
            model_parallel.initialize_model_parallel(
                size,
                num_stages,
                model_parallel_backend=backend,
                pipeline_backend=backend if num_stages > 1 else None,
            )
        stage, rank = divmod(self.rank, size)
        stage_ranks = range(stage * size, (stage + 1) * size)
        group = Group(
            device,
            rank,
            size,
            self.num_local_ranks,
            tensors=model_parallel.get_model_parallel_group(),
            commands=dist.new_subgroups(size)[0] if num_stages > 1 else None,
            is_on_one_node=are_on_this_node(stage_ranks, self.rank, self.num_local_ranks),
            stage=stage,
            num_stages=num_stages,
            agreements=self.agreements,
        )
        if num_stages > 1:
            pipeline = PipelineGroup.among(
                model_parallel.initialize.get_pipeline_parallel_ranks(), stage
            )
            group = replace(group, pipeline=pipeline)
            group = group.with_nccl_pipeline() if backend == "nccl" else group
        group.set_timeout(timeout_s)  # fairscale's groups come with torch's default.
        # NCCL connects on first use: find out now, not after loading, whether that works.
        group.all_reduce(torch.zeros(1, device=device)).item()
        if group.pipeline:
            warm_up_pipeline(group.pipeline, stage, num_stages, device)
        return group

    def with_nccl_pipeline(self) -> "Group":
        """Return this group with hidden states sent from GPU to GPU. Every rank must call it."""
        from fairscale.nn.model_parallel import initialize

        assert self.pipeline
        onward = initialize.get_pipeline_parallel_group()
        rings = [list(range(rank, self.world_size, self.size)) for rank in range(self.size)]
        back, _ = dist.new_subgroups_by_enumeration(rings, backend=dist.get_backend(onward))
        sends = Sends(self.num_stages + SPARE_DEPTH)
        pipeline = NcclPipelineGroup(**vars(self.pipeline), onward=onward, back=back, sends=sends)
        return replace(self, pipeline=pipeline)

    def on_host(self) -> "Group":
        """Return the same ranks on gloo, for a model that runs on the CPU."""
        if self.device == HOST:
            return self
        pipeline = self.pipeline and self.pipeline.over_gloo()
        return replace(self, device=HOST, tensors=self.commands, pipeline=pipeline)

    def set_timeout(self, timeout_s: float) -> None:
        groups = [dist.group.WORLD, self.tensors, self.commands] if self.world_size > 1 else []
        for group in filter(None, [*groups, *self.subset_tensors.values()]):
            group.set_timeout(timedelta(seconds=timeout_s))
        if self.pipeline:
            self.pipeline.set_timeout(timedelta(seconds=timeout_s))

    def synchronize(self) -> None:
        """Wait until this rank's device has finished its queued work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def leave(self) -> None:
        """Destroy the process groups.

        Drop all CUDA graphs first, or NCCL waits for them for ever (pytorch/pytorch#115388).
        """
        self.wait_for_all()  # Fails if a rank is gone, so a clean exit means that all were well.
        if self.world_size > 1:
            dist.destroy_process_group()

    @translate_peer_errors()
    def wait_for_all(self) -> None:
        """A barrier for the thread that runs steps, which a load's agreements do not disturb."""
        if self.world_size > 1:
            dist.barrier()

    def send(self, message: Message) -> None:
        """Send from rank 0 to the workers. Later stages get a step with its hidden states."""
        if self.size > 1:
            self._broadcast(message)
        self._relay(message)

    def receive(self) -> Message:
        message = (
            self.pipeline.receive() if self.pipeline and self.stage else self._await_broadcast()
        )
        self._relay(message)
        return message

    def _relay(self, message: Message) -> None:
        is_for_all = not isinstance(message, Step) and message is not Command.FINISH
        if is_for_all and self.pipeline and self.stage < self.num_stages - 1:
            self.pipeline.send(message)

    @translate_peer_errors()
    def _broadcast(self, message: Message) -> None:
        data = encode(message)
        packet = np.zeros(PACKET_SIZE, np.int32)
        packet[: len(data)] = data[:PACKET_SIZE]
        dist.broadcast(torch.from_numpy(packet), 0, self.commands)
        if len(data) > PACKET_SIZE:
            dist.broadcast(torch.from_numpy(data[PACKET_SIZE:]), 0, self.commands)

    @translate_peer_errors()
    def _await_broadcast(self) -> Message:
        data = np.empty(PACKET_SIZE, np.int32)
        dist.broadcast(torch.from_numpy(data), 0, self.commands)
        if (size := encoded_size(data)) > PACKET_SIZE:
            data = np.resize(data, size)
            dist.broadcast(torch.from_numpy(data[PACKET_SIZE:]), 0, self.commands)
        return decode(data)

    def all_gather_int(self, value: int) -> list[int]:
        """Return the `value` of each of `ranks`, on all of them."""
        *values, num_failures = self._exchange(value, has_failed=False)
        if num_failures:
            raise FailedElsewhereError
        return values

    def abandon(self) -> None:
        """Make the other ranks' next `all_gather_int` or `barrier` raise FailedElsewhereError."""
        self._exchange(0, has_failed=True)

    @translate_peer_errors()
    def _exchange(self, value: int, has_failed: bool) -> list[int]:
        values = torch.zeros(len(self.ranks) + 1, dtype=torch.int64)
        values[self.ranks.index(self.world_rank)], values[-1] = value, has_failed
        if len(self.ranks) > 1:
            dist.all_reduce(values, group=self.agreements)
        return values.tolist()

    @translate_peer_errors()
    def share(self, data: bytes) -> bytes:
        """Return the `data` of the first of `ranks` that has any, on all of them."""
        sizes = self.all_gather_int(len(data))
        if len(sizes) == 1 or not any(sizes):
            return data
        source, size = next(pair for pair in zip(self.ranks, sizes, strict=True) if pair[1])
        shared = bytearray(data if source == self.world_rank else size)
        dist.broadcast(torch.frombuffer(shared, dtype=torch.uint8), source, self.agreements)
        return bytes(shared)

    def barrier(self) -> None:
        """Wait until all of `ranks` have called this."""
        self.all_gather_int(0)

    def all_gather_int_in_stage(self, value: int) -> list[int]:
        """Return the `value` of each rank in this stage. The ranks of all stages must call it."""
        return self.all_gather_int(value)[self.stage * self.size :][: self.size]

    @translate_peer_errors()
    def broadcast(self, x: Tensor) -> Tensor:
        """Copy rank 0's `x` into that of the model's other ranks."""
        if self.size > 1:
            dist.broadcast(x, self.ranks[0], self.tensors)
        return x

    @translate_peer_errors()
    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.tensors)
        return x

    @translate_peer_errors()
    def gather(self, x: Tensor, columns: Sequence[range]) -> Tensor:
        """Concatenate each rank's `columns` on the first rank. The others get their `x` back."""
        if self.size == 1:
            return x
        padded = pad(x, (0, max(map(len, columns)) - x.shape[1]))  # gloo needs equal shapes.
        parts = [torch.empty_like(padded) for _ in columns] if self.rank == 0 else None
        dist.gather(padded, parts, self.ranks[0], self.tensors)
        if parts is None:
            return x
        return torch.cat([p[:, : len(span)] for p, span in zip(parts, columns, strict=True)], 1)
