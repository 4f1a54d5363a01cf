"""One server behind a model: whether it is up, how busy it is, and which prompts it has seen."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from llama_serve.api.gateway.counts import COUNTS_HEADER, COUNTS_ROUTE, TICKET_HEADER, parse_counts
from llama_serve.api.gateway.http_client import NETWORK_ERRORS, Peer, bearer, describe

PROBE_EVERY_S = 2
PROBE_TIMEOUT_S = 5
SLOW_S = 1
COUNTS_TIMEOUT_S = 1
MAX_PREFIXES = 20_000  # enough for a thousand long prompts
_DOWN_STATUSES = (
    500,
    *range(502, 600),
)  # 501 is how the simplest servers say that they lack a route.
_UNKNOWN = "no probe has been answered yet"

logger = logging.getLogger(__name__)


class Upstream:
    def __init__(self, url: str, model_name: str | None, api_key: str | None) -> None:
        self.peer = Peer(url)
        self.model_name = model_name  # None passes on the client's name for the model
        self.credentials = bearer(api_key)
        self.problem: str | None = _UNKNOWN  # None while it is up
        self.is_slow = False  # Its last probe or failure was slow, so no request waits for a probe.
        self.reports_counts = False  # as llama_serve does
        self.needs_translation = False  # It has only OpenAI's route for text completions.
        self.sees_images = False  # Only a member's heartbeat tells.
        self.num_requests = 0
        self.last_chosen = 0
        self._prefixes: OrderedDict[int, None] = OrderedDict()  # least recently sent first
        self._has_health_route = True
        self._is_dropped = threading.Event()

    def __str__(self) -> str:
        return self.peer.url

    @property
    def has_failed(self) -> bool:
        return self.problem not in (None, _UNKNOWN)

    @property
    def is_silent(self) -> bool:
        """Whether it is frozen or cut off, so that its connections hang instead of breaking."""
        return self.has_failed and self.is_slow

    def watch(self) -> None:
        def probe_until_dropped() -> None:
            self.probe()
            while not self._is_dropped.wait(PROBE_EVERY_S):
                self.probe()

        threading.Thread(target=probe_until_dropped, name="probe", daemon=True).start()

    def drop(self) -> None:
        """Stop probing. Requests that are under way go on."""
        self._is_dropped.set()
        self.peer.close()

    def probe(self) -> None:
        started_at = time.monotonic()
        try:
            status = self._get("/health") if self._has_health_route else 404
            if status != 200 and status not in _DOWN_STATUSES:
                status = self._get("/v1/models")
                self._has_health_route = status != 200
        except NETWORK_ERRORS as error:
            self.fail(error)
        else:
            # A wrong key or path counts as up: requests then report it, and go elsewhere.
            self._set_problem(
                f"its health probe got status {status}" if status in _DOWN_STATUSES else None
            )
        self.is_slow = time.monotonic() - started_at > SLOW_S

    def fail(self, error: Exception) -> None:
        self.is_slow = isinstance(error, TimeoutError)
        self._set_problem(describe(error))

    def ask_counts(self, ticket: str) -> tuple[int, int] | None:
        try:
            _, body = self.peer.fetch(COUNTS_ROUTE, {TICKET_HEADER: ticket}, COUNTS_TIMEOUT_S)
        except NETWORK_ERRORS:
            return None
        return parse_counts(body.decode("latin-1"))

    def num_known(self, prefixes: Sequence[int]) -> int:
        return len(list(takewhile(self._prefixes.__contains__, prefixes)))

    def remember(self, prefixes: Sequence[int]) -> None:
        for prefix in reversed(prefixes):  # so that the longer ones are forgotten first
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > MAX_PREFIXES:
            self._prefixes.popitem(last=False)

    def _get(self, path: str) -> int:
        headers = self.credentials | {TICKET_HEADER: "probe"}
        response, _ = self.peer.fetch(path, headers, PROBE_TIMEOUT_S)
        self.reports_counts = COUNTS_HEADER in response.headers
        return response.status

    def _set_problem(self, problem: str | None) -> None:
        had_failed, self.problem = self.has_failed, problem
        if self.has_failed != had_failed and not self._is_dropped.is_set():
            logger.warning("upstream %s is %s", self, f"down: {problem}" if problem else "up")
