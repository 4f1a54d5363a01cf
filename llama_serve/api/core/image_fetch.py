"""Fetches an image that a request names by URL, from the hosts that --image_hosts lists.

An entry is `host`, for the scheme's usual port, or `host:port`. Either part may have wildcards.
Only a host that is listed by its exact name may have an address that is not public.

Each URL is parsed once and its host is resolved once, and the socket goes to the very address that
was checked. No proxy, cookie or credential takes part.
"""

import contextlib
import functools
import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import NamedTuple
from urllib.parse import urljoin

from urllib3 import BaseHTTPResponse
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError
from urllib3.util import parse_url

from llama_serve.api.http.addresses import is_public
from llama_serve.api.http.wildcards import matches
from llama_serve.config.limits import MAX_IMAGE_BYTES
from llama_serve.errors import InputError

MAX_REDIRECTS = 5
MAX_URL_CHARS = 16_384
CONNECT_TIMEOUT_S = 5  # for each of a host's addresses
READ_BYTES = 2**16

_USUAL_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[a-z0-9_.-]{1,253}|\[[0-9a-f:.]{2,45}\]")
_ENTRY = re.compile(r"(?P<host>.*?)\.?(?::(?P<port>[0-9*?]+))?", re.DOTALL)
_HEADERS = {"User-Agent": "llama_serve", "Accept": "image/png, image/jpeg, image/webp, image/gif"}

logging.getLogger("urllib3.connection").disabled = True  # Its warnings quote the URL's query.


class _FetchError(Exception):
    """The message is a clause with a URL as its subject."""


class _Target(NamedTuple):
    is_secure: bool
    host: str  # an IPv6 address has no brackets here
    port: int
    path: str  # with the query
    may_be_private: bool


def fetch_image(url: str, hosts: Sequence[str], deadline: float) -> bytes:
    """Return the file at `url`, before `deadline` by time.monotonic().

    An InputError's message is a clause with the image as its subject.
    """
    if not hosts:
        raise InputError(
            "is at a URL, and this server fetches none; send it as a data: URL, or list the host "
            "in --image_hosts"
        )
    place = "is at a URL that"
    for _ in range(MAX_REDIRECTS + 1):
        try:
            with _get(_check(url, hosts), deadline) as response:
                if not (location := response.get_redirect_location()):
                    return _read(response)
                url = urljoin(url, location)
        except _FetchError as error:
            raise InputError(f"{place} {error}") from None
        except (OSError, HTTPException, HTTPError, ValueError) as error:
            raise InputError(f"{place} could not be fetched: {_describe(error)}") from None
        place = "is at a URL that redirects to one that"
    raise InputError(f"is at a URL that redirects more than {MAX_REDIRECTS} times")


def _check(url: str, hosts: Sequence[str]) -> _Target:
    if len(url) > MAX_URL_CHARS:
        raise _FetchError(f"has more than {MAX_URL_CHARS} characters")
    try:
        parts = parse_url(url)
    except ValueError:
        raise _FetchError("is not valid") from None
    if parts.scheme not in _USUAL_PORTS:
        raise _FetchError("starts with neither http:// nor https://")
    if parts.auth is not None:
        raise _FetchError("holds a user name or a password")
    if not _HOST.fullmatch(host := (parts.host or "").removesuffix(".")):
        raise _FetchError("has no valid host")
    usual_port = _USUAL_PORTS[parts.scheme]
    port = usual_port if parts.port is None else parts.port
    listed = [
        entry["host"].lower()
        for entry in filter(None, map(_ENTRY.fullmatch, hosts))
        if matches(str(port), [entry["port"] or str(usual_port)])
    ]
    if not matches(host, listed):
        name = host if port == usual_port else f"{host}:{port}"
        raise _FetchError(f"is on {name}, which --image_hosts does not list")
    is_secure = parts.scheme == "https"
    return _Target(is_secure, host.strip("[]"), port, parts.request_uri, host in listed)


@contextlib.contextmanager
def _get(target: _Target, deadline: float) -> Iterator[BaseHTTPResponse]:
    with _connect(target, deadline) as sock, _cut_off_at(deadline, sock):
        kind = HTTPSConnection if target.is_secure else HTTPConnection
        connection = kind(target.host, target.port, timeout=_time_left(deadline))
        connection.sock = sock  # so it opens none of its own
        if target.is_secure:
            connection.sock = _tls_context().wrap_socket(sock, server_hostname=target.host)
        with contextlib.closing(connection):
            connection.request("GET", target.path, headers=_HEADERS, preload_content=False)
            with connection.getresponse() as response:
                yield response


def _connect(target: _Target, deadline: float) -> socket.socket:
    addresses = _resolve(target, deadline)
    if not target.may_be_private and not (addresses := [*filter(is_public, addresses)]):
        raise _FetchError(
            f"leads to a private address, for which --image_hosts must list {target.host} itself"
        )
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            timeout_s = min(CONNECT_TIMEOUT_S, _time_left(deadline))
            return socket.create_connection((address, target.port), timeout_s)
    return socket.create_connection((addresses[-1], target.port), _time_left(deadline))


def _resolve(target: _Target, deadline: float) -> list[str]:
    """The host's addresses. getaddrinfo takes no timeout, so it runs in a thread of its own."""
    timeout_s, threads = _time_left(deadline), ThreadPoolExecutor(1, "resolve")
    found = threads.submit(socket.getaddrinfo, target.host, target.port, type=socket.SOCK_STREAM)
    threads.shutdown(wait=False)
    return [str(address[0]) for *_, address in found.result(timeout_s)]


@contextlib.contextmanager
def _cut_off_at(deadline: float, sock: socket.socket) -> Iterator[None]:
    """End the connection at the deadline. A socket's own timeout starts anew with every byte."""

    def cut_off() -> None:
        with contextlib.suppress(OSError):
            twin.shutdown(socket.SHUT_RDWR)

    with sock.dup() as twin:  # TLS takes the descriptor away from `sock`.
        timer = threading.Timer(_time_left(deadline), cut_off)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            _time_left(deadline)  # A reply that was cut off may look whole, or damaged.


def _read(response: BaseHTTPResponse) -> bytes:
    if response.status != 200:
        raise _FetchError(f"answers with status {response.status}")
    data = bytearray()
    while max(len(data), response.length_remaining or 0) <= MAX_IMAGE_BYTES:
        if not (piece := response.read1(READ_BYTES, decode_content=True)):
            return bytes(data)
        data += piece
    raise _FetchError(f"holds more than the limit of {MAX_IMAGE_BYTES // 2**20} MiB")


def _time_left(deadline: float) -> float:
    if (left_s := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left_s


def _describe(error: Exception) -> str:
    """Name a failure in words that the other server has not chosen."""
    if isinstance(error, TimeoutError):
        return "the time for fetching this request's images ran out"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return "the reply is damaged or cut short"


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
