"""HTTP to one other server, on kept-alive connections, with waits that the caller can end.

http.client uses no proxy, follows no redirect and retries nothing, all of which suits a gateway.
"""

import contextlib
import functools
import io
import re
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from http.client import (
    HTTPConnection,
    HTTPException,
    HTTPResponse,
    HTTPSConnection,
    IncompleteRead,
    LineTooLong,
)
from typing import Any
from urllib.parse import quote, urlsplit

from llama_serve.api.http.large_bodies import MAX_TEXT_BYTES
from llama_serve.errors import FatalError, first_line

CONNECT_TIMEOUT_S = 3
SEND_TIMEOUT_S = 30  # for each MAX_TEXT_BYTES of a body
POLL_S = 0.1
MAX_IDLE_S = 30  # Firewalls silently drop idle connections.
MAX_IDLE_CONNECTIONS = 32
READ_BYTES = 2**16
MAX_FETCHED_BYTES = 16 * 2**20  # A provider's list of models can take a few MB.

NETWORK_ERRORS = (OSError, HTTPException)
# Called every POLL_S during a request, whether or not bytes arrive. It aborts by raising.
Wait = Callable[[], None]


class TooLargeError(HTTPException):
    """The other server has sent more than is kept in memory. The message is a noun phrase."""

    @classmethod
    def check(cls, what: str, num_bytes: int, limit: int) -> None:
        if num_bytes > limit:
            raise cls(f"{what} of more than {limit // 2**20} MiB")


class Peer:
    def __init__(self, url: str) -> None:
        shown = re.sub(r"(?<=//).*@|\?.*", "", url)  # The user part and the query may hold a key.
        bad_url = FatalError(f"bad URL for {shown}: give only a host, a port and a path")
        try:
            parts = urlsplit(url)
            self._host = (parts.hostname or "").encode("idna").decode()
            self._is_secure = parts.scheme == "https"
            self._port = parts.port or (443 if self._is_secure else 80)
        except ValueError:
            raise bad_url from None
        if not self._host or "@" in parts.netloc or parts.query:
            raise bad_url
        self._prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%:@")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self._idle: deque[tuple[HTTPConnection, float]] = deque()  # each with its last use
        self._keeps_connections = True

    @contextlib.contextmanager
    def call(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, wait: Wait
    ) -> Iterator[HTTPResponse]:
        """Send a request. Leaving the block before the reply's end hangs up, which cancels it."""

        def send(connection: HTTPConnection) -> HTTPResponse:
            connection.response_class = functools.partial(_respond, wait)  # type: ignore[assignment]
            try:
                connection.sock.settimeout(SEND_TIMEOUT_S)
                length = {} if body is None else {"Content-Length": str(len(body))}
                connection.request(method, self._prefix + path, None, {**headers, **length})
                _send_body(connection.sock, body or b"", wait)
                return _read_headers(connection)
            except BaseException:
                connection.close()
                raise

        response = None
        if connection := self._take_idle():
            # A server may close an idle connection at any time, which says nothing of its health.
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                response = send(connection)
        if not (connection and response):
            response = send(connection := self._connect())
        is_reusable = False
        try:
            yield response
            is_reusable = response.isclosed() and not response.will_close
        finally:
            response.close()
            if is_reusable and len(self._idle) < MAX_IDLE_CONNECTIONS:
                connection.response_class = HTTPResponse  # lets go of the request behind `wait`
                self._idle.append((connection, time.monotonic()))
                if not self._keeps_connections:
                    self.close()
            else:
                connection.close()

    def fetch(
        self, path: str, headers: Mapping[str, str], timeout_s: float, body: bytes | None = None
    ) -> tuple[HTTPResponse, bytes]:
        """Send a small request, a POST if it has a body, and return the whole reply."""
        deadline = time.monotonic() + timeout_s

        def wait() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {timeout_s:g} s")

        with self.call("POST" if body else "GET", path, headers, body, wait) as response:
            reply = bytearray()
            for _ in read_into(reply, response, "a reply", MAX_FETCHED_BYTES):
                pass
            return response, bytes(reply)

    def close(self) -> None:
        """Close the idle connections, and from now on each connection after its request."""
        self._keeps_connections = False
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> HTTPConnection | None:
        with contextlib.suppress(IndexError):
            while True:
                connection, used_at = self._idle.pop()
                if time.monotonic() - used_at < MAX_IDLE_S:
                    return connection
                connection.close()
        return None

    def _connect(self) -> HTTPConnection:
        host, port = self._host, self._port
        connection = (
            HTTPSConnection(host, port, timeout=CONNECT_TIMEOUT_S, context=_tls_context())
            if self._is_secure
            else HTTPConnection(host, port, timeout=CONNECT_TIMEOUT_S)
        )
        connection.connect()  # It sets TCP_NODELAY.
        return connection


def pieces(response: HTTPResponse) -> Iterator[bytes]:
    """The body as it arrives. No read waits for a buffer to fill."""
    while piece := response.read1(READ_BYTES):
        yield piece
    if response.length:
        raise IncompleteRead(b"", response.length)
    response.close()


def read_into(body: bytearray, response: HTTPResponse, what: str, limit: int) -> Iterator[None]:
    """Read the whole body, yielding after each piece. Raise TooLargeError past `limit` bytes."""
    TooLargeError.check(what, response.length or 0, limit)
    for piece in pieces(response):
        body += piece
        TooLargeError.check(what, len(body), limit)
        yield


def bearer(key: str | None) -> dict[str, str]:
    if key and not key.isprintable():
        raise FatalError("upstream_api_key and registration_secret cannot hold a line break")
    # http.client writes a header's text as Latin-1.
    return {"Authorization": f"Bearer {key.encode().decode('latin-1')}"} if key else {}


def describe(error: Exception) -> str:
    if isinstance(error, IncompleteRead):
        return "the reply broke off"
    if isinstance(error, TooLargeError):
        return f"it sent {error}"
    return getattr(error, "strerror", None) or first_line(error)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()  # Reading the certificates takes tens of milliseconds.


def _send_body(sock: socket.socket, body: bytes, wait: Wait) -> None:
    """As `sendall`, but calling `wait` while the other server does not read."""
    timeout_s = SEND_TIMEOUT_S * max(1, len(body) / MAX_TEXT_BYTES)
    rest, deadline = memoryview(body), time.monotonic() + timeout_s
    sock.settimeout(POLL_S)
    while rest:
        try:
            rest = rest[sock.send(rest) :]
        except TimeoutError as error:
            if error.errno or time.monotonic() > deadline:
                raise
            wait()


def _read_headers(connection: HTTPConnection) -> HTTPResponse:
    try:
        return connection.getresponse()
    except HTTPException as error:
        # http.client sets both limits, and has no error class for the number of headers.
        if type(error) in (LineTooLong, HTTPException):
            raise TooLargeError("more than 100 headers, or one of more than 64 KiB") from None
        raise


def _respond(wait: Wait, sock: socket.socket, **options: Any) -> HTTPResponse:
    return HTTPResponse(_PollingReader(sock, wait), **options)  # type: ignore[arg-type]


class _PollingReader(io.RawIOBase):
    """Reads a socket, calling `wait` meanwhile. A socket's own file is unusable after a timeout."""

    def __init__(self, sock: socket.socket, wait: Wait) -> None:
        self._socket, self._wait = sock, wait
        self._waited_at = time.monotonic()
        self._hold = sock.makefile("rb", buffering=0)  # A socket stays open while it has a file.
        sock.settimeout(POLL_S)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            # By the clock, so that a trickle of bytes cannot keep `wait` from running.
            if time.monotonic() - self._waited_at >= POLL_S:
                self._wait()
                self._waited_at = time.monotonic()
            try:
                return self._socket.recv_into(buffer)
            except TimeoutError as error:
                if error.errno:  # a TCP timeout and not our poll's, so the connection is lost
                    raise

    def close(self) -> None:
        self._hold.close()
        super().close()
