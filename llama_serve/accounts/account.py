"""One key's state on this server, in memory: tokens used and reserved, rates, running requests.

A request reserves ("holds") its prompt and the start of its reply when it is admitted, so parallel
requests cannot all count on the same remainder of the quota.
"""

import threading
import time
from datetime import UTC, datetime
from typing import NamedTuple

from llama_serve.accounts.keys import Key
from llama_serve.accounts.rates import MinuteWindow

# Prompts may exceed the quota by this much, and each request reserves this much for its replies.
SLACK_TOKENS = 256
OVERDRAFT_TOKENS = 2 * SLACK_TOKENS

_NO_LIMITS = Key(
    id=0,
    digest="",
    name="an --api_key",
    quota=None,
    used=0,
    max_requests=None,
    created_at=datetime.now(UTC),
    revoked_at=None,
)


class Refusal(NamedTuple):
    """The limit that keeps a request out for now."""

    what: str  # such as "requests at once"
    limit: int | None
    wait_s: float | None = None  # None: until another request ends


class Activity(NamedTuple):
    num_running: int
    num_requests: int  # in the last minute
    num_tokens: int  # in the last minute


class Account:
    def __init__(self) -> None:
        self.key = _NO_LIMITS  # the row as last read or written
        self.is_revoked = False
        self.num_used = 0  # the database's last count, plus the unwritten tokens
        self._num_unwritten = 0
        self._num_held = 0
        self._num_requests = 0
        self._recent_requests, self._recent_tokens = MinuteWindow(), MinuteWindow()
        self._written_at = 0.0
        self._lock = threading.Lock()

    def note_read(self, key: Key, read_at: float) -> None:
        """Take over a key's row, from a read that began at `read_at`."""
        with self._lock:
            self._take_limits(key)
            # During a write of ours, it is unknown which of our tokens the row includes.
            if not self._num_unwritten and self._written_at < read_at:
                self.num_used = key.used

    def note_written(self, key: Key | None, num_tokens: int) -> None:
        """Take over a key's row after a write. A key that the database lacks counts as revoked."""
        with self._lock:
            self._num_unwritten -= num_tokens
            self._written_at = time.monotonic()
            if key is None:
                self.is_revoked = True
                return
            self._take_limits(key)
            self.num_used = key.used + self._num_unwritten

    def _take_limits(self, key: Key) -> None:
        self.key, self.is_revoked = key, key.revoked_at is not None

    def enter(self) -> Refusal | None:
        """Count one more request, or return the limit that would keep it out the longest."""
        with self._lock:
            key, now = self.key, time.monotonic()
            rates = (
                ("requests a minute", key.requests_per_minute, self._recent_requests),
                ("tokens a minute", key.tokens_per_minute, self._recent_tokens),
            )
            wait_s, what, limit = max(
                (window.wait_s(limit, now), what, limit) for what, limit, window in rates
            )
            if wait_s > 0:
                return Refusal(what, limit, wait_s)
            if key.max_requests is not None and self._num_requests >= key.max_requests:
                return Refusal("requests at once", key.max_requests)
            self._num_requests += 1
            self._recent_requests.add(1, now)
            return None

    def activity(self) -> Activity:
        with self._lock:
            now = time.monotonic()
            recent = self._recent_requests.total(now), self._recent_tokens.total(now)
            return Activity(self._num_requests, *recent)

    def leave(self, num_held: int, was_refused: bool = False) -> None:
        with self._lock:
            if was_refused:  # It does not count towards the rate.
                self._recent_requests.add(-1, time.monotonic())
            self._num_requests -= 1
            self._num_held -= num_held

    def can_afford(self, num_prompt_tokens: int, num_held: int = 0) -> bool:
        quota, num_taken = self.key.quota, self.num_used + num_held
        if quota is None:
            return True
        return num_taken < quota and num_taken + num_prompt_tokens <= quota + SLACK_TOKENS

    def hold(self, num_prompt_tokens: int, num_tokens: int, num_released: int) -> bool:
        """Release `num_released` tokens, then reserve `num_tokens` if the quota has room."""
        with self._lock:
            self._num_held -= num_released
            if not self.can_afford(num_prompt_tokens, self._num_held):
                return False
            self._num_held += num_tokens
            return True

    def spend(self, num_tokens: int, num_released: int) -> None:
        with self._lock:
            self.num_used += num_tokens
            self._num_unwritten += num_tokens
            self._recent_tokens.add(num_tokens, time.monotonic())
            self._num_held -= num_released

    def is_overdrawn(self, has_hold: bool) -> bool:
        """Whether a reply must end. Past its own reservation, it may not use the others' tokens."""
        quota, num_taken = self.key.quota, self.num_used + (0 if has_hold else self._num_held)
        return quota is not None and num_taken > quota + OVERDRAFT_TOKENS
