"""The one path from inputs to vectors, which the embedding and rerank routes share."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import flask
import numpy as np
from numpy.typing import NDArray

from llama_serve.api.core.catalog import LocalModel
from llama_serve.api.core.meter import current_meter
from llama_serve.api.http.errors import ApiError, ClientGoneError
from llama_serve.api.http.waitress import current_client
from llama_serve.errors import InputError
from llama_serve.ipc.messages import Job
from llama_serve.text.tokenizers.pairs import EncoderText, Input

log = logging.getLogger(__name__)

TRUNCATED_HEADER = "X-Truncated-Inputs"
MAX_QUEUED_TOKENS = 8192  # per request, so that a query never waits behind a whole corpus

Vectors = NDArray[np.float32]  # [inputs, width]


@dataclass(frozen=True, kw_only=True, eq=False)
class EncoderModel(LocalModel):
    """A local model that gives an embedding for a text, or a score for a pair."""

    encoder: EncoderText

    def drop_word_cache(self) -> None:
        self.encoder.drop_word_cache()

    def limit_input(self, asked: int) -> int:
        """The most tokens of an input, given a request's limit. One below 1 sets none."""
        return min(asked, self.limits.max_seq_len) if asked > 0 else self.limits.max_seq_len


def current_encoder() -> EncoderModel:
    model: EncoderModel = flask.g.model
    return model


def count_tokens(inputs: Sequence[Input]) -> int:
    return sum(len(item.tokens) for item in inputs)


def check_inputs(inputs: Sequence[Input], field: str, limit: int, may_truncate: bool) -> None:
    """Refuse empty and overlong inputs. If any was truncated, say so in a header and the log."""
    for index, item in enumerate(inputs):
        if not item.tokens:
            raise InputError(f"{field}[{index}]: it is empty")
        length = len(item.tokens) + item.num_dropped
        if len(item.tokens) > limit or (length > limit and not may_truncate):
            raise ApiError(
                400,
                # Clients recognise an overflow by OpenAI's words, or by Ollama's.
                f"This model's maximum context length is {limit} tokens, and {field}[{index}] has "
                f"{length}: the input length exceeds the context length",
                type="exceed_context_size_error",
                n_prompt_tokens=length,
                n_ctx=limit,
            )
    if num_cut := sum(item.num_dropped > 0 for item in inputs):
        _warn_once(current_encoder().name, current_encoder().max_seq_len)

        @flask.after_this_request
        def tell(response: flask.Response) -> flask.Response:
            response.headers[TRUNCATED_HEADER] = str(num_cut)
            return response


@cache
def _warn_once(name: str, max_seq_len: int) -> None:
    log.warning(
        f"{name} reads at most {max_seq_len} tokens, and a client's text was cut to "
        f"fit. From now on only the header {TRUNCATED_HEADER} says so"
    )


def compute(model: EncoderModel, inputs: Sequence[Input]) -> Vectors:
    """Run the model on `inputs`. What was computed is charged, however the request ends."""
    # A text may spell a control token beyond the model's vocabulary. On a GPU, that index would be
    # fatal.
    if (token := max(max(item.tokens) for item in inputs)) >= model.limits.vocab_size:
        raise InputError(f"the input has token {token}, which is not in the model's vocabulary")
    meter, client = current_meter(), current_client()
    meter.admit(count_tokens(inputs), max_completion_tokens=0)
    new_job = partial(Job, 0, max_tokens=0, owner=meter.caller.owner, weight=meter.caller.weight)
    vectors, num_computed, started_at = [b""] * len(inputs), 0, time.monotonic()
    try:
        for batch in _batches(inputs):
            jobs = [
                new_job(inputs[i].tokens, second_segment=inputs[i].second_segment) for i in batch
            ]
            with model.link.submit(jobs) as handle:
                while handle.unfinished:
                    if client.is_gone():
                        raise ClientGoneError
                    meter.check()
                    for index, (output,) in handle.take().items():
                        if output.finish == "error":
                            raise ApiError(500, output.error)
                        vectors[batch[index]] = output.vector
                        num_computed += len(jobs[index].prompt)
                        meter.add(len(jobs[index].prompt), 0)
    finally:
        elapsed_ms = 1000 * (time.monotonic() - started_at)
        model.metrics.count({"prompt_n": num_computed, "prompt_ms": elapsed_ms})
        meter.settle(model.name)
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(inputs), -1)


def _batches(inputs: Sequence[Input]) -> Iterator[list[int]]:
    """Batches of indexes into `inputs`, sorted by length to need the least padding."""
    batch: list[int] = []
    num_tokens = 0
    for index in sorted(range(len(inputs)), key=lambda index: len(inputs[index].tokens)):
        if batch and num_tokens + len(inputs[index].tokens) > MAX_QUEUED_TOKENS:
            yield batch
            batch, num_tokens = [], 0
        batch.append(index)
        num_tokens += len(inputs[index].tokens)
    yield batch
