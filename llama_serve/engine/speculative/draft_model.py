"""Drafts from a small model with the target's vocabulary, which rank 0 runs alone.

It has its own KV blocks and prefix cache. It reads a request's tokens only when it is asked to
guess, so it adds nothing to the time to the first token, or to the work of a busy server. An image
reaches it as placeholder tokens, which only makes its guesses worse.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import eq

import torch
from torch.nn.functional import pad

from llama_serve.backends.transfer import Upload
from llama_serve.engine.cache.pool import BlockPool
from llama_serve.engine.request import Request, Row
from llama_serve.engine.runner import Runner
from llama_serve.engine.sampling.sampler import Sampler
from llama_serve.engine.speculative.proposer import Guess, Proposer, draw_guesses
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.step import BLOCK_SIZE, Step, count_blocks

PASS_TOKENS = {"cpu": 256, "cuda": 2048}  # A longer backlog takes several passes.


@dataclass
class _Sequence:
    """What the draft model's KV cache holds of a request."""

    blocks: list[int]  # one table for all layers, whatever their windows
    num_known: int  # leading tokens that are the request's own
    num_published: int  # leading blocks in the prefix cache
    unverified: list[int] = field(default_factory=list)  # the tokens that it read after those

    def count_valid(self, row: Row) -> int:
        """Count the row's leading tokens that are held. The last is not, as its logits are gone."""
        actual = _slice(row, self.num_known, self.num_known + len(self.unverified))
        num_right = sum(takewhile(bool, map(eq, actual, self.unverified)))
        return min(self.num_known + num_right, _length(row) - 1)


class DraftModel(Proposer):
    def __init__(self, model: Decoder, num_blocks: int, target_vocab_size: int) -> None:
        self._max_tokens = PASS_TOKENS[model.ops.device.type]
        self._runner = Runner(model, num_blocks, self._max_tokens)
        self._vocab_size = target_vocab_size  # The two may be padded differently.
        self._sequences: dict[Request, _Sequence] = {}
        self.pool = BlockPool(num_blocks)

    def count_backlog(self, request: Request) -> int | None:
        row, sequence = Row(request), self._open(request)
        if not self._has_room(sequence, row):
            return None
        return len(request.tokens) - 1 - sequence.count_valid(row)

    def propose(self, rows: Sequence[Row]) -> list[Guess | None]:
        chunks, ready, budget = {}, [], self._max_tokens
        starts = {row.request: self._open(row.request).count_valid(row) for row in rows}
        for row in sorted(rows, key=lambda row: _length(row) - starts[row.request]):
            sequence, start = self._sequences[row.request], starts[row.request]
            if budget and self._has_room(sequence, row):
                chunks[row.request] = chunk = self._read(sequence, row, start, budget)
                budget -= len(chunk)
                if start + len(chunk) == _length(row):
                    ready.append(row)
        if not chunks:
            return [None] * len(rows)
        # Only the last chunk can be cut short.
        logit_rows = [stop - 1 for stop in accumulate(map(len, chunks.values()))][: len(ready)]
        tables = [
            self._sequences[request].blocks[: count_blocks(starts[request] + len(chunk))]
            for request, chunk in chunks.items()
        ]
        step = Step.of([*chunks.values()], [starts[each] for each in chunks], tables, logit_rows)
        step.token_ids[step.token_ids >= self._runner.model.config.vocab_size] = 0
        guesses = self._guess(step, ready)
        return [guesses.get(row.request) for row in rows]

    def forget(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self.pool.free(sequence.blocks)

    def _open(self, request: Request) -> _Sequence:
        """Return a request's sequence. A new one starts from the longest cached prefix."""
        if sequence := self._sequences.get(request):
            return sequence
        limit = (len(request.tokens) - 1) // BLOCK_SIZE if request.may_use_prefix_cache else 0
        cached = self.pool.find_cached_prefix(map(request.block_hash, range(limit)))
        sequence = _Sequence(self.pool.allocate(0, cached), len(cached) * BLOCK_SIZE, len(cached))
        self._sequences[request] = sequence
        return sequence

    def _has_room(self, sequence: _Sequence, row: Row) -> bool:
        is_within_context = _length(row) <= self._runner.model.trained_seq_len
        num_blocks = count_blocks(_length(row)) - len(sequence.blocks)
        return is_within_context and self.pool.can_allocate(num_blocks)

    def _read(self, sequence: _Sequence, row: Row, start: int, limit: int) -> list[int]:
        """Return up to `limit` of a row's tokens from `start` on, and count them as held."""
        request, stop = row.request, min(start + limit, _length(row))
        sequence.blocks += self.pool.allocate(count_blocks(_length(row)) - len(sequence.blocks))
        sequence.num_known = min(stop, len(request.tokens) - 1)
        sequence.unverified = _slice(row, sequence.num_known, stop)
        for index in range(sequence.num_published, sequence.num_known // BLOCK_SIZE):
            self.pool.cache_block(sequence.blocks[index], request.block_hash(index))
        sequence.num_published = sequence.num_known // BLOCK_SIZE
        return _slice(row, start, stop)

    def _guess(self, step: Step, rows: Sequence[Row]) -> dict[Request, Guess]:
        """Run a step, and sample each row as the target will: with the same noise and grammar."""
        upload, model = Upload(), self._runner.model
        sampler = Sampler(rows, self._vocab_size, upload) if rows else None
        chunks = [*self._runner.logits(step, upload)]
        if not sampler:
            self._runner.group.synchronize()  # so that the pass's time is known
            return {}
        padding = 0, self._vocab_size - model.config.vocab_size
        logits = pad(torch.cat(chunks), padding, value=-torch.inf)
        guesses = zip(rows, draw_guesses(sampler, model.ops, logits), strict=True)
        return {row.request: guess for row, guess in guesses if guess}


def _length(row: Row) -> int:
    return len(row.request.tokens) + len(row.draft_tokens)


def _slice(row: Row, start: int, stop: int) -> list[int]:
    """Return a part of a row's request and draft, without copying the whole."""
    tokens = row.request.tokens
    drafted = row.draft_tokens[max(start - len(tokens), 0) : max(stop - len(tokens), 0)]
    return [*tokens[start:stop], *drafted]
