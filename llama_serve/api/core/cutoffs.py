"""`n_indent` and `t_max_predict_ms`: how editors keep a suggestion within its block, and quick."""

import time
from collections.abc import Callable

from llama_serve.api.core.generation import Cutoff


def make_cutoff(n_indent: int, t_max_predict_ms: int) -> Cutoff | None:
    """A new cutoff for one reply, or None if both rules are off, as values below 1 make them."""
    if n_indent <= 0 and t_max_predict_ms <= 0:
        return None
    return LineCutoff(n_indent, t_max_predict_ms / 1000)


class LineCutoff:
    """Ends a reply at a line that is indented too little, or at the first newline after a timeout.

    As in llama-server, that line's indentation and that newline are part of the reply, so nothing
    is ever held back.
    """

    def __init__(
        self, min_indent: int, timeout_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.is_reached = False
        self._min_indent = min_indent
        self._timeout_s = timeout_s
        self._clock = clock
        self._started_at: float | None = None  # at the first token, so prefill does not count
        self._indent: int | None = None  # None on the first line, and once a line has text

    def add(self, text: str) -> str:
        now = self._clock()
        if self._started_at is None:
            self._started_at = now
        is_late = 0 < self._timeout_s < now - self._started_at
        for index, character in enumerate(text):
            if character == "\n":
                if is_late:
                    return self._end(text[: index + 1])
                self._indent = 0
            elif self._indent is None or character == "\r":
                continue
            elif character in " \t":
                self._indent += 1
            elif self._indent < self._min_indent:
                return self._end(text[:index])
            else:
                self._indent = None
        return text

    def flush(self) -> str:
        return ""

    def _end(self, text: str) -> str:
        self.is_reached = True
        return text
