"""Who is calling: a holder of an --api_key or of a personal key. Each request gets its Meter."""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from typing import TypeVar

import flask

from llama_serve.api.core.caller import Caller
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings

SALT_BYTES = 16
GATEWAY_KEY = secrets.token_hex(24)  # With --register, the gateway is told it.

_View = TypeVar("_View", bound=Callable[..., flask.Response])


def for_admins(view: _View) -> _View:
    """Mark a view as management."""
    vars(view)["is_for_admins"] = True
    return view


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api_keys = [key.encode() for key in settings.api_key]
        if settings.register and settings.needs_key:
            self._api_keys.append(GATEWAY_KEY.encode())
        # A gateway passes salts on, so they must not help anyone to guess a key.
        self._pepper = secrets.token_bytes(SALT_BYTES)
        self._billing = None
        if settings.database:
            from llama_serve.api.core.charging import Billing  # Imports SQLAlchemy.

            self._billing = Billing(settings.database, settings.log_dialogs)

    def check(self) -> Meter:
        """The meter for the request in hand, or 401."""
        billing, timeout_s = self._billing, self._settings.request_timeout
        secret, key_digest = self._identify()
        flask.g.owner = self._digest(secret)
        salt = self._salt(secret)
        if billing and key_digest:
            caller = billing.describe(key_digest)
        else:
            address = flask.request.remote_addr or ""
            caller = Caller(owner=hashlib.sha256(secret).hexdigest() if secret else address)
        if billing:
            return billing.meter(key_digest, caller, salt, timeout_s)
        return Meter(caller, salt, timeout_s)

    def _identify(self) -> tuple[bytes, str | None]:
        """The key that admits the request, and its digest if it is a personal one."""
        if not self._api_keys and not self._billing:
            return b"", None
        offered = _offered_keys()
        for secret in offered:
            if any(hmac.compare_digest(secret, key) for key in self._api_keys):
                return secret, None
        for secret in offered:
            if self._billing and (key_digest := self._billing.identify(secret)) is not None:
                return secret, key_digest
        raise ApiError(401, "Invalid API Key")

    def _salt(self, secret: bytes) -> bytes:
        return self._digest(b"" if self._settings.share_cache else secret)

    def _digest(self, secret: bytes) -> bytes:
        """A gateway has one key for all its clients, and tells them apart by the header."""
        client = _header("X-Cache-Salt")
        if not secret and not client:
            return b""
        both = secret + b"\n" + client  # No header holds a line break.
        return hashlib.blake2b(both, key=self._pepper, digest_size=SALT_BYTES).digest()


def current_owner() -> bytes:
    """Whose stored data the request may see. Unlike the cache salt, it ignores --share_cache."""
    owner: bytes = flask.g.owner
    return owner


def _offered_keys() -> list[bytes]:
    scheme, _, bearer = _header("Authorization").partition(b" ")
    offered = [bearer.strip() if scheme.lower() == b"bearer" else b"", _header("X-Api-Key")]
    return [secret for secret in offered if secret]


def _header(name: str) -> bytes:
    return flask.request.headers.get(name, "").encode("latin-1")  # as WSGI has decoded it
