"""A job's progress through the engine."""

import random
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llama_serve.engine.cache.pool import hash_block
from llama_serve.engine.sampling.grammar import Matcher
from llama_serve.engine.speculative.ngram import Drafter
from llama_serve.ipc.messages import Job, Logprobs
from llama_serve.parallel.step import BLOCK_SIZE

TokenValues = tuple[NDArray[np.int32], NDArray[np.float32]]  # some tokens, and a number for each


def token_values(values: Mapping[int, float]) -> TokenValues:
    return np.fromiter(values, np.int32), np.fromiter(values.values(), np.float32)


class Request:
    def __init__(self, job: Job, matcher: Matcher | None = None) -> None:
        self.job = job
        self.matcher = matcher
        s = job.sampling
        self.seed = random.getrandbits(64) if s.seed is None else s.seed
        self.logit_bias = token_values(s.logit_bias)
        penalties = s.repeat_penalty != 1, s.frequency_penalty, s.presence_penalty
        self.reads_history = any([matcher, *penalties])  # A draw needs the last token on the host.
        # Even a job that only fills the cache samples once, which marks the end of its work.
        self.max_num_tokens = len(job.prompt) + max(job.max_tokens, 1)
        self.tokens = list(job.prompt)  # and then the reply, as far as the host has seen it
        self.reply_counts: Counter[int] = Counter()  # only if it reads its history
        self.num_in_flight = 0  # tokens that submitted steps will add
        self.sample_row = 0  # where the latest of those will be
        self.num_computed_tokens = 0  # in the KV cache, once the submitted steps have run
        self.num_cached_tokens = 0
        self.unscored = range(1, len(job.prompt) if job.score_prompt else 1)  # prompt positions
        self.prompt_logprobs: list[Logprobs] = []
        self.block_table = array("i")
        self.num_cached_blocks = 0
        self.may_use_prefix_cache = job.cache_prompt  # blocks from the prefix cache
        self.used_prefix_cache = False
        self.drafter = Drafter()
        self.started_at: float | None = None
        self.committed_at = 0.0  # when its latest token came
        self.set_cache_salt(job.cache_salt)

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) + self.num_in_flight

    @property
    def num_uncomputed(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    def take_scorable(self) -> range:
        """The unscored positions whose logits, those of the token before, are now computed."""
        count = max(self.num_computed_tokens + 1 - self.unscored.start, 0)
        taken, self.unscored = self.unscored[:count], self.unscored[count:]
        return taken

    def set_cache_salt(self, salt: bytes) -> None:
        """Requests share KV blocks only if their salts are equal."""
        self._cache_salt = salt
        self._hashes: list[bytes] = []

    def block_hash(self, index: int) -> bytes:
        salt = self._cache_salt
        while (known := len(self._hashes)) <= index:
            tokens = self.tokens[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE]
            self._hashes.append(hash_block(self._hashes[-1] if known else salt, tokens))
        return self._hashes[index]


class Row(NamedTuple):
    """A row of logits to sample from. Its token counts only if the guesses before it were right."""

    request: Request
    draft_tokens: Sequence[int] = ()
