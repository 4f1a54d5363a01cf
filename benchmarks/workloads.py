"""The workloads: which requests each sends, what makes a run valid, and how it is scored."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from benchmarks import BenchmarkError
from benchmarks.assets import MEDIUM, SMALL, Model
from benchmarks.client import Reply, Request

FIRST_PLAIN_ID = 1000  # past the special tokens and the single bytes
CHANCE_MATCH_TOKENS = 1  # two random prompts may begin alike


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Every score is in tokens per second; `timed` says which tokens, over which time.

    decode: the reply's, after the first one arrived
    prefill: the prompt's, until the first token arrived
    batch: all the replies', from the first request to the last token
    """

    timed: Literal["decode", "prefill", "batch"]
    target: float  # the least ratio of our score to the rival's
    model_id: str = SMALL
    num_clients: int = 1
    num_shared_tokens: int = 0  # the prefix common to all clients
    num_own_tokens: int
    num_reply_tokens: int
    num_ranks: int = 1  # above 1, the rival is our own single rank, on as many threads
    peer_flags: tuple[str, ...] = ("-np 1 -fa on", "-np 1 -fa off")  # to try, likeliest first

    @property
    def num_prompt_tokens(self) -> int:
        return self.num_shared_tokens + self.num_own_tokens

    def warm_up(self) -> "Workload":
        """A brief version, which still fills one of the peer's 512-token batches."""
        num_own_tokens = min(self.num_prompt_tokens, 512 // self.num_clients)
        return replace(self, num_shared_tokens=0, num_own_tokens=num_own_tokens, num_reply_tokens=4)

    def requests(self, model: Model, seed: str) -> list[Request]:
        rng = random.Random(seed)
        ids = range(FIRST_PLAIN_ID, model.vocab_size)
        shared = rng.choices(ids, k=self.num_shared_tokens)
        return [
            Request(
                prompt=shared + rng.choices(ids, k=self.num_own_tokens),
                num_tokens=self.num_reply_tokens,
                seed=rng.getrandbits(31),
            )
            for _ in range(self.num_clients)
        ]

    def check(self, replies: Sequence[Reply]) -> None:
        """Refuse a run in which the server did less work than was asked."""
        lengths = [reply.num_tokens for reply in replies]
        if set(lengths) != {self.num_reply_tokens}:
            raise BenchmarkError(f"asked for {self.num_reply_tokens} tokens, but got {lengths}")
        cached = [reply.num_cached_tokens for reply in replies]
        if max(min(cached), max(cached) - self.num_shared_tokens) > CHANCE_MATCH_TOKENS:
            raise BenchmarkError(f"the prompts were not cold: cache_n was {cached}")

    def score(self, replies: Sequence[Reply]) -> float:
        if self.timed == "batch":
            span_s = max(reply.last_s for reply in replies) - min(reply.sent_s for reply in replies)
            return sum(reply.num_tokens for reply in replies) / span_s
        (reply,) = replies
        if self.timed == "prefill":
            return self.num_prompt_tokens / (reply.first_s - reply.sent_s)
        return (reply.num_tokens - reply.num_first_tokens) / (reply.last_s - reply.first_s)


WORKLOADS = {
    "solo": Workload(timed="decode", target=1.1, num_own_tokens=16, num_reply_tokens=64),
    "deep": Workload(timed="decode", target=1.0, num_own_tokens=2048, num_reply_tokens=64),
    "prefill": Workload(timed="prefill", target=1.0, num_own_tokens=1024, num_reply_tokens=1),
    "crowd": Workload(
        timed="batch",
        target=1.2,
        num_clients=16,
        num_own_tokens=64,
        num_reply_tokens=64,
        peer_flags=(
            "-np 16 -fa on -kvu",
            "-np 16 -fa on",
            "-np 16 -fa off",
            "-np 16 -fa off -kvu",
        ),
    ),
    "team": Workload(
        timed="batch",
        target=1.3,
        num_clients=8,
        num_shared_tokens=768,
        num_own_tokens=32,
        num_reply_tokens=32,
        # Each of the peer's slots computes the prefix for itself, so fewer can be faster.
        peer_flags=(
            "-np 2 -fa on",
            "-np 1 -fa on",
            "-np 2 -fa off",
            "-np 1 -fa off",
            "-np 8 -fa on",
        ),
    ),
    "two_ranks": Workload(
        timed="decode",
        target=0.8,
        model_id=MEDIUM,
        num_own_tokens=16,
        num_reply_tokens=64,
        num_ranks=2,
    ),
}
