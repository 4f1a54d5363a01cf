"""The seam between the engine and a source of draft tokens: n-grams, a draft model or an MTP head.

A proposer only guesses, one token for each request at a time. The speculator (speculator.py) times
it, learns how often it is right, decides whether to ask again, and keeps drafts within the grammar
and the KV cache. A wrong guess costs time, and never changes a reply. Only rank 0 has proposers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.request import Request, Row
from llama_serve.engine.sampling.sampler import Sampler


class Guess(NamedTuple):
    token: int
    confidence: float  # from 0 to 1, such as the token's probability under the proposer


def draw_guesses(sampler: Sampler, ops: AnyBackend, logits: Tensor) -> list[Guess | None]:
    """Sample each row of a proposer's logits, which this overwrites."""
    logits = sampler.adjust(ops, logits)
    probabilities = logits.softmax(dim=1)
    tokens = sampler.draw(ops, logits)
    confidences = probabilities.gather(1, tokens.clamp(min=0).long()[:, None]).flatten()
    guesses = map(Guess, tokens.tolist(), confidences.tolist())
    return [guess if guess.token >= 0 else None for guess in guesses]


class Proposer:
    def bind(self, cache: CacheManager) -> None:
        """Be told of the target's cache, once and before any other call."""

    def propose(self, rows: Sequence[Row]) -> Sequence[Guess | None]:
        """Guess the token that follows each row's request and `draft_tokens`. None ends a draft.

        Before a step, the first call has no draft tokens, and each later call has some of the same
        rows, extended by their guesses. The target has computed all of a request's tokens but the
        last. Whether earlier guesses were accepted shows in `request.tokens`.

        `Sampler(rows, ...)` draws with the noise, penalties and grammar that the target will use.
        A confidence should be of the logits after its `adjust`, so that a forced token is sure.
        """
        raise NotImplementedError

    def count_backlog(self, request: Request) -> int | None:
        """Return how many tokens before the request's last the proposer has yet to read.

        `propose` may read only a part of them, and guess None. None here means that the proposer
        cannot draft for the request.
        """
        return 0

    def forget(self, request: Request) -> None:
        """Free whatever is held for a request that has ended. It may never have been seen."""
