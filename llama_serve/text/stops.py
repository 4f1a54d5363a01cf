"""Stop strings: finds the first in a stream of text, and lets no part of it through."""

from collections.abc import Iterable

from llama_serve.text.tokenizer import any_of


class StopMatcher:
    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._pattern = any_of(self._stops)
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""  # the start of a stop string, or so it may turn out

    def add(self, text: str) -> str:
        """The text that is now safe to show. Once `found` is set, add no more."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if match := self._pattern.search(text):
            self.found = match[0]
            return text[: match.start()]
        for start, character in enumerate(text):
            if character in self._initials:
                rest = text[start:]
                if any(stop.startswith(rest) for stop in self._stops):
                    self._held = rest
                    return text[:start]
        return text

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        text, self._held = self._held, ""
        return text
