"""Stop strings: finds the first in a stream of text, and lets no part of it through."""

from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self._stops = tuple(sorted(filter(None, stops)))
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""  # the start of a stop string, or so it may turn out

    def add(self, text: str) -> str:
        """The text that is now safe to show. Once `found` is set, add no more."""
        if not self._held and self._initials.isdisjoint(text):
            return text
        num_held, text = len(self._held), self.flush() + text
        # What was held has no whole stop string, so one can only end in the new text.
        if any(text.endswith(self._stops, 0, end + 1) for end in range(num_held, len(text))):
            found = (stop for stop in self._stops if stop in text)
            self.found = min(found, key=lambda stop: (text.index(stop), -len(stop)))
            return text[: text.index(self.found)]
        starts = (at for at, character in enumerate(text) if character in self._initials)
        at = next((at for at in starts if self._begins_a_stop(text[at:])), len(text))
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        text, self._held = self._held, ""
        return text

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
