"""Who is calling, by the key that a request offers, and whether they may use its route.

Each request gets its Meter here. The keys are read for each request, since a reload changes them.
"""

import hashlib
import hmac
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import flask

from llama_serve.api.core.caller import Access, Caller
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.addresses import client_address, is_proxied
from llama_serve.api.http.cors import is_loopback
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.settings import current_settings
from llama_serve.config.settings import Settings

SALT_BYTES = 16
GATEWAY_KEY = secrets.token_hex(24)  # With --register, the gateway is told it.

_View = TypeVar("_View", bound=Callable[..., flask.Response])


def for_admins(view: _View) -> _View:
    """Mark a view as management."""
    vars(view)["is_for_admins"] = True
    return view


def for_monitors(view: _View) -> _View:
    """Mark a view as one that a key limited to the metrics may read."""
    vars(view)["is_for_monitors"] = True
    return view


def is_management() -> bool:
    """Whether the current request's view is marked `for_admins`."""
    return _has_mark("is_for_admins")


def _has_mark(name: str) -> bool:
    view = flask.current_app.view_functions.get(flask.request.endpoint or "")
    return hasattr(view, name)


class _Identity(NamedTuple):
    caller: Caller
    secret: bytes = b""  # the key that was accepted, if any
    key_digest: str | None = None  # of a personal key


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._host = settings.host  # No reload moves the socket.
        # A gateway passes salts on, so they must not help anyone to guess a key.
        self._pepper = secrets.token_bytes(SALT_BYTES)
        self._billing = None
        if settings.database:
            from llama_serve.api.core.charging import Billing  # Imports SQLAlchemy.

            self._billing = Billing(settings.database, settings.log_dialogs)

    def check(self) -> Meter:
        """The meter for the request in hand. Raises 401 for a missing key, 403 for a lesser one."""
        settings = current_settings()
        caller, secret, key_digest = self._identify(settings)
        flask.g.caller = caller  # The log names a key that is refused, too.
        if is_management():
            self._check_admin(caller, bool(secret), settings)
            return Meter(caller)  # It has no time limit, and does not touch the database.
        if not secret and self._needs_key(settings):
            raise ApiError(401, "Invalid API Key")
        if caller.access == "metrics" and not _has_mark("is_for_monitors"):
            raise ApiError(403, "This key may only read /metrics and /v1/metrics")
        flask.g.owner = self._digest(secret)
        salt = self._digest(b"" if settings.share_cache else secret)
        if self._billing:
            return self._billing.meter(key_digest, caller, salt, settings.request_timeout)
        return Meter(caller, salt, settings.request_timeout)

    def _needs_key(self, settings: Settings) -> bool:
        return settings.needs_key or self._billing is not None

    def _check_admin(self, caller: Caller, has_key: bool, settings: Settings) -> None:
        if caller.access == "admin":
            return
        status = 403 if has_key else 401
        if settings.admin_key:
            raise ApiError(status, "Managing this server needs its admin key")
        has_keys = self._needs_key(settings) or settings.metrics_key
        if has_keys or not is_loopback(self._host) or is_proxied():
            raise ApiError(
                status,
                "Managing a server that has keys, or that other machines can reach, needs an "
                "admin key; start it with --admin_key",
            )

    def _identify(self, settings: Settings) -> _Identity:
        """The settings' keys are tried first, so that they work while the database does not."""
        if offered := _offered_keys():
            for key, name, access in _listed_keys(settings):
                if any(hmac.compare_digest(secret, key) for secret in offered):
                    owner = hashlib.blake2b(key, key=self._pepper, digest_size=SALT_BYTES)
                    return _Identity(Caller(owner=owner.hexdigest(), name=name, access=access), key)
        for secret in offered:
            if self._billing and (key_digest := self._billing.identify(secret)) is not None:
                return _Identity(self._billing.describe(key_digest), secret, key_digest)
        return _Identity(Caller(owner=client_address()))

    def _digest(self, secret: bytes) -> bytes:
        """A gateway has one key for all its clients, and tells them apart by the header."""
        client = _header("X-Cache-Salt")
        if not secret and not client:
            return b""
        both = secret + b"\n" + client  # No header holds a line break.
        return hashlib.blake2b(both, key=self._pepper, digest_size=SALT_BYTES).digest()


def _listed_keys(settings: Settings) -> Iterator[tuple[bytes, str, Access]]:
    """Each key of the settings with its name and access, the most powerful first.

    A key is named by its position, since even a digest would give a weak key away.
    """
    flags: dict[str, Access] = {"admin_key": "admin", "api_key": "models", "metrics_key": "metrics"}
    for flag, access in flags.items():
        for position, key in enumerate(getattr(settings, flag), start=1):
            yield key.encode(), f"{flag}#{position}", access
    if settings.register:
        yield GATEWAY_KEY.encode(), "gateway", "models"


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
