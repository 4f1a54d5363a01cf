"""The room for large bodies, which only images can make, and its sharing among owners.

A body claims its size from before it arrives until its reply has ended. Small bodies claim nothing,
since the limits on connections and requests bound them.
"""

import threading
from dataclasses import dataclass
from weakref import WeakSet

from llama_serve.api.http.errors import ApiError

MAX_BODY_BYTES = 160 * 2**20
MAX_TEXT_BYTES = 16 * 2**20  # of a body without its images. A body beyond this is large.
ROOM_BYTES = 2**30


@dataclass(eq=False)
class Claim:
    """One request's part of the room."""

    owner: str = ""
    num_bytes: int = 0
    is_over: bool = False


class Room:
    """An owner may hold one body that fits, or several that leave as much free as they take.

    So one owner cannot take over half of the room, nor a second over half of the rest.
    """

    def __init__(self) -> None:
        self._claims: WeakSet[Claim] = WeakSet()
        self._lock = threading.Lock()

    def grant(self, claim: Claim, owner: str, num_bytes: int) -> None:
        """Set the size of a claim, or raise 503 or 429. A claim may always shrink."""
        with self._lock:
            others = [each for each in self._claims if each is not claim and not each.is_over]
            num_free = ROOM_BYTES - num_bytes - sum(each.num_bytes for each in others)
            num_held = sum(each.num_bytes for each in others if each.owner == owner)
            if num_bytes > claim.num_bytes:
                bodies = f"bodies of over {MAX_TEXT_BYTES // 2**20} MiB"
                if num_held and num_held + num_bytes > num_free:
                    raise ApiError(429, f"Too many of your {bodies} are in progress; try again")
                if num_free < 0:
                    raise ApiError(503, f"The server is overloaded with {bodies}; try again")
            claim.owner, claim.num_bytes = owner, num_bytes
            self._claims.add(claim)
