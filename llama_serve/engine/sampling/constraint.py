"""The interface of whatever rules out tokens by the reply so far: a grammar, or a budget."""

from collections.abc import Sequence
from typing import Protocol

from llama_serve.engine.sampling.masks import Mask, PendingMask


class Constraint(Protocol):
    @property
    def error(self) -> str:
        """Why no token is allowed any more, or "" while some are."""

    def allowed(self, draft_tokens: Sequence[int]) -> Mask | PendingMask:
        """Return the tokens that may follow `draft_tokens`, for `compute_masks`.

        If those are not allowed themselves, any mask will do, since the draft will be rejected.
        """

    def trim(self, draft: list[int]) -> list[int]:
        """Return the longest prefix of a draft that is allowed."""

    def accept(self, token: int) -> None: ...
