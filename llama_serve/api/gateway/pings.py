"""Tells an upstream's progress from its pings, which only keep the connection open."""

from llama_serve.api.dialects.base import EventInfo
from llama_serve.api.http.body import Json

_PING_TYPES = ("ping", "keepalive")  # in Anthropic's streams, and in OpenAI's Responses
# These may change from one event to the next though the reply does not.
_STAMPS = ("id", "created", "created_at", "sequence_number", "obfuscation")


def is_ping(event: Json) -> bool:
    return event.get("type") in _PING_TYPES


class Repeats:
    """Finds the pings of dialects that have no event for them: an empty event, sent over again."""

    def __init__(self) -> None:
        self._last: Json | None = None

    def is_repeat(self, event: Json, info: EventInfo) -> bool:
        if any(info.texts.values()):
            self._last = None
            return False
        last, self._last = self._last, {k: v for k, v in event.items() if k not in _STAMPS}
        return last == self._last
