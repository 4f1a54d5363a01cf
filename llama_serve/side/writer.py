"""Text from causal and encoder-decoder models. Jobs take turns, a token each, with own caches."""

import inspect
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from llama_serve.backends.reference import ReferenceBackend
from llama_serve.backends.transfer import Parcel
from llama_serve.engine.grammar import GrammarCompiler
from llama_serve.engine.request import Request, Row
from llama_serve.engine.sampler import Sampler
from llama_serve.engine.scheduler import NO_TOKEN_ERROR, append_token
from llama_serve.errors import FatalError, first_line
from llama_serve.jobs import Job, Logprobs, Occupancy, Output
from llama_serve.parallel.group import Group
from llama_serve.text.folder import ModelText

DEFAULT_BATCH_SIZE = 16  # More would only take memory, as they share no pass.
COMPILING_POLL_S = 0.002
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by release and architecture


class Writer:
    def __init__(
        self, model: Any, text: ModelText, max_seq_len: int, max_batch_size: int | None
    ) -> None:
        self._model = model
        self._max_seq_len = max_seq_len
        self._parameters = inspect.signature(model.forward).parameters
        self._opening = _decoders_opening(model)
        self._ops = ReferenceBackend(Group(model.device), torch.float32)  # for its sampling
        self._waiting: dict[int, Request] = {}  # oldest first
        self._running: dict[int, tuple[Request, Iterator[Output]]] = {}
        self._turns: deque[int] = deque()
        self.max_batch_size = max_batch_size or DEFAULT_BATCH_SIZE
        self.vocab_size = next(self._logits(Request(Job(0, [0], 1)))).shape[1]
        self._compiler = GrammarCompiler(text, self.vocab_size)

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._waiting or self._compiler.is_busy)

    @property
    def occupancy(self) -> Occupancy:
        num_tokens = sum(len(request.tokens) for request, _ in self._running.values())
        return Occupancy(len(self._running), len(self._waiting), num_tokens)

    def add(self, job: Job) -> None:
        if self._opening:  # The decoder has a context of its own.
            room = self._max_seq_len + 1 - len(self._opening)
            job = msgspec.structs.replace(job, max_tokens=min(job.max_tokens, room))
        if job.grammar:
            self._compiler.add(job)
        else:
            self._waiting[job.id] = Request(job)

    def remove(self, job_id: int) -> None:
        self._compiler.remove(job_id)
        self._waiting.pop(job_id, None)
        if self._running.pop(job_id, None):
            self._turns.remove(job_id)

    def step(self) -> list[Output]:
        """One token of one job."""
        for job, matcher in self._compiler.take_finished():
            self._waiting[job.id] = Request(job, matcher)
        while self._waiting and len(self._running) < self.max_batch_size:
            request = self._waiting.pop(next(iter(self._waiting)))
            self._running[request.job.id] = request, self._write(request)
            self._turns.append(request.job.id)
        if not self._turns:
            time.sleep(COMPILING_POLL_S)
            return []
        job_id = self._turns[0]
        self._turns.rotate(-1)
        try:
            output = next(self._running[job_id][1])
        except Exception as error:  # such as a lack of memory for this prompt
            output = Output(job_id, [], 0, 0.0, "error", f"the model failed: {first_line(error)}")
        if output.finish:
            self.remove(job_id)
        return [output]

    def _write(self, request: Request) -> Iterator[Output]:
        job, started_at = request.job, time.perf_counter()
        for logits in self._logits(request):
            num_known = len(request.tokens)
            table = None if job.num_top_logprobs is None else logits.log_softmax(dim=1)
            parcel = Parcel()
            sampler = Sampler([Row(request)], self.vocab_size, parcel)
            parcel.send(logits.device)
            finish = append_token(request, int(sampler.sample(self._ops, logits[-1:])))
            tokens = request.tokens[num_known:]
            scores = []
            if table is not None:  # Rows before the last are the prompt's.
                targets = request.tokens[num_known + 1 - len(table) :]
                scores = _logprobs(table[: len(targets)], targets, job.num_top_logprobs or 0)
            first = len(scores) - len(tokens)
            elapsed_s = time.perf_counter() - started_at
            error = (
                (request.matcher and request.matcher.error) or NO_TOKEN_ERROR
                if finish == "error"
                else ""
            )
            yield Output(
                job.id, tokens, 0, elapsed_s, finish, error, scores[first:], scores[:first]
            )

    def _logits(self, request: Request) -> Iterator[Tensor]:
        """[rows, vocabulary] for each next token. Only a prompt that is scored has several rows."""
        model, job = self._model, request.job
        inputs: dict[str, Any] = {"use_cache": True}
        if self._opening:
            inputs["encoder_outputs"] = model.get_encoder()(input_ids=self._ids(job.prompt))
        field = "decoder_input_ids" if self._opening else "input_ids"
        num_rows, num_cached = len(job.prompt) if job.score_prompt else 1, 0
        while True:
            tokens = (self._opening or job.prompt) + request.tokens[len(job.prompt) :]
            inputs[field] = self._ids(tokens[num_cached:])
            if "logits_to_keep" in self._parameters:
                inputs["logits_to_keep"] = num_rows
            result = model(**inputs)
            caches = {name: value for name, value in result.items() if name in CACHE_NAMES}
            inputs |= caches
            logits = result.logits[0, -num_rows:].to(torch.float32, copy=True)
            del result  # It may hold a row of logits for every token of the prompt.
            num_rows, num_cached = 1, len(tokens) if caches else 0
            yield logits

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self._model.device)


def _decoders_opening(model: Any) -> list[int]:
    """The tokens that an encoder-decoder's reply follows. A causal model has none."""
    if not model.config.is_encoder_decoder:
        return []
    config = model.generation_config
    start = config.decoder_start_token_id
    if (start := config.bos_token_id if start is None else start) is None:
        raise FatalError(f"{model.name_or_path}: its config has no decoder_start_token_id")
    return [start] if config.forced_bos_token_id is None else [start, config.forced_bos_token_id]


def _logprobs(table: Tensor, tokens: list[int], num_rivals: int) -> list[Logprobs]:
    own = table[range(len(tokens)), tokens].tolist()
    values, rivals = (part.tolist() for part in table.topk(min(num_rivals, table.shape[1])))
    return [
        Logprobs(logprob, list(zip(ids, tops, strict=True)))
        for logprob, ids, tops in zip(own, rivals, values, strict=True)
    ]
