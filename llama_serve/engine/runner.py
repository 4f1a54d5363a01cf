"""Runs steps on this rank's slice of the model.

Rank 0 submits a step and later collects its tokens. On a GPU the step runs in between, and the
next one may be submitted first: it reads its inputs from the earlier sample, on the device.
"""

from collections import deque
from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from llama_serve.engine.logprobs import Scores
from llama_serve.engine.sampler import sample
from llama_serve.engine.scheduler import Plan
from llama_serve.jobs import Logprobs
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.step import Step

HEAD_ROWS = 64  # Logits are wide, so only this many rows of them exist at once.


class Runner:
    def __init__(self, model: Decoder, num_blocks: int, max_tokens: int) -> None:
        model.allocate_cache(num_blocks)
        self.model = model
        self.group = model.ops.group
        self._forward = model.ops.capture(model.forward, max_tokens)
        self._no_tokens = torch.empty(0, dtype=torch.int32, device=self.group.device)
        self._last_sample = self._no_tokens
        self._results: deque[tuple[Tensor, torch.cuda.Event | None, dict[int, Logprobs]]] = deque()

    def logits(self, step: Step) -> Iterator[Tensor]:
        """Run a step. Every rank must exhaust this, but only rank 0's logits are whole."""
        hidden = self._forward(step, self._token_ids(step))
        for start in range(0, len(step.logit_rows), HEAD_ROWS):
            rows = torch.from_numpy(step.logit_rows[start : start + HEAD_ROWS])
            yield self.model.logits(hidden.index_select(0, rows.to(hidden.device)))

    def follow(self, step: Step) -> None:
        """A worker's part in a step."""
        for _ in self.logits(step):
            pass

    def submit(self, plan: Plan) -> None:
        self.group.send(plan.step)
        chunks = [self._no_tokens]
        logprobs: dict[int, Logprobs] = {}
        for start, logits in zip(count(0, HEAD_ROWS), self.logits(plan.step)):
            scores = Scores(plan, start, logits)  # before sampling alters them
            if requests := plan.sampled[start : start + HEAD_ROWS]:
                chunks.append(sample(self.model.ops, logits[: len(requests)], requests))
            logprobs |= scores.read(chunks[-1])
        self._last_sample = tokens = torch.cat(chunks)
        copied = None
        if tokens.is_cuda:
            tokens = tokens.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream().record_event()
        self._results.append((tokens, copied, logprobs))

    def is_done(self) -> bool:
        """Whether `collect` would return at once."""
        copied = self._results[0][1]
        return copied is None or bool(copied.query())

    def collect(self) -> tuple[list[int], dict[int, Logprobs]]:
        """The tokens of the oldest step that has not been collected, and logprobs by row."""
        tokens, copied, logprobs = self._results.popleft()
        if copied is not None:
            copied.synchronize()
        return tokens.tolist(), logprobs

    def _token_ids(self, step: Step) -> Tensor:
        ids = torch.from_numpy(step.token_ids).to(self.group.device)
        if step.token_ids.min() >= 0:
            return ids
        if self.group.rank == 0:
            ids = torch.where(ids < 0, self._last_sample[(-1 - ids).clamp(min=0)], ids)
        return self.group.broadcast(ids)
