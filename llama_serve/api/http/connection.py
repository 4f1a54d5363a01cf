"""One client's connection: waitress's channel, with limits on size and time.

What is refused here still goes to the application, which words the error in the path's dialect.
"""

import contextlib
import socket
import threading
import time
from typing import Any, cast

from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser, ParsingError
from waitress.task import WSGITask
from waitress.utilities import Error

from llama_serve.api.http.errors import INTERNAL_ERROR, ApiError

MAX_HEADER_BYTES = 64 * 2**10
MAX_BODY_BYTES = 16 * 2**20
KEEP_ALIVE_S = 120
GRACE_S = 2  # for a connection to send its request, when there are too many
BEHIND_BYTES = 2**20  # unsent, beyond what the kernel holds

# In the WSGI environment:
REFUSAL = "llama_serve.refusal"  # the ApiError that must be the answer, if there is one
IS_BEHIND = "llama_serve.is_behind"  # a function: whether the client has much left to read

_REFUSALS = {  # for waitress's statuses
    413: f"The body is too large; the limit is {MAX_BODY_BYTES // 2**20} MiB",
    431: f"The URL and headers are too large; the limit is {MAX_HEADER_BYTES // 2**10} KiB",
    500: INTERNAL_ERROR,
}


class _Request(HTTPRequestParser):
    # One that breaks off in its headers gets an answer too.
    command: Any = "GET"
    path, query, request_uri, url_scheme = "/", "", "/", "http"
    error: Any  # waitress's own, or an ApiError
    began_at = 0.0

    def received(self, data: bytes) -> int:
        self.began_at = self.began_at or time.time()
        try:
            num_used = super().received(data)
        except OSError as error:  # A large body goes to a temporary file.
            self.error = ApiError(503, f"The server cannot store so large a body: {error.strerror}")
            with contextlib.suppress(OSError):
                self.close()
            num_used, self.completed, self.body_rcv = len(data), True, None
        if self.completed:  # waitress would ask for a body that it has refused, and wait for it.
            self.expect_continue = False
        return num_used

    def parse_header(self, header_plus: bytes) -> None:
        try:
            super().parse_header(header_plus)
        except ValueError:
            raise ParsingError("Invalid URL or Content-Length") from None


class _Task(WSGITask):
    def execute(self) -> None:
        connection, error = cast(Connection, self.channel), cast(_Request, self.request).error
        environ = self.get_environment()
        environ[IS_BEHIND] = connection.is_behind
        if crowding := connection.crowding:
            self.set_close_on_finish()
            if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
                error = error or crowding
        if error:
            environ[REFUSAL] = _reword(error) if isinstance(error, Error) else error
            connection.is_refused = True
            self.set_close_on_finish()
        super().execute()


def _reword(error: Error) -> ApiError:
    if error.code in _REFUSALS:
        return ApiError(error.code, _REFUSALS[error.code])
    return ApiError(400, f"The request is not valid HTTP: {error.body[:200]}")


class Connection(HTTPChannel):
    """Times are by the wall clock, as waitress's `last_activity` is."""

    parser_class = _Request
    task_class = _Task
    error_task_class: Any = _Task
    request: _Request | None  # while it is arriving
    requests: list[HTTPRequestParser]  # being answered
    requests_lock: threading.Lock

    crowding: ApiError | None = None  # Past the server's limit it gets one GET, or else this.
    is_refused = False
    _lingers_since = _caught_up_at = 0.0

    def is_behind(self) -> bool:
        return self.total_outbufs_len > BEHIND_BYTES

    def idle_s(self, now: float) -> float:
        is_busy = self.requests or self.request or self.total_outbufs_len
        return 0 if is_busy else now - (self._lingers_since or self.last_activity)

    def check_time(self, now: float, timeout_s: float) -> None:
        """Call it often, from the thread that polls."""
        if self.total_outbufs_len:
            # The kernel says that there is room only when there is much, so try before judging.
            self.handle_write()
            if now - max(self._caught_up_at, self.last_activity) > timeout_s:
                self.drop()
            return
        self._caught_up_at = now
        patience_s = min(timeout_s, GRACE_S) if self.crowding else timeout_s
        if self.request:
            if not self.requests and now - self.request.began_at > patience_s:
                late = f"The request took over {timeout_s:g} s to arrive; see --read_timeout"
                self._cut_short(self.request, self.crowding or ApiError(408, late))
        elif self.idle_s(now) > (patience_s if self.crowding or self.is_refused else KEEP_ALIVE_S):
            self.drop()

    def _cut_short(self, request: _Request, error: ApiError) -> None:
        with self.requests_lock:
            request.error, self.request = error, None
            self.requests.append(request)
            self.server.add_task(cast(Any, self))

    def received(self, data: bytes) -> bool:
        return not self.is_refused and super().received(data)

    def handle_close(self) -> None:
        """After a refusal, go on reading: a client that is still sending would see only a reset."""
        if self.is_refused and self.connected and self.will_close and not self._lingers_since:
            self._lingers_since, self.will_close, self.request = time.time(), False, None
            with contextlib.suppress(OSError):
                cast(socket.socket, self.socket).shutdown(socket.SHUT_WR)
        else:
            self.drop()

    def drop(self) -> None:
        """Its request's thread sees a client that has hung up."""
        super().handle_close()
