"""Calls a server's management routes. Every failure is a FatalError of one line.

It uses no proxy and follows no redirect, so the admin key goes only where it was told to.
"""

import contextlib
import http.client
import json
from typing import TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from llama_serve.errors import FatalError, first_line
from llama_serve.logs import escape

TIMEOUT_S = 10
MAX_REPLY_BYTES = 64 * 2**20
MAX_MESSAGE_LENGTH = 1000
KEY_HINT = "give --admin_key or --config, or set LLAMA_SERVE_ADMIN_KEY"
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}

_Reply = TypeVar("_Reply")


class _Problem(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Problem | str


class AdminClient:
    def __init__(self, url: str, key: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if not parts.hostname or "@" in parts.netloc:
                raise ValueError
            kind = _CONNECTIONS[parts.scheme]
            port = kind.default_port if parts.port is None else parts.port
            self._connection = kind(parts.hostname, port, timeout=TIMEOUT_S)
        except (ValueError, KeyError, http.client.InvalidURL):  # The URL may hold a password.
            raise FatalError("bad server address; write it as http://HOST:PORT") from None
        if not key.isprintable():
            raise FatalError("bad admin key: it must be one line of printable characters")
        self._name = escape(f"{parts.scheme}://{parts.netloc}")
        self._prefix = quote(parts.path.rstrip("/"), safe="/%", errors="replace")
        self._headers = {"Authorization": b"Bearer " + key.encode()} if key else {}

    def call(
        self, path: str, kind: type[_Reply], body: object = None, is_slow: bool = False
    ) -> _Reply:
        """GET `path`, or POST `body` to it. With `is_slow`, the reply may take any time."""
        status, data = self._exchange(path, body, is_slow)
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if status == 200:
                return msgspec.json.decode(data, type=kind)
            error = msgspec.json.decode(data, type=_Refusal).error
            message = error if isinstance(error, str) else error.message
            hint = f"; {KEY_HINT}" if status == 401 and not self._headers else ""
            raise FatalError(f"{escape(message[:MAX_MESSAGE_LENGTH])} ({status}){hint}")
        raise FatalError(f"{self._name} answered {status}, but not as llama-serve does")

    def _exchange(self, path: str, body: object, is_slow: bool) -> tuple[int, bytes]:
        with contextlib.closing(self._connection) as connection:
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                hint = "is the server running? Give its --url, --port or --config"
                raise FatalError(f"cannot reach {self._name}: {_reason(error)}; {hint}") from None
            if is_slow:
                connection.sock.settimeout(None)
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            headers = self._headers | {"Content-Type": b"application/json"}
            try:
                connection.request(method, self._prefix + path, data, headers)
                response = connection.getresponse()
                return response.status, response.read(MAX_REPLY_BYTES)
            except (OSError, http.client.HTTPException) as error:
                raise FatalError(f"{self._name} did not answer: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return escape((getattr(error, "strerror", None) or first_line(error))[:MAX_MESSAGE_LENGTH])
