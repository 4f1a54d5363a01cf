"""Turns each request's sampling settings into one batched draw on the device."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import DRAW, AnyBackend
from llama_serve.engine.request import Request, TokenValues, token_values

NO_VALUES = token_values({})


def reads_history(request: Request) -> bool:
    """Whether the next draw needs the last token on the host."""
    s = request.job.sampling
    return any([request.matcher, s.repeat_penalty != 1, s.frequency_penalty, s.presence_penalty])


def sample(ops: AnyBackend, logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """One token for each request, from its row of `logits`."""
    _add(logits, [request.logit_bias for request in requests])
    if any(map(reads_history, requests)):
        if scaled := _entries(logits, [_repeat_penalties(request) for request in requests]):
            index, penalty = scaled
            values = logits[index]
            logits[index] = torch.where(values > 0, values / penalty, values * penalty)
        _add(logits, [_count_penalties(request) for request in requests])
        for row, request in enumerate(requests):
            if request.matcher:
                banned = torch.from_numpy(request.matcher.banned(logits.shape[1]))
                logits[row].masked_fill_(banned.to(logits.device), -torch.inf)
    return ops.sample(logits, np.array([_draw(request) for request in requests], DRAW))


def _draw(request: Request) -> tuple[float, int, float, float, int]:
    # The noise depends on the seed and the position alone: not on neighbours, or preemption.
    digest = hashlib.blake2s(struct.pack("<QQ", request.seed, request.num_tokens), digest_size=4)
    key = int.from_bytes(digest.digest(), "little")
    s = request.job.sampling
    return s.temperature, s.top_k, s.top_p, s.min_p, key


def _repeat_penalties(request: Request) -> TokenValues:
    s = request.job.sampling
    if s.repeat_penalty == 1 or s.repeat_last_n == 0:
        return NO_VALUES
    recent = request.tokens if s.repeat_last_n < 0 else request.tokens[-s.repeat_last_n :]
    return token_values(dict.fromkeys(recent, s.repeat_penalty))


def _count_penalties(request: Request) -> TokenValues:
    s = request.job.sampling
    if not (s.frequency_penalty or s.presence_penalty):
        return NO_VALUES
    tokens, counts = token_values(request.reply_counts)
    return tokens, -counts * s.frequency_penalty - s.presence_penalty


def _add(logits: Tensor, rows: Sequence[TokenValues]) -> None:
    if entries := _entries(logits, rows):
        index, values = entries
        logits[index] += values


def _entries(
    logits: Tensor, rows: Sequence[TokenValues]
) -> tuple[tuple[Tensor, Tensor], Tensor] | None:
    """All the rows' tokens as an index into `logits`, and their values, if there are any."""
    tokens, values = zip(*rows, strict=True)
    if not any(counts := list(map(len, tokens))):
        return None
    arrays = np.repeat(np.arange(len(rows)), counts), np.concatenate(tokens), np.concatenate(values)
    row, token, value = (torch.from_numpy(array).to(logits.device) for array in arrays)
    return (row, token), value
