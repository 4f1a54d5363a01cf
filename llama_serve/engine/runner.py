"""Runs steps on this rank's slice of the model.

Rank 0 submits a step and later collects its tokens. On a GPU the step runs in between, and the
next one may be submitted first: it reads its inputs from the earlier sample, on the device.
"""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from llama_serve.backends.transfer import Download, Upload
from llama_serve.engine.sampling.logprobs import LogprobsGatherer
from llama_serve.engine.sampling.sampler import Sampler
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Logprobs
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.step import Step

HEAD_ROWS = 64  # Logits are wide, so only this many rows of them exist at once.

Chunk = tuple[Sampler | None, LogprobsGatherer]  # what becomes of that many rows


class Runner:
    def __init__(self, model: Decoder, num_blocks: int, max_tokens: int) -> None:
        model.allocate_cache(num_blocks)
        self.model = model
        self.group = model.ops.group
        self._forward = model.ops.capture(model.forward, max_tokens)
        self._no_tokens = torch.empty(0, dtype=torch.int32, device=self.group.device)
        self._last_sample = self._no_tokens
        self._results: deque[tuple[Download, list[LogprobsGatherer]]] = deque()

    def logits(self, step: Step, upload: Upload | None = None) -> Iterator[Tensor]:
        """Run a step. Every rank must exhaust this, but only rank 0's logits are whole."""
        hidden, logit_rows = self._run_layers(step, upload or Upload())
        for start in range(0, len(logit_rows), HEAD_ROWS):
            yield self.model.logits(hidden.index_select(0, logit_rows[start : start + HEAD_ROWS]))

    def execute(self, step: Step) -> None:
        """A worker's part in a step."""
        for _ in self.logits(step):
            pass

    def submit(self, scheduled: ScheduledStep) -> None:
        self.group.send(scheduled.step)
        upload = Upload()
        self._sample(
            scheduled, self._prepare(scheduled, upload), self.logits(scheduled.step, upload)
        )

    def is_done(self) -> bool:
        """Whether `collect` would return at once."""
        return self._results[0][0].is_done()

    def collect(self) -> tuple[list[int], dict[int, Logprobs]]:
        """The tokens of the oldest step that has not been collected, and logprobs by row."""
        download, gatherers = self._results.popleft()
        words = download.wait()
        logprobs: dict[int, Logprobs] = {}
        for gatherer in gatherers:
            logprobs |= gatherer.unpack(words[: gatherer.num_words])
            words = words[gatherer.num_words :]
        return words.tolist(), logprobs

    def _run_layers(self, step: Step, upload: Upload) -> tuple[Tensor, Tensor]:
        """The hidden states, and which of their rows are wanted."""
        keys = [*map(upload.add, (step.token_ids, self.model.ops.lay_out(step), step.logit_rows))]
        upload.send(self.group.device)
        token_ids, layout, logit_rows = (upload[key] for key in keys)
        if step.token_ids.min() < 0:
            token_ids = self._fill_placeholders(token_ids)
        return self._forward(step, token_ids, layout), logit_rows

    def _prepare(self, scheduled: ScheduledStep, upload: Upload) -> list[Chunk]:
        vocab_size, rows = self.model.config.vocab_size, range(len(scheduled.step.logit_rows))
        chunks = []
        for start in rows[::HEAD_ROWS]:
            sampled = scheduled.sampled[start : start + HEAD_ROWS]
            gatherer = LogprobsGatherer(
                scheduled, rows[start : start + HEAD_ROWS], vocab_size, upload
            )
            chunks.append((Sampler(sampled, vocab_size, upload) if sampled else None, gatherer))
        return chunks

    def _sample(
        self, scheduled: ScheduledStep, chunks: list[Chunk], all_logits: Iterator[Tensor]
    ) -> None:
        ops, samples, gatherers, words = self.model.ops, [self._no_tokens], [], []
        for logits, (sampler, gatherer) in zip(all_logits, chunks, strict=True):
            if gatherer.num_words:
                gatherer.record(logits)
            samples.append(sampler.sample(ops, logits) if sampler else self._no_tokens)
            if gatherer.num_words:
                gatherers.append(gatherer)
                words.append(gatherer.pack(samples[-1]))
        result = torch.cat(words + samples)
        self._last_sample = result[len(result) - len(scheduled.sampled) :]
        self._results.append((ops.download(result), gatherers))

    def _fill_placeholders(self, ids: Tensor) -> Tensor:
        """Put the previous step's tokens where the ids stand for them."""
        if self.group.rank == 0:
            ids = torch.where(ids < 0, self._last_sample[(-1 - ids).clamp(min=0)], ids)
        return self.group.broadcast(ids)
