"""Batched sampling on the device: logit bias, penalties and grammar masks, then the draw."""

import hashlib
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import DRAW, AnyBackend
from llama_serve.backends.transfer import Upload
from llama_serve.engine.request import NO_VALUES, Row, TokenValues, token_values
from llama_serve.engine.sampling.dry import dry_penalties
from llama_serve.engine.sampling.masks import compute_masks
from llama_serve.engine.sampling.truncation import needs_truncation, truncate


class Sampler:
    """Samples one chunk of a step's rows. The constructor adds its inputs to the step's upload."""

    def __init__(self, rows: Sequence[Row], vocab_size: int, upload: Upload) -> None:
        self._upload = upload
        self._vocab_size = vocab_size
        self._draws = np.array([_draw(row) for row in rows], DRAW)
        self._draws_key = upload.add(self._draws)
        biased = [(i, row) for i, row in enumerate(rows) if row.request.job.sampling.logit_bias]
        with_history = [(i, row) for i, row in enumerate(rows) if row.request.reads_history]
        self._biases = self._pack({index: row.request.logit_bias for index, row in biased})
        self._repeats = self._pack({index: _repeat_penalties(row) for index, row in with_history})
        self._counts = self._pack({index: _count_penalties(row) for index, row in with_history})
        self._dry = self._pack({index: dry_penalties(row) for index, row in with_history})
        short = [(i, row) for i, row in enumerate(rows) if row.request.job.min_tokens]
        self._early_stops = self._pack({index: _ban_early_stops(row) for index, row in short})
        self._truncated = {
            index: (row.request.job.sampling, _random_word(row, b"xtc") / 2**32)
            for index, row in enumerate(rows)
            if needs_truncation(row.request.job.sampling)
        }
        masks = {
            index: request.matcher.allowed(draft_tokens)
            for index, (request, draft_tokens) in with_history
            if request.matcher
        }
        self._masks = None
        if masks:
            words = [mask[: -(-vocab_size // 32)] for mask in compute_masks([*masks.values()])]
            self._masks = (
                upload.add(np.fromiter(masks, np.int32)),
                upload.add(np.concatenate(words)),
            )

    def sample(self, ops: AnyBackend, logits: Tensor) -> Tensor:
        """Return a token for each of this sampler's rows, which come first in `logits`.

        `logits` is modified in place.
        """
        return self.draw(ops, self.adjust(ops, logits[: len(self._draws)]))

    def adjust(self, ops: AnyBackend, logits: Tensor) -> Tensor:
        """Apply the biases, penalties and masks in place, and return the logits."""
        flat = logits.view(-1)
        if self._biases:
            flat.index_add_(0, *self._unpack(*self._biases))
        if self._repeats:
            index, penalty = self._unpack(*self._repeats)
            values = flat[index]
            flat[index] = torch.where(values > 0, values / penalty, values * penalty)
        for keys in filter(None, (self._counts, self._dry, self._early_stops)):
            flat.index_add_(0, *self._unpack(*keys))
        if self._masks:
            masked_rows, words = (self._upload[key] for key in self._masks)
            ops.mask_logits(logits, masked_rows, words.view(len(masked_rows), -1))
        for row, (sampling, chance) in self._truncated.items():
            truncate(logits[row], sampling, chance)
        return logits

    def draw(self, ops: AnyBackend, logits: Tensor) -> Tensor:
        """Return a token for each row of adjusted logits, which may be overwritten."""
        return ops.sample(logits, self._draws, self._upload[self._draws_key].view(len(logits), -1))

    def _pack(self, rows: Mapping[int, TokenValues]) -> tuple[int, int] | None:
        """Upload the rows' tokens, as indices into the flattened logits, and their values.

        Return the two upload keys, or None if no row has a token.
        """
        if not any(counts := [len(tokens) for tokens, _ in rows.values()]):
            return None
        tokens, values = zip(*rows.values(), strict=True)
        starts = np.fromiter(rows, np.int32) * self._vocab_size
        indices = starts.repeat(counts) + np.concatenate(tokens)
        return self._upload.add(indices), self._upload.add(np.concatenate(values))

    def _unpack(self, indices: int, values: int) -> tuple[Tensor, Tensor]:
        return self._upload[indices], self._upload[values].view(torch.float32)


def _draw(row: Row) -> tuple[float, int, float, float, int]:
    """Return a row's DRAW record: its sampling parameters and the key of its random noise."""
    s, key = row.request.job.sampling, _random_word(row)
    if needs_truncation(s):
        return s.temperature, 0, 1.0, 0.0, key
    return s.temperature, s.top_k, s.top_p, s.min_p, key


def _random_word(row: Row, purpose: bytes = b"") -> int:
    """Return 32 random bits.

    They depend only on the seed and the position, so batching, speculative decoding and
    preemption cannot change a seeded reply.
    """
    counter = struct.pack("<QQ", row.request.seed, row.num_tokens)
    return int.from_bytes(hashlib.blake2s(counter + purpose, digest_size=4).digest(), "little")


def _ban_early_stops(row: Row) -> TokenValues:
    """Return the stop tokens, each with a bias of -inf, while the reply is below `min_tokens`."""
    job = row.request.job
    num_generated = row.num_tokens - 1 - len(job.prompt)
    if num_generated >= job.min_tokens:
        return NO_VALUES
    return token_values(dict.fromkeys(job.stop_ids, -np.inf))


def _repeat_penalties(row: Row) -> TokenValues:
    """Return the tokens among the last `repeat_last_n`, each with `repeat_penalty`."""
    s = row.request.job.sampling
    if s.repeat_penalty == 1 or s.repeat_last_n == 0:
        return NO_VALUES
    window = slice(None if s.repeat_last_n < 0 else -s.repeat_last_n, None)
    recent = [*row.request.tokens[window], *row.draft_tokens][window]
    return token_values(dict.fromkeys(recent, s.repeat_penalty))


def _count_penalties(row: Row) -> TokenValues:
    """Return the output's tokens, each with its frequency and presence penalty as a logit bias."""
    s = row.request.job.sampling
    if not (s.frequency_penalty or s.presence_penalty):
        return NO_VALUES
    seen = row.request.reply_counts
    tokens, counts = token_values(seen + Counter(row.draft_tokens) if row.draft_tokens else seen)
    return tokens, -counts * s.frequency_penalty - s.presence_penalty
