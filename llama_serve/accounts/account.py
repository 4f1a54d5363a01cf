"""One key's state on this server, in memory: tokens used, tokens reserved, and running requests.

A request reserves ("holds") its prompt and the start of its reply when it is admitted, so parallel
requests cannot all count on the same remainder of the quota.
"""

import threading
import time

from llama_serve.accounts.keys import Key

# Prompts may exceed the quota by this much, and each request reserves this much for its replies.
SLACK_TOKENS = 256
OVERDRAFT_TOKENS = 2 * SLACK_TOKENS


class Account:
    def __init__(self) -> None:
        self.name = "an --api_key"
        self.quota: int | None = None
        self.max_requests: int | None = None
        self.is_revoked = False
        self.num_used = 0  # the database's last count, plus the unwritten tokens
        self._num_unwritten = 0
        self._num_held = 0
        self._num_requests = 0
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
        self.name, self.quota, self.max_requests = key.name, key.quota, key.max_requests
        self.is_revoked = key.revoked_at is not None

    def enter(self) -> bool:
        """Count one more running request. False: the key is at its --max_requests."""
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
            self._num_held -= num_released

    def is_overdrawn(self, has_hold: bool) -> bool:
        """Whether a reply must end. Past its own reservation, it may not use the others' tokens."""
        quota, num_taken = self.quota, self.num_used + (0 if has_hold else self._num_held)
        return quota is not None and num_taken > quota + OVERDRAFT_TOKENS
