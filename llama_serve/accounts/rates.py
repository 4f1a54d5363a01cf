"""A sliding window that counts a key's requests or tokens over the last minute."""

from collections import deque
from dataclasses import dataclass

WINDOW_S = 60


@dataclass
class _Entry:
    ends_at: float  # when it leaves the window
    amount: int


class MinuteWindow:
    """Times are by the monotonic clock. The caller does the locking."""

    def __init__(self) -> None:
        # Amounts of the same second share an entry, so memory does not grow with the rate.
        self._entries: deque[_Entry] = deque()

    def add(self, amount: int, now: float) -> None:
        """Count `amount`. A negative one, as when a gateway corrects its estimate, takes back."""
        entries, ends_at = self._entries, now + WINDOW_S
        self._forget(now)
        while amount < 0 and entries:
            newest = entries.pop()
            amount, ends_at = amount + newest.amount, newest.ends_at
        if amount > 0:
            if entries and int(entries[-1].ends_at) == int(ends_at):
                amount += entries.pop().amount
            entries.append(_Entry(ends_at, amount))

    def total(self, now: float) -> int:
        self._forget(now)
        return sum(entry.amount for entry in self._entries)

    def wait_s(self, limit: int | None, now: float) -> float:
        """Return the time until the total is below `limit`, if nothing more is added."""
        if limit is None:
            return 0
        total, below_at = self.total(now), now
        for entry in self._entries:
            if total < limit:
                break
            total, below_at = total - entry.amount, entry.ends_at
        return below_at - now

    def _forget(self, now: float) -> None:
        while self._entries and self._entries[0].ends_at <= now:
            self._entries.popleft()
