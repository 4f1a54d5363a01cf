"""Turns each request's sampling settings into one batched draw on the device."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import DRAW, AnyBackend
from llama_serve.engine.request import Request
from llama_serve.jobs import Sampling


def reads_history(sampling: Sampling) -> bool:
    """Whether the next draw needs the last token on the host."""
    return bool(
        sampling.repeat_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
    )


def sample(ops: AnyBackend, logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """One token for each request, from its row of `logits`."""
    _add(logits, [request.job.sampling.logit_bias for request in requests])
    if any(reads_history(request.job.sampling) for request in requests):
        if scaled := _entries(logits, [_repeat_penalties(request) for request in requests]):
            index, penalty = scaled
            values = logits[index]
            logits[index] = torch.where(values > 0, values / penalty, values * penalty)
        _add(logits, [_count_penalties(request) for request in requests])
    return ops.sample(logits, np.array([_draw(request) for request in requests], DRAW))


def _draw(request: Request) -> tuple[float, int, float, float, int]:
    # The noise depends on the seed and the position alone: not on neighbours, or preemption.
    digest = hashlib.blake2s(struct.pack("<QQ", request.seed, request.num_tokens), digest_size=4)
    key = int.from_bytes(digest.digest(), "little")
    s = request.job.sampling
    return s.temperature, s.top_k, s.top_p, s.min_p, key


def _repeat_penalties(request: Request) -> dict[int, float]:
    s = request.job.sampling
    if s.repeat_penalty == 1 or s.repeat_last_n == 0:
        return {}
    recent = request.tokens if s.repeat_last_n < 0 else request.tokens[-s.repeat_last_n :]
    return dict.fromkeys(recent, s.repeat_penalty)


def _count_penalties(request: Request) -> dict[int, float]:
    s = request.job.sampling
    if not (s.frequency_penalty or s.presence_penalty):
        return {}
    counts = request.reply_counts.items()
    return {token: -count * s.frequency_penalty - s.presence_penalty for token, count in counts}


def _add(logits: Tensor, rows: Sequence[dict[int, float]]) -> None:
    if entries := _entries(logits, rows):
        logits.index_put_(*entries, accumulate=True)


def _entries(
    logits: Tensor, rows: Sequence[dict[int, float]]
) -> tuple[tuple[Tensor, Tensor], Tensor] | None:
    """Each row's {token: value} as an index into `logits` and the values, if there are any."""
    if not any(rows):
        return None
    places = np.array([(row, token) for row, values in enumerate(rows) for token in values])
    values = np.array([value for values in rows for value in values.values()], np.float32)
    index = torch.from_numpy(places).to(logits.device)
    return (index[:, 0], index[:, 1]), torch.from_numpy(values).to(logits.device)
