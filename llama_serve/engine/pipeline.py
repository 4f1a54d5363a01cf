"""Runners for pipeline parallelism, with the same `submit` and `collect` as a single stage.

The first stage embeds a step, runs its layers and sends the hidden states on. It is then free for
other steps, until `collect` receives the last stage's hidden states and runs the LM head on them.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from llama_serve.backends.transfer import Upload
from llama_serve.engine.runner import HEAD_ROWS, Chunk, Runner
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.engine.speculative.mtp import MtpRunner
from llama_serve.engine.subset import OutsideRunner, RelayRunner
from llama_serve.ipc.messages import Logprobs
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Command, Step


def make_runner(model: Decoder, num_blocks: int | Sequence[int], max_tokens: int) -> Runner:
    """Return the runner for this rank's place among a model's ranks, or outside them."""
    runner_class = MtpRunner if model.mtp else _choose_runner(model.ops.group)
    return runner_class(model, num_blocks, max_tokens)


def _choose_runner(group: Group) -> type[Runner]:
    if group.num_stages > 1:
        return LaterStage if group.stage else FirstStage
    if not group.has_shard:
        return OutsideRunner
    return RelayRunner if group.rank == 0 and group.world_rank != 0 else Runner


class FirstStage(Runner):
    """Holds the embedding, the first layers and the LM head. Rank 0 is in this stage."""

    def __init__(self, model: Decoder, num_blocks: int | Sequence[int], max_tokens: int) -> None:
        super().__init__(model, num_blocks, max_tokens)
        assert self.group.pipeline
        self._pipeline = self.group.pipeline
        # For each step: its number of logit rows, and a function that waits for them to return.
        self._in_flight: deque[tuple[int, Callable[[], Tensor]]] = deque()
        self._to_sample: deque[tuple[ScheduledStep, list[Chunk]]] = deque()

    def execute(self, step: Step) -> None:
        self._run_and_forward(step, Upload())

    def finish(self) -> None:
        """Run a worker's tensor-parallel shard of the LM head, while rank 0 is in `collect`."""
        for _ in self._returned_logits():
            pass

    def submit(self, scheduled: ScheduledStep) -> None:
        self.group.send(scheduled.step)
        upload = Upload()
        self._to_sample.append((scheduled, self._prepare(scheduled, upload)))
        self._run_and_forward(scheduled.step, upload)

    def collect(self) -> tuple[list[int], dict[int, Logprobs]]:
        self.group.send(Command.FINISH)
        self._sample(*self._to_sample.popleft(), self._returned_logits())
        return super().collect()

    def _run_and_forward(self, step: Step, upload: Upload) -> None:
        """Run this stage's layers, send their output on, and post the receive for the result."""
        states, _ = self._run_layers(step, upload)
        self._pipeline.send_forward(step, states)
        rows = states.new_empty(max(len(step.logit_rows), 1), states.shape[1])
        self._in_flight.append((len(step.logit_rows), self._pipeline.post_receive_back(rows)))

    def _returned_logits(self) -> Iterator[Tensor]:
        """Wait for the oldest step to leave the last stage, and yield its logits in chunks."""
        num_rows, wait_for_rows = self._in_flight.popleft()
        rows = wait_for_rows()
        for start in range(0, num_rows, HEAD_ROWS):
            yield self.model.logits(self.model.normalize(rows[start : start + HEAD_ROWS]))


class LaterStage(Runner):
    """Runs its layers on the previous stage's output. The last stage sends the logit rows back."""

    def __init__(self, model: Decoder, num_blocks: int | Sequence[int], max_tokens: int) -> None:
        model.allocate_stage_input(max_tokens)
        super().__init__(model, num_blocks, max_tokens)
        assert self.group.pipeline
        self._pipeline = self.group.pipeline

    def execute(self, step: Step) -> None:
        self._pipeline.receive_states(step, into=self.model.stage_input[: len(step.token_ids)])
        states, logit_rows = self._run_layers(step, Upload())
        if self.group.stage < self.group.num_stages - 1:
            self._pipeline.send_forward(step, states)
        elif len(step.logit_rows):
            self._pipeline.send_back(states.index_select(0, logit_rows))
        else:  # The first stage must still learn that the step is over.
            self._pipeline.send_back(torch.zeros_like(states[:1]))
