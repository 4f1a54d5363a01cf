"""The model runner: executes steps on this rank's tensor-parallel shard of a model.

Rank 0 submits a step and later collects its tokens. On a GPU the step runs in between, and the next
step may be submitted first: it reads its input ids from the previous step's sample, on the device.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from llama_serve.backends.base import Replay
from llama_serve.backends.transfer import Download, Upload
from llama_serve.engine.sampling.logprobs import LogprobsGatherer
from llama_serve.engine.sampling.sampler import Sampler
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.ipc.messages import Logprobs
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.state_plan import with_plain_states
from llama_serve.parallel.step import Step

HEAD_ROWS = 64  # The LM head runs on this many rows at a time, to bound the logits' memory.

Chunk = tuple[Sampler | None, LogprobsGatherer]  # consumes up to HEAD_ROWS rows of logits


class Runner:
    def __init__(self, model: Decoder, num_blocks: int | Sequence[int], max_tokens: int) -> None:
        model.cache.allocate(num_blocks)
        self.model = model
        self.group = model.ops.group
        self._forward = self._capture(max_tokens)
        self._no_tokens = torch.empty(0, dtype=torch.int32, device=self.group.device)
        self._last_sample = self._no_tokens
        self._results: deque[tuple[Download, list[LogprobsGatherer]]] = deque()

    def logits(self, step: Step, upload: Upload | None = None) -> Iterator[Tensor]:
        """Run a step's layers now, and its head as the iterator is read, HEAD_ROWS rows at a time.

        Every rank must exhaust the iterator, but only rank 0 gets the whole vocabulary.
        """
        hidden, logit_rows = self._run_layers(step, upload or Upload())
        return (
            self.model.logits(hidden.index_select(0, logit_rows[start : start + HEAD_ROWS]))
            for start in range(0, len(logit_rows), HEAD_ROWS)
        )

    def execute(self, step: Step) -> None:
        """Run a step on a worker, which takes part in the collectives and samples nothing."""
        for _ in self.logits(step):
            pass

    def submit(self, scheduled: ScheduledStep) -> None:
        """On rank 0, send a step to the workers and launch its forward pass and sampling."""
        self.group.send(scheduled.step)
        upload = Upload()
        self._sample(
            scheduled, self._prepare(scheduled, upload), self.logits(scheduled.step, upload)
        )

    def submit_layers(self, scheduled: ScheduledStep) -> Callable[[], None]:
        """Do the first half of `submit`, and return the second: the head and the sampling.

        Only that half reads the requests' histories, so the previous step can be collected in
        between. Nothing else may be sent to the workers, which are waiting in the head's gather.
        """
        self.group.send(scheduled.step)
        logits = self.logits(scheduled.step)

        def sample() -> None:
            chunks = self._prepare(scheduled, upload := Upload())
            upload.send(self.group.device)
            self._sample(scheduled, chunks, logits)

        return sample

    def is_done(self) -> bool:
        """Return whether `collect` would return without waiting."""
        return self._results[0][0].is_done()

    def collect(self) -> tuple[list[int], dict[int, Logprobs]]:
        """Wait for the oldest uncollected step. Return its tokens, and its logprobs by row."""
        download, gatherers = self._results.popleft()
        words = download.wait()
        logprobs: dict[int, Logprobs] = {}
        for gatherer in gatherers:
            logprobs |= gatherer.unpack(words[: gatherer.num_words])
            words = words[gatherer.num_words :]
        return words.tolist(), logprobs

    def _capture(self, max_tokens: int) -> Replay:
        return self.model.ops.capture(self.model.forward, max_tokens)

    def _run_layers(self, step: Step, upload: Upload) -> tuple[Tensor, Tensor]:
        """Return the hidden states of a step, and the indices of the rows that need logits."""
        if self.model.cache.is_recurrent and not len(step.state_plan):
            step = with_plain_states(step)  # It is for a warm-up or a comparison.
        keys = [*map(upload.add, (step.token_ids, self.model.ops.lay_out(step), step.logit_rows))]
        upload.send(self.group.device)
        token_ids, layout, logit_rows = (upload[key] for key in keys)
        if step.token_ids.min() < 0:
            token_ids = self._fill_placeholders(token_ids)
        return self._forward(step, token_ids, layout), logit_rows

    def _prepare(self, scheduled: ScheduledStep, upload: Upload) -> list[Chunk]:
        """Make a Chunk for each HEAD_ROWS logit rows, adding their inputs to `upload`."""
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
        """Sample each chunk, and start one download of the packed logprobs and then the tokens."""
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
        """Replace each negative id with the token that the previous step sampled for it."""
        if self.group.world_rank == 0:
            ids = torch.where(ids < 0, self._last_sample[(-1 - ids).clamp(min=0)], ids)
        return self.group.broadcast(ids)
