"""The ranks that share a model, and all that they do through torch.distributed.

Orders travel on gloo even between GPUs: waiting there costs no processor time, and ends as soon
as a peer exits. Tensors travel on fairscale's model-parallel group, which is NCCL on GPUs.
"""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from llama_serve.errors import FatalError, first_line
from llama_serve.parallel.step import Order, Step, decode, encode, encoded_size

PACKET_SIZE = 2048  # integers; most steps fit, and so cost one broadcast


@contextmanager
def _contact() -> Iterator[None]:
    """torch reports a dead or silent peer as a plain RuntimeError."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # This rank's own trouble.
    except RuntimeError as error:
        reason = first_line(error).partition(". ")[0]
        raise FatalError(f"another rank has died or is not answering: {reason}") from None


@dataclass(frozen=True)
class Group:
    """The default is a rank on its own, whose collectives do nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    num_local_ranks: int = 1
    tensors: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, device: torch.device, timeout_s: float, backend: str | None = None) -> "Group":
        """Meet the other ranks that torchrun has started. On "gloo" they may share a GPU."""
        size = int(os.environ["WORLD_SIZE"])
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if size == 1:
            return cls(device)
        from fairscale.nn import model_parallel  # Slow to import, and one rank needs no groups.

        # fairscale's other groups have one member each and inherit gloo, so NCCL makes just one
        # communicator. No device_id is bound: it takes the device of its first tensor, below.
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_s))
        with redirect_stdout(io.StringIO()):
            backend = backend or ("nccl" if device.type == "cuda" else "gloo")
            model_parallel.initialize_model_parallel(size, model_parallel_backend=backend)
        num_local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        tensors = model_parallel.get_model_parallel_group()
        group = cls(device, dist.get_rank(), size, num_local_ranks, tensors)
        group.set_timeout(timeout_s)  # fairscale's groups come with torch's default.
        # NCCL connects on first use: find out now, not after loading, whether it can.
        group.all_reduce(torch.zeros(1, device=device)).item()
        return group

    def set_timeout(self, timeout_s: float) -> None:
        for group in (dist.group.WORLD, self.tensors) if self.size > 1 else ():
            assert group is not None
            group.set_timeout(timedelta(seconds=timeout_s))

    def synchronize(self) -> None:
        """Wait until this rank's device has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @_contact()
    def leave(self) -> None:
        """Drop all CUDA graphs first, or NCCL waits for them for ever (pytorch/pytorch#115388)."""
        if self.size > 1:
            dist.barrier()  # Fails if a rank is gone, so a clean exit means that all were well.
            dist.destroy_process_group()

    @_contact()
    def send(self, message: Step | Order) -> None:
        """From rank 0, to every worker's `receive`."""
        if self.size == 1:
            return
        data = encode(message)
        packet = np.zeros(PACKET_SIZE, np.int32)
        packet[: len(data)] = data[:PACKET_SIZE]
        dist.broadcast(torch.from_numpy(packet), 0)
        if len(data) > PACKET_SIZE:
            dist.broadcast(torch.from_numpy(data[PACKET_SIZE:]), 0)

    @_contact()
    def receive(self) -> Step | Order:
        data = np.empty(PACKET_SIZE, np.int32)
        dist.broadcast(torch.from_numpy(data), 0)
        if (size := encoded_size(data)) > PACKET_SIZE:
            data = np.resize(data, size)
            dist.broadcast(torch.from_numpy(data[PACKET_SIZE:]), 0)
        return decode(data)

    @_contact()
    def collect(self, value: int) -> list[int]:
        """Every rank's `value`, on every rank."""
        values = torch.zeros(self.size, dtype=torch.int64)
        values[self.rank] = value
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    @_contact()
    def broadcast(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.broadcast(x, 0, self.tensors)
        return x

    @_contact()
    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.tensors)
        return x

    @_contact()
    def gather(self, x: Tensor, columns: Sequence[range]) -> Tensor:
        """Put each rank's `columns` side by side on rank 0. The others get their own back."""
        if self.size == 1:
            return x
        padded = pad(x, (0, max(map(len, columns)) - x.shape[1]))  # gloo needs equal shapes.
        parts = [torch.empty_like(padded) for _ in columns] if self.rank == 0 else None
        dist.gather(padded, parts, 0, self.tensors)
        if parts is None:
            return x
        return torch.cat([p[:, : len(span)] for p, span in zip(parts, columns, strict=True)], 1)
