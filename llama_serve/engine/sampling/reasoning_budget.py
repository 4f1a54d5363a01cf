"""Closes a reply's reasoning once it has spent its tokens, by allowing only the closing ones."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from llama_serve.engine.sampling.constraint import Constraint
from llama_serve.engine.sampling.masks import Mask, PendingMask
from llama_serve.ipc.messages import ReasoningBudget


class _State(NamedTuple):
    phase: Literal["before", "within", "after"]
    tail: bytes = b""  # the latest text, in which a marker may be under way
    num_spent: int = 0
    num_forced: int = 0


class BudgetConstraint:
    """Markers are found in the text, since ordinary tokens can spell them in many ways."""

    def __init__(
        self, budget: ReasoningBudget, pieces: Sequence[bytes], grammar: Constraint | None
    ) -> None:
        self._budget, self._pieces, self._grammar = budget, pieces, grammar
        self._start, self._end = budget.start.encode(), budget.end.encode()
        self._state = _State("before" if budget.start else "within")
        self._everything = np.full(len(pieces) // 32 + 1, -1, np.int32)

    @property
    def error(self) -> str:
        return self._grammar.error if self._grammar else ""

    def allowed(self, draft_tokens: Sequence[int]) -> Mask | PendingMask:
        token = self._find_forced(reduce(self._advance, draft_tokens, self._state))
        if token is None:
            return self._grammar.allowed(draft_tokens) if self._grammar else self._everything
        mask = np.zeros(len(self._everything), np.uint32)
        mask[token // 32] = 1 << token % 32
        return mask.view(np.int32)

    def trim(self, draft: list[int]) -> list[int]:
        draft, state = self._grammar.trim(draft) if self._grammar else draft, self._state
        for index, token in enumerate(draft):
            if self._find_forced(state) not in (None, token):
                return draft[:index]
            state = self._advance(state, token)
        return draft

    def accept(self, token: int) -> None:
        self._state = self._advance(self._state, token)
        if self._grammar:
            self._grammar.accept(token)

    def _find_forced(self, state: _State) -> int | None:
        """Return the token that must come next, if any. A character is finished first."""
        closing = self._budget.closing
        if state.phase != "within" or state.num_spent < self._budget.max_tokens:
            return None
        is_whole = state.num_forced or not state.tail.decode(errors="replace").endswith("\ufffd")
        return closing[state.num_forced] if is_whole and state.num_forced < len(closing) else None

    def _advance(self, state: _State, token: int) -> _State:
        if state.phase == "after":
            return state
        text = state.tail + self._pieces[token]
        if state.phase == "before":
            if (text := text.lstrip()).startswith(self._start):
                return _State("within", text.removeprefix(self._start))
            return _State("before", text) if self._start.startswith(text) else _State("after")
        if self._end in text:
            return _State("after")
        num_forced = state.num_forced + (self._find_forced(state) is not None)
        return _State("within", text[-len(self._end) - 3 :], state.num_spent + 1, num_forced)
