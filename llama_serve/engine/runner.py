"""Runs steps on this rank's slice of the model.

Rank 0 submits a step and later collects its tokens. On a GPU the step runs in between, and the
next one may be submitted first: it reads its inputs from the earlier sample, on the device.
"""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from llama_serve.backends.transfer import Download, Upload
from llama_serve.engine.sampling.logprobs import Scores
from llama_serve.engine.sampling.sampler import Sampler
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Logprobs
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.step import Step

HEAD_ROWS = 64  # Logits are wide, so only this many rows of them exist at once.

Chunk = tuple[Sampler | None, Scores]  # what becomes of that many rows


class Runner:
    def __init__(self, model: Decoder, num_blocks: int, max_tokens: int) -> None:
        model.allocate_cache(num_blocks)
        self.model = model
        self.group = model.ops.group
        self._forward = model.ops.capture(model.forward, max_tokens)
        self._no_tokens = torch.empty(0, dtype=torch.int32, device=self.group.device)
        self._last_sample = self._no_tokens
        self._results: deque[tuple[Download, list[Scores]]] = deque()

    def logits(self, step: Step, upload: Upload | None = None) -> Iterator[Tensor]:
        """Run a step. Every rank must exhaust this, but only rank 0's logits are whole."""
        hidden, logit_rows = self._run_layers(step, upload or Upload())
        for start in range(0, len(logit_rows), HEAD_ROWS):
            yield self.model.logits(hidden.index_select(0, logit_rows[start : start + HEAD_ROWS]))

    def follow(self, step: Step) -> None:
        """A worker's part in a step."""
        for _ in self.logits(step):
            pass

    def submit(self, plan: ScheduledStep) -> None:
        self.group.send(plan.step)
        upload = Upload()
        self._sample(plan, self._prepare(plan, upload), self.logits(plan.step, upload))

    def is_done(self) -> bool:
        """Whether `collect` would return at once."""
        return self._results[0][0].is_done()

    def collect(self) -> tuple[list[int], dict[int, Logprobs]]:
        """The tokens of the oldest step that has not been collected, and logprobs by row."""
        download, scored = self._results.popleft()
        words = download.wait()
        logprobs: dict[int, Logprobs] = {}
        for scores in scored:
            logprobs |= scores.read(words[: scores.num_words])
            words = words[scores.num_words :]
        return words.tolist(), logprobs

    def _run_layers(self, step: Step, upload: Upload) -> tuple[Tensor, Tensor]:
        """The hidden states, and which of their rows are wanted."""
        keys = [*map(upload.add, (step.token_ids, self.model.ops.lay_out(step), step.logit_rows))]
        upload.send(self.group.device)
        token_ids, layout, logit_rows = (upload[key] for key in keys)
        if step.token_ids.min() < 0:
            token_ids = self._fill_in(token_ids)
        return self._forward(step, token_ids, layout), logit_rows

    def _prepare(self, plan: ScheduledStep, upload: Upload) -> list[Chunk]:
        vocab_size, rows = self.model.config.vocab_size, range(len(plan.step.logit_rows))
        chunks = []
        for start in rows[::HEAD_ROWS]:
            sampled = plan.sampled[start : start + HEAD_ROWS]
            scores = Scores(plan, rows[start : start + HEAD_ROWS], vocab_size, upload)
            chunks.append((Sampler(sampled, vocab_size, upload) if sampled else None, scores))
        return chunks

    def _sample(
        self, plan: ScheduledStep, chunks: list[Chunk], all_logits: Iterator[Tensor]
    ) -> None:
        ops, samples, scored, words = self.model.ops, [self._no_tokens], [], []
        for logits, (sampler, scores) in zip(all_logits, chunks, strict=True):
            if scores.num_words:
                scores.note(logits)
            samples.append(sampler.sample(ops, logits) if sampler else self._no_tokens)
            if scores.num_words:
                scored.append(scores)
                words.append(scores.words(samples[-1]))
        result = torch.cat(words + samples)
        self._last_sample = result[len(result) - len(plan.sampled) :]
        self._results.append((ops.download(result), scored))

    def _fill_in(self, ids: Tensor) -> Tensor:
        """Put the previous step's tokens where the ids stand for them."""
        if self.group.rank == 0:
            ids = torch.where(ids < 0, self._last_sample[(-1 - ids).clamp(min=0)], ids)
        return self.group.broadcast(ids)
