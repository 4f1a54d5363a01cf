"""waitress, adapted to many long streams, with limits on each connection's size and time.

Only this module touches waitress's internals, for which pyproject.toml pins its version. The rest
of the API server sees a connection as a `Client`.
"""

import contextlib
import logging
import resource
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NoReturn, Protocol, cast
from wsgiref.types import WSGIApplication, WSGIEnvironment

import flask
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser, ParsingError
from waitress.server import TcpWSGIServer
from waitress.task import WSGITask
from waitress.utilities import BadRequest, Error

from llama_serve.api.http.errors import INTERNAL_ERROR, ApiError, as_api_error
from llama_serve.api.http.large_bodies import MAX_BODY_BYTES, MAX_TEXT_BYTES, Claim

MAX_HEADER_BYTES = 64 * 2**10
KEEP_ALIVE_S = 120
GRACE_S = 2  # for a connection to send its request, when there are too many
BEHIND_BYTES = 2**20  # A client is behind if this much is unsent, beyond the kernel's buffer.
SPARE_THREADS = 16  # never given to a generation, so that probes and refusals are always served
MIN_CONNECTIONS = 1024
FILES_PER_CONNECTION = 2  # A large body goes to a file, and a gateway's request to an upstream.
SWEEP_S = 0.5
LARGE_READ_BYTES = 2**20  # of a large body, per poll

# Is given a request's headers and its large body's size, before that is read. It raises to refuse.
Gate = Callable[[WSGIEnvironment, int], None]

_CLIENT = "llama_serve.client"  # in the WSGI environment
_REFUSALS = {  # for waitress's statuses
    413: f"The body is too large; the limit is {MAX_BODY_BYTES // 2**20} MiB",
    431: f"The URL and headers are too large; the limit is {MAX_HEADER_BYTES // 2**10} KiB",
    500: INTERNAL_ERROR,
}

log = logging.getLogger("waitress")  # whose tracebacks are shown without their messages


@dataclass(frozen=True)
class Client:
    """The connection behind one request. It stays usable while the response streams."""

    is_gone: Callable[[], bool] = lambda: False
    is_behind: Callable[[], bool] = lambda: False  # It has much of the response left to read.
    # The request broke a limit here. The application must answer with this, in the path's dialect.
    refusal: ApiError | None = None
    may_manage: bool = True  # The request is whole: at worst, there are too many connections.
    claim: Claim = field(default_factory=Claim)  # It ends with the response.


def current_client() -> Client:
    client: Client = flask.request.environ.get(_CLIENT) or Client()
    return client


class _Request(HTTPRequestParser):
    # Defaults, so that a request that breaks off in its headers can be answered too.
    command: Any = "GET"
    path, query, request_uri, url_scheme = "/", "", "/", "http"
    error: Any  # waitress's own, or an ApiError
    body_rcv: Any
    began_at = 0.0
    is_at_gate = has_passed_gate = False

    def __init__(self, adj: Any) -> None:
        super().__init__(adj)
        self.claim = Claim()

    @property
    def is_large(self) -> bool:
        return max(self.content_length, self.body_bytes_received) > MAX_TEXT_BYTES

    def received(self, data: bytes) -> int:
        self.began_at = self.began_at or time.time()
        try:
            num_used = super().received(data)
        except OSError as error:  # A large body goes to a temporary file.
            self.error = ApiError(503, f"The server cannot store so large a body: {error.strerror}")
            with contextlib.suppress(OSError):
                self.close()
            num_used, self.completed, self.body_rcv = len(data), True, None
        # waitress takes quadratic time over a chunk's size line or a trailer that never ends.
        if self.body_bytes_received - len(self.body_rcv or "") > MAX_TEXT_BYTES and not self.error:
            self.error, self.completed = BadRequest("Too many bytes between the chunks"), True
        if self.completed:  # Or waitress would send 100 Continue for a refused body, and wait.
            self.expect_continue = False
        return num_used

    def parse_header(self, header_plus: bytes) -> None:
        try:
            super().parse_header(header_plus)
        except ValueError:
            raise ParsingError("Invalid URL or Content-Length") from None

    def close(self) -> None:
        self.claim.is_over = True
        super().close()


class _Task(WSGITask):
    def execute(self) -> None:
        connection, request = cast(Connection, self.channel), cast(_Request, self.request)
        environ, error = self.get_environment(), request.error
        may_manage = not error
        if overload_error := connection.overload_error:
            self.set_close_on_finish()
            if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
                error = error or overload_error
        if error:
            connection.is_refused = True
            self.set_close_on_finish()
        refusal = _reword(error) if isinstance(error, Error) else error
        is_gone = environ["waitress.client_disconnected"]
        environ[_CLIENT] = Client(is_gone, connection.is_behind, refusal, may_manage, request.claim)
        super().execute()


class _GateTask:
    """Puts a request to the server's gate, in a request thread, since keys are in a database."""

    def __init__(self, connection: "Connection", request: _Request) -> None:
        self._connection, self._request = connection, request
        self._environ = WSGITask(connection, cast(Any, request)).get_environment()
        self._environ[_CLIENT] = Client(claim=request.claim)

    def service(self) -> None:
        server = cast(Server, self._connection.server)
        try:
            server.gate(self._environ, self._request.content_length or MAX_BODY_BYTES)  # if chunked
            self._request.has_passed_gate = True
        except Exception as error:
            self._connection.cut_short(self._request, as_api_error(error))
        self._request.is_at_gate = False
        server.pull_trigger()


def _reword(error: Error) -> ApiError:
    if error.code in _REFUSALS:
        return ApiError(error.code, _REFUSALS[error.code])
    return ApiError(400, f"The request is not valid HTTP: {error.body[:200]}")


class Connection(HTTPChannel):
    """One client's connection. Times are by the wall clock, as waitress's `last_activity` is."""

    parser_class = _Request
    task_class = _Task
    error_task_class: Any = _Task
    request: _Request | None  # while it is arriving
    requests: list[HTTPRequestParser]  # being answered
    requests_lock: threading.Lock

    # Set when the server is over its connection limit: one GET is still served, and any other
    # request gets this 503.
    overload_error: ApiError | None = None
    is_refused = False
    _lingers_since = _caught_up_at = 0.0

    def is_behind(self) -> bool:
        return self.total_outbufs_len > BEHIND_BYTES

    def idle_s(self, now: float) -> float:
        is_busy = self.requests or self.request or self.total_outbufs_len
        return 0 if is_busy else now - (self._lingers_since or self.last_activity)

    def check_time(self, now: float, timeout_s: float) -> None:
        """Enforce the read, write and keep-alive timeouts. The polling thread calls this."""
        if self.total_outbufs_len:
            # poll() reports room only once much of the buffer is free, so try a write before
            # judging.
            self.handle_write()
            if now - max(self._caught_up_at, self.last_activity) > timeout_s:
                self.drop()
            return
        self._caught_up_at = now
        limit_s = min(timeout_s, GRACE_S) if self.overload_error else timeout_s
        if request := self.request:
            # A large body must keep the pace of the largest small one.
            limit_s *= 1 + request.body_bytes_received // MAX_TEXT_BYTES
            if not self.requests and now - request.began_at > limit_s:
                late = f"The request took over {limit_s:g} s to arrive; see --read_timeout"
                self.cut_short(request, self.overload_error or ApiError(408, late))
        elif self.idle_s(now) > (
            limit_s if self.overload_error or self.is_refused else KEEP_ALIVE_S
        ):
            self.drop()

    def cut_short(self, request: _Request, error: ApiError) -> None:
        """Answer a request with `error` if it is still arriving, and take no more of it."""
        with self.requests_lock:
            if request is self.request:
                request.error, self.is_refused, self.request = error, True, None
                self.requests.append(request)
                if len(self.requests) == 1:
                    self.server.add_task(cast(Any, self))

    def readable(self) -> bool:
        request = self.request
        return super().readable() and not (request and request.is_at_gate)

    def recv(self, buffer_size: int) -> bytes:
        if (request := self.request) and request.has_passed_gate:
            num_left = request.content_length - request.body_bytes_received
            buffer_size = max(buffer_size, min(num_left, LARGE_READ_BYTES))
        return super().recv(buffer_size)

    def received(self, data: bytes) -> bool:
        is_taken = not self.is_refused and super().received(data)
        request = self.request
        if is_taken and request and request.is_large and not request.has_passed_gate:
            request.is_at_gate = True
            self.server.add_task(cast(Any, _GateTask(self, request)))
        return is_taken

    def handle_close(self) -> None:
        """Close, but linger after a refusal: a client still sending would see only a reset."""
        if self.is_refused and self.connected and self.will_close and not self._lingers_since:
            self._lingers_since, self.will_close, self.request = time.time(), False, None
            with contextlib.suppress(OSError):
                cast(socket.socket, self.socket).shutdown(socket.SHUT_WR)
        else:
            self.drop()

    def drop(self) -> None:
        """Close at once. The thread that serves the request sees a client that has disconnected."""
        if request := self.request:
            request.claim.is_over = True
        super().handle_close()


class Task(Protocol):
    def service(self) -> None: ...


class ThreadPool:
    """A LIFO thread pool, in place of waitress's task dispatcher.

    A thread keeps the stack that it has touched, and glibc keeps up to 240 KiB of freed memory for
    it. Reusing the most recently idle thread confines that memory to a few threads.
    """

    def __init__(self, num_threads: int) -> None:
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[Task]] = []  # inboxes, the longest idle first
        self._waiting: deque[Task] = deque()  # only while no thread is idle
        # Start all threads now: starting one waits for the GIL, which takes long beside busy
        # streams.
        for number in range(num_threads):
            threading.Thread(target=self._work, name=f"request-{number}", daemon=True).start()

    def add_task(self, task: Task) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
            else:
                self._waiting.append(task)

    def _work(self) -> NoReturn:
        inbox: SimpleQueue[Task] = SimpleQueue()
        while True:
            with self._lock:
                if self._waiting:
                    inbox.put(self._waiting.popleft())
                else:
                    self._idle.append(inbox)
            try:
                inbox.get().service()
            except BaseException:  # No other thread would take this one's place.
                log.exception("a request failed")


class Server(TcpWSGIServer):
    channel_class = Connection
    active_channels: Any  # Connections by descriptor, oldest first, whatever the stubs say

    def __init__(
        self,
        app: WSGIApplication,
        gate: Gate,
        listener: socket.socket,
        max_requests: int,
        read_timeout_s: float,
    ) -> None:
        self.gate, self._read_timeout_s = gate, read_timeout_s
        wanted = max(MIN_CONNECTIONS, 4 * max_requests)
        self._max_connections = _allow_files(FILES_PER_CONNECTION * wanted) // FILES_PER_CONNECTION
        adjustments: dict[str, Any] = {
            # Connections over our own limit are accepted, to get a 503. Those over this one must
            # wait.
            "connection_limit": self._max_connections * 5 // 4,
            "backlog": wanted,
            "max_request_header_size": MAX_HEADER_BYTES + 1,
            "max_request_body_size": MAX_BODY_BYTES + 1,
            "recv_bytes": 2**16,  # per poll, and beside busy streams each poll takes long
            # A thread that blocks here can neither count tokens nor keep to a quota, so streams
            # hold back long before (Client.is_behind).
            "outbuf_high_watermark": 2**26,
            "channel_request_lookahead": 1,  # keep reading during a request, to notice a disconnect
            "clear_untrusted_proxy_headers": False,  # cors.py reads X-Forwarded-Host
            "log_socket_errors": False,
            "ident": "llama_serve",
        }
        address: Any = (listener.family, listener.type, listener.proto, listener.getsockname())
        threads: Any = ThreadPool(max_requests + SPARE_THREADS)
        super().__init__(
            app,
            _sock=listener,
            dispatcher=threads,
            sockinfo=address,
            bind_socket=False,
            **adjustments,
        )

    def run(self) -> None:
        sweep_at = 0.0
        while True:
            # select() cannot pass 1,024 descriptors. One round at a time, since no connection may
            # be closed during a round.
            wasyncore.loop(SWEEP_S, use_poll=True, map=self._map, count=1)  # type: ignore[attr-defined]
            if time.monotonic() >= sweep_at:
                sweep_at, now = time.monotonic() + SWEEP_S, time.time()
                for connection in self.connections():
                    connection.check_time(now, self._read_timeout_s)
            if len(self.active_channels) > self._max_connections:
                self._make_room()

    def maintenance(self, now: int) -> None:
        """Disable waitress's own timeouts, which `run` replaces."""

    def handle_accept(self) -> None:
        """Accept every waiting connection. waitress takes one per poll, too slow under load."""
        num_open = -1
        while len(self.active_channels) > num_open and self.readable():
            num_open = len(self.active_channels)
            super().handle_accept()

    def _make_room(self) -> None:
        """Get under the connection limit: close the longest idle, then refuse the newest."""
        now, limit = time.time(), self._max_connections
        idle = [each for each in self.connections() if each.idle_s(now) > GRACE_S]
        idle.sort(key=lambda each: each.last_activity)
        for connection in idle[: len(self.active_channels) - limit]:
            connection.drop()
        for connection in self.connections()[limit:]:
            connection.overload_error = ApiError(
                503, f"The server is overloaded with {limit} connections; try again"
            )

    def is_answering(self) -> bool:
        return any(each.requests for each in self.connections())

    def is_sending(self) -> bool:
        return any(each.total_outbufs_len for each in self.connections())

    def connections(self) -> list[Connection]:
        """A copy of the open connections, which any thread may iterate over."""
        return [*self.active_channels.values()]


def _allow_files(num_wanted: int) -> int:
    """Raise the limit on open files towards `num_wanted`, and return how many it allows."""
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if ceiling != resource.RLIM_INFINITY:
        num_wanted = min(num_wanted, ceiling)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, num_wanted), ceiling))
    return num_wanted
