"""Load balancing: which of a model's upstreams gets a request."""

import contextlib
import itertools
import threading
import zlib
from collections.abc import Collection, Iterator, Sequence

from llama_serve.api.gateway.upstream import Upstream
from llama_serve.api.http.errors import ApiError

# The prompt prefixes that are hashed, in bytes. They grow by a factor, so a long prompt has few.
PREFIX_LENGTHS = [round(64 * 2 ** (step / 2)) for step in range(30)]
MIN_LEAD = 2  # requests that a shared prefix may put an upstream ahead of the idlest
LEAD_SHARE = 1 / 4  # plus this share of the idlest upstream's load


def hash_prefixes(prompt: bytes, cache_salt: bytes) -> list[int]:
    """Hash a prompt's prefixes. Salted: requests that share no cache need not share a server."""
    hashes = [zlib.crc32(cache_salt)]
    for start, stop in itertools.pairwise([0, *PREFIX_LENGTHS]):
        if stop > len(prompt):
            break
        hashes.append(zlib.crc32(prompt[start:stop], hashes[-1]))
    return hashes[1:]


class Pool:
    def __init__(self) -> None:
        self.upstreams: tuple[Upstream, ...] = ()  # replaced whole, so readers need no lock
        self.is_closed = False  # The server is shutting down.
        self._clock = itertools.count(1)
        self._lock = threading.Lock()

    def add(self, upstream: Upstream) -> None:
        with self._lock:
            self.upstreams += (upstream,)

    def remove(self, upstream: Upstream) -> None:
        with self._lock:
            self.upstreams = tuple(each for each in self.upstreams if each is not upstream)

    def up(self, tried: Collection[Upstream]) -> list[Upstream]:
        return [each for each in self.upstreams if not each.problem and each not in tried]

    def available(self, tried: Collection[Upstream]) -> list[Upstream]:
        """The untried upstreams that are up. If none is, probe again: one may have just started."""
        stale = (each for each in self.upstreams if not each.is_slow and each not in tried)
        while not (candidates := self.up(tried)) and (upstream := next(stale, None)):
            upstream.probe()
        return candidates

    @contextlib.contextmanager
    def lease(self, candidates: Sequence[Upstream], prefixes: Sequence[int]) -> Iterator[Upstream]:
        """Choose the upstream that has seen most of the prompt, unless it is much too busy."""
        with self._lock:
            least = min(each.num_requests for each in candidates)
            limit = least + MIN_LEAD + int(least * LEAD_SHARE)
            chosen = min(
                (each for each in candidates if each.num_requests < limit),
                key=lambda each: (-each.num_known(prefixes), each.num_requests, each.last_chosen),
            )
            chosen.num_requests += 1
            chosen.last_chosen = next(self._clock)
            chosen.remember(prefixes)
        try:
            yield chosen
        finally:
            with self._lock:
                chosen.num_requests -= 1

    def outage(self, model_name: str) -> ApiError:
        reasons = "; ".join(f"{each}: {each.problem or 'it failed'}" for each in self.upstreams)
        return ApiError(
            503, f"No upstream of {model_name} is up ({reasons or 'its servers have left'})"
        )
