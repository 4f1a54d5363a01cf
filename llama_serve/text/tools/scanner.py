"""Reads text that arrives in pieces, so that a parser can be written as if it had all of it.

Each method is a generator that yields while it needs more text. Nothing is read twice but the
few characters that may be the start of a tag.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from llama_serve.text.tokenizers.base import any_of

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


@cache
def _patterns(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for the tags, and one for an unfinished tag at the end of the text."""
    starts = {tag[:length] for tag in tags for length in range(1, len(tag))}
    return any_of(tags), re.compile(any_of(starts).pattern + r"\Z")


class Scanner:
    def __init__(self) -> None:
        self.has_ended = False
        self.taken: list[str] = []  # all that has been read, so that a parser can give it back
        self._text, self._at = "", 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self) -> Waiting[str]:
        """Return the next character without reading it, or "" at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def space(self) -> Waiting[str]:
        parts = []
        while (yield from self.peek()).isspace():
            found = _SPACE.match(self._text, self._at)
            assert found
            parts.append(self._take(found.end()))
        return "".join(parts)

    def accept(self, *tags: str) -> Waiting[str]:
        """Read and return the tag that comes next. Return "" if none of `tags` does."""
        whole, unfinished = _patterns(tags)
        while not (found := whole.match(self._text, self._at)):
            may_come = self._at == len(self._text) or unfinished.match(self._text, self._at)
            if self.has_ended or not may_come:
                return ""
            yield
        return self._take(found.end())

    def token(self, *tags: str) -> Waiting[str]:
        """Skip white space, then `accept` one of `tags`."""
        yield from self.space()
        return (yield from self.accept(*tags))

    def until(self, tags: tuple[str, ...], sink: Sink) -> Waiting[str]:
        """Pass the text before the next tag to `sink`, and return that tag, or "" at the end."""
        whole, unfinished = _patterns(tags)
        while not (found := whole.search(self._text, self._at)):
            held = None if self.has_ended else unfinished.search(self._text, self._at)
            sink(self._take(held.start() if held else len(self._text)))
            if self.has_ended:
                return ""
            yield
        sink(self._take(found.start()))
        return self._take(found.end())

    def json_value(self, sink: Sink, give_up_at: str) -> Waiting[bool]:
        """Pass the next object, array or string to `sink`, and return whether it was closed."""
        depth, marks = 0, ("{", "}", "[", "]", '"', give_up_at)
        while (mark := (yield from self.until(marks, sink))) not in ("", give_up_at):
            sink(mark)
            if mark != '"':
                depth += 1 if mark in "{[" else -1
            elif not (yield from self._rest_of_string(sink)):
                break
            if depth == 0:
                return True
        return False

    def _rest_of_string(self, sink: Sink) -> Waiting[bool]:
        while mark := (yield from self.until(('"', '\\"', "\\\\"), sink)):
            sink(mark)
            if mark == '"':
                return True
        return False

    def _take(self, stop: int) -> str:
        text, self._at = self._text[self._at : stop], stop
        self.taken.append(text)
        return text
