"""Embeddings and rerank scores. One pass serves a batch of jobs, whichever requests sent them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llama_serve.engine.fair_queue import FairQueue
from llama_serve.errors import first_line
from llama_serve.hf_worker.pooling import Pooling
from llama_serve.ipc.messages import Job, Occupancy, Output

BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}  # with the padding
MAX_BATCH_SIZE = 256


@dataclass(frozen=True)
class EncoderSetup:
    """What a model's files say about running it."""

    pooling: Pooling | None  # None if the model gives logits by itself
    has_segments: bool = False  # whether a pair's second text has token type 1
    pad_token_id: int | None = None
    sample: Sequence[int] = (0, 0)  # an input that the model can read


def choose_batch(waiting: Sequence[Job], max_tokens: int, max_size: int) -> list[Job]:
    """Choose a batch: the first job, and later ones of a similar length, to limit padding."""
    batch = [waiting[0]]
    shortest = longest = len(waiting[0].prompt)
    for job in waiting[1:]:
        least, most = min(shortest, len(job.prompt)), max(longest, len(job.prompt))
        fits = len(batch) < max_size and most * (len(batch) + 1) <= max_tokens
        if fits and most - least <= 8 + least // 4:
            batch.append(job)
            shortest, longest = least, most
    return batch


class Embedder:
    def __init__(self, model: Any, setup: EncoderSetup, max_batch_size: int | None) -> None:
        self._model = model
        self._waiting = FairQueue()
        self._has_segments = setup.has_segments
        self._pooling = setup.pooling
        config = model.config.get_text_config()
        config.use_cache = False
        if getattr(config, "pad_token_id", None) is None:  # A causal classifier needs one.
            config.pad_token_id = setup.pad_token_id
        self._padding = config.pad_token_id or 0
        self.vocab_size: int = model.get_input_embeddings().num_embeddings
        self.max_batch_size = max_batch_size or MAX_BATCH_SIZE
        self.width = self._forward([Job(0, list(setup.sample), 0)]).shape[1]

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    @property
    def occupancy(self) -> Occupancy:
        """Report the load between passes. The jobs of the next batch count as running."""
        num_running = len(self._next_batch())
        return Occupancy(num_running, len(self._waiting) - num_running)

    def add(self, job: Job) -> None:
        self._waiting.add(job, len(job.prompt))

    def remove(self, job_id: int) -> None:
        self._waiting.remove(job_id)

    def step(self) -> list[Output]:
        for job in (batch := self._next_batch()):
            self._waiting.charge(job, len(job.prompt))
            self._waiting.remove(job.id)
        return self._run(batch) if batch else []

    def _next_batch(self) -> list[Job]:
        waiting, max_tokens = list(self._waiting), BATCH_TOKENS[self._model.device.type]
        return waiting and choose_batch(waiting, max_tokens, self.max_batch_size)

    def _run(self, batch: list[Job]) -> list[Output]:
        started_at = time.perf_counter()
        try:
            vectors = self._forward(batch)
            if not np.isfinite(vectors).all():
                raise ValueError("its output is not finite; try --dtype float32")
        except Exception as error:  # Retry the jobs singly, so that one fails no other.
            reason = f"the model failed: {first_line(error)}"
        else:
            elapsed_s = time.perf_counter() - started_at
            pairs = zip(batch, vectors, strict=True)
            return [Output(j.id, [], 0, elapsed_s, "stop", vector=v.tobytes()) for j, v in pairs]
        if len(batch) == 1:
            return [Output(batch[0].id, [], 0, 0.0, "error", reason)]
        return [output for job in batch for output in self._run([job])]

    def _forward(self, batch: list[Job]) -> NDArray[np.float32]:
        device, length = self._model.device, max(len(job.prompt) for job in batch)
        rows = [job.prompt + [self._padding] * (length - len(job.prompt)) for job in batch]
        places = torch.arange(length, device=device)
        mask = places < torch.tensor([[len(job.prompt)] for job in batch], device=device)
        starts = torch.tensor([[job.second_segment] for job in batch], device=device)
        is_second = mask & (places >= starts)  # of a pair, or after a prompt
        inputs = {"input_ids": torch.tensor(rows, device=device), "attention_mask": mask.long()}
        if self._has_segments and starts.any():
            inputs["token_type_ids"] = is_second.long()
        result = self._model(**inputs)
        if self._pooling:
            vectors = self._pooling(result.last_hidden_state, mask, is_second)
        else:  # With two classes, the score is the log-odds of the second.
            logits = result.logits.float()
            vectors = logits.diff(dim=1) if logits.shape[1] == 2 else logits
        return np.asarray(vectors.cpu(), "<f4")
