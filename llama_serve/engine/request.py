"""A request's state in the engine: its tokens, its progress and its sampling history."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llama_serve.engine.cache.pool import hash_block
from llama_serve.engine.images import ImageSpans
from llama_serve.engine.sampling.constraint import Constraint
from llama_serve.ipc.messages import Job, Logprobs
from llama_serve.parallel.step import BLOCK_SIZE

TokenValues = tuple[NDArray[np.int32], NDArray[np.float32]]  # token ids, and a value for each


def token_values(values: Mapping[int, float]) -> TokenValues:
    return np.fromiter(values, np.int32), np.fromiter(values.values(), np.float32)


NO_VALUES = token_values({})


class Status(Enum):
    WAITING = auto()  # new or preempted
    RUNNING = auto()  # holds KV blocks
    FINISHED = auto()  # or cancelled


class Request:
    def __init__(self, job: Job, matcher: Constraint | None = None) -> None:
        self.job = job
        self.matcher = matcher
        self.images = ImageSpans(job.images) if job.images else None
        self.status = Status.WAITING
        s = job.sampling
        self.seed = random.getrandbits(64) if s.seed is None else s.seed
        self.logit_bias = token_values(s.logit_bias)
        penalties = s.repeat_penalty != 1, s.frequency_penalty, s.presence_penalty, s.has_dry
        # A grammar or a penalty needs every earlier token on the host before the next is sampled.
        self.reads_history = any([matcher, *penalties])
        # A prefill-only job (max_tokens == 0) still samples once, to mark the end of its work.
        self.max_num_tokens = len(job.prompt) + max(job.max_tokens, 1)
        self.tokens = list(job.prompt)  # the prompt, then the committed output tokens
        self.reply_counts: Counter[int] = Counter()  # output tokens; kept only if `reads_history`
        self.num_in_flight = 0  # tokens that submitted steps will sample
        self.sample_row = 0  # the logit row that samples the latest of those tokens
        self.has_draft = False  # whether draft tokens follow that row
        self.num_computed_tokens = 0  # in the KV cache, once the submitted steps have run
        self.num_cached_tokens = 0  # the prefix cache hit when the request was first admitted
        # The prompt positions that still need a prompt logprob.
        self.unscored = range(1, len(job.prompt) if job.score_prompt else 1)
        self.prompt_logprobs: list[Logprobs] = []
        self.num_slots = 0  # the leading tokens that every cache group has given a KV slot
        self.num_cached_blocks = 0  # leading blocks already found in or added to the prefix cache
        self.may_use_prefix_cache = job.cache_prompt
        self.used_prefix_cache = False
        self.started_at: float | None = None
        self.committed_at = 0.0  # when the latest token was committed
        self.set_cache_salt(job.cache_salt)

    @property
    def num_tokens(self) -> int:
        """The sequence's length, counting tokens that steps in flight will sample."""
        return len(self.tokens) + self.num_in_flight

    @property
    def num_uncomputed(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    def take_scorable(self) -> range:
        """Remove from `unscored` and return the prompt positions that can now get a logprob.

        A position's logprob comes from the logits of the token before it, so that token must be
        computed.
        """
        count = max(self.num_computed_tokens + 1 - self.unscored.start, 0)
        taken, self.unscored = self.unscored[:count], self.unscored[count:]
        return taken

    def set_cache_salt(self, salt: bytes) -> None:
        """Seed the block hashes. Requests share KV blocks only if their salts are equal."""
        self._cache_salt = salt
        self._hashes: list[bytes] = []

    def block_hash(self, index: int) -> bytes:
        """Return the prefix cache's key for this request's block at `index`, which must be full."""
        salt = self._cache_salt
        while (known := len(self._hashes)) <= index:
            start, stop = known * BLOCK_SIZE, (known + 1) * BLOCK_SIZE
            images = self.images.describe(start, stop) if self.images else b""
            previous = self._hashes[-1] if known else salt
            self._hashes.append(hash_block(previous, self.tokens[start:stop], images))
        return self._hashes[index]


class Row(NamedTuple):
    """A row of logits to sample from. Its token is kept only if all `draft_tokens` are accepted."""

    request: Request
    draft_tokens: Sequence[int] = ()  # those between the request's last token and this row's

    @property
    def num_tokens(self) -> int:
        """The sequence's length with this row's token, before its step is scheduled and after."""
        request = self.request
        return len(request.tokens) + max(request.num_in_flight, 1) + len(self.draft_tokens)
