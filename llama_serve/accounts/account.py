"""One key's standing on this server, in memory: what it has used, holds, and has running.

A request holds its prompt and the start of its reply from the moment that it is admitted, so
parallel requests cannot all count on the same remainder.
"""

import threading
import time

from llama_serve.accounts.keys import Key

# Prompts may pass the quota by this much, and a request is sure of this much for its replies.
SLACK_TOKENS = 256
OVERDRAFT_TOKENS = 2 * SLACK_TOKENS


class Account:
    def __init__(self) -> None:
        self.name = "an --api_key"
        self.quota: int | None = None
        self.max_requests: int | None = None
        self.is_revoked = False
        self.num_used = 0  # what the database last said, and the unwritten tokens
        self._num_unwritten = 0
        self._num_held = 0
        self._num_requests = 0
        self._written_at = 0.0
        self._lock = threading.Lock()

    def note_read(self, key: Key, read_at: float) -> None:
        """`read_at` is when the reading began."""
        with self._lock:
            self._take_limits(key)
            # Otherwise there is no telling which of our own tokens the row includes.
            if not self._num_unwritten and self._written_at < read_at:
                self.num_used = key.used

    def note_written(self, key: Key, num_tokens: int) -> None:
        with self._lock:
            self._take_limits(key)
            self._num_unwritten -= num_tokens
            self.num_used = key.used + self._num_unwritten
            self._written_at = time.monotonic()

    def _take_limits(self, key: Key) -> None:
        self.name, self.quota, self.max_requests = key.name, key.quota, key.max_requests
        self.is_revoked = key.revoked_at is not None

    def enter(self) -> bool:
        """Take one of the places for requests at once, if there is one."""
        with self._lock:
            if self.max_requests is not None and self._num_requests >= self.max_requests:
                return False
            self._num_requests += 1
            return True

    def leave(self, num_held: int) -> None:
        with self._lock:
            self._num_requests -= 1
            self._num_held -= num_held

    def can_afford(self, num_prompt_tokens: int, num_held: int = 0) -> bool:
        quota, num_taken = self.quota, self.num_used + num_held
        if quota is None:
            return True
        return num_taken < quota and num_taken + num_prompt_tokens <= quota + SLACK_TOKENS

    def hold(self, num_prompt_tokens: int, num_tokens: int, num_released: int) -> bool:
        """Give up one hold, and take another if the other requests' holds leave room for it."""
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
            self._num_held -= num_released

    def is_overdrawn(self, has_hold: bool) -> bool:
        """A request that has outrun its own hold must leave the others theirs."""
        quota, num_taken = self.quota, self.num_used + (0 if has_hold else self._num_held)
        return quota is not None and num_taken > quota + OVERDRAFT_TOKENS
