"""Pipeline parallelism: a rank's connections to the same rank of the previous and next stages.

A step goes from stage to stage with its hidden states, and the last stage sends the rows that need
logits back to the first. Hidden states are fp32 on every back end, so stages add no rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from llama_serve.parallel.peer_errors import translate_peer_errors
from llama_serve.parallel.point_to_point import Inbox, Outbox, Sends
from llama_serve.parallel.step import Ints, Message, Step, decode, encode

SPARE_DEPTH = 2  # messages that may be in flight, beyond one step for each stage


@dataclass(frozen=True)
class PipelineGroup:
    """Connects the stages over gloo. A step and its hidden states are one message."""

    inbox: Inbox
    outbox: Outbox
    before: str  # the neighbours, as errors name them
    after: str

    @staticmethod
    def among(ranks: Sequence[int], stage: int) -> "PipelineGroup":
        """Connect to the neighbours of `stage` in `ranks`, which holds one rank of each stage."""
        before, after = ((stage + turn) % len(ranks) for turn in (-1, 1))
        names = (f"rank {ranks[other]}, in stage {other}," for other in (before, after))
        return PipelineGroup(
            Inbox(ranks[before]), Outbox(ranks[after], len(ranks) + SPARE_DEPTH), *names
        )

    def set_timeout(self, timeout: timedelta) -> None:
        """Set the timeout here, as gloo's sends and receives ignore a change to their group's."""
        self.inbox.timeout = self.outbox.sends.timeout = timeout

    def send(self, message: Message) -> None:
        with translate_peer_errors(self.after):
            self.outbox.send(encode(message))

    def receive(self) -> Message:
        with translate_peer_errors(self.before):
            return decode(self.inbox.receive())

    def send_forward(self, step: Step, states: Tensor) -> None:
        self.send(replace(step, states=_words(states)))

    def receive_states(self, step: Step, into: Tensor) -> None:
        into.copy_(torch.from_numpy(step.states.view(np.float32)).view(into.shape))

    def send_back(self, rows: Tensor) -> None:
        with translate_peer_errors(self.after):
            self.outbox.send(_words(rows))

    def post_receive_back(self, rows: Tensor) -> Callable[[], Tensor]:
        """Return a call that fills `rows` from the last stage. Make such calls in step order."""
        return partial(self._fill, rows)

    def _fill(self, rows: Tensor) -> Tensor:
        with translate_peer_errors(self.before):
            words = self.inbox.receive()
        return rows.copy_(torch.from_numpy(words.view(np.float32)).view(rows.shape))

    def over_gloo(self) -> "PipelineGroup":
        return PipelineGroup(self.inbox, self.outbox, self.before, self.after)


@dataclass(frozen=True)
class NcclPipelineGroup(PipelineGroup):
    """Sends hidden states from GPU to GPU on NCCL, without blocking the host. Steps stay on gloo.

    NCCL runs the transfers between two ranks in order, whatever their direction. With two stages,
    the next step's states would hold up the previous step's returning rows, so the way back has a
    process group of its own.
    """

    onward: dist.ProcessGroup
    back: dist.ProcessGroup
    sends: Sends

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self.onward.set_timeout(timeout)
        self.back.set_timeout(timeout)

    def send_forward(self, step: Step, states: Tensor) -> None:
        self.send(replace(step, states=step.states[:0]))
        with translate_peer_errors(self.after):
            # Cloned, because the CUDA graph's next replay overwrites `states`.
            self.sends.start(states.clone(), self.outbox.rank, self.onward)

    def receive_states(self, step: Step, into: Tensor) -> None:
        with translate_peer_errors(self.before):
            dist.recv(into, self.inbox.rank, self.onward)

    def send_back(self, rows: Tensor) -> None:
        with translate_peer_errors(self.after):
            self.sends.start(rows, self.outbox.rank, self.back)

    def post_receive_back(self, rows: Tensor) -> Callable[[], Tensor]:
        # Posted now, so that no transfer ever depends on what this rank does later.
        with translate_peer_errors(self.before):
            return partial(self._await, dist.irecv(rows, self.inbox.rank, self.back), rows)

    def _await(self, posted: Any, rows: Tensor) -> Tensor:
        with translate_peer_errors(self.before):
            posted.wait()
        return rows


def warm_up_pipeline(
    pipeline: PipelineGroup, stage: int, num_stages: int, device: torch.device
) -> None:
    """Send a dummy step through all stages and back, since NCCL connects on first use."""
    states = torch.zeros(1, 1, device=device)
    if stage == 0:
        pipeline.send_forward(Step.of([[0]], [0], [[0]], []), states)
        pipeline.post_receive_back(states)().item()
        return
    step = pipeline.receive()
    assert isinstance(step, Step)
    pipeline.receive_states(step, states)
    if stage < num_stages - 1:
        pipeline.send_forward(step, states)
    else:
        pipeline.send_back(states)


def _words(states: Tensor) -> Ints:
    return states.cpu().numpy().reshape(-1).view(np.int32)
