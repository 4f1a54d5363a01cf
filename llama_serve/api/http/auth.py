"""Who is calling: a holder of an --api_key or of a personal key. Each request gets its Meter."""

import hashlib
import hmac
import secrets

import flask

from llama_serve.api.core.meter import Meter
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings

SALT_BYTES = 16
GATEWAY_KEY = secrets.token_hex(24)  # With --register, the gateway is told it.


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
        if not self._api_keys and not billing:
            return Meter(self._salt(b""), timeout_s)
        offered = _offered_keys()
        for secret in offered:
            if any(hmac.compare_digest(secret, key) for key in self._api_keys):
                salt = self._salt(secret)
                return billing.meter(None, salt, timeout_s) if billing else Meter(salt, timeout_s)
        for secret in offered:
            if billing and (key_digest := billing.identify(secret)) is not None:
                return billing.meter(key_digest, self._salt(secret), timeout_s)
        raise ApiError(401, "Invalid API Key")

    def _salt(self, secret: bytes) -> bytes:
        """A gateway has one key for all its clients, and tells them apart by the header."""
        owner = b"" if self._settings.share_cache else secret
        client = _header("X-Cache-Salt")
        if not owner and not client:
            return b""
        both = owner + b"\n" + client  # No header holds a line break.
        return hashlib.blake2b(both, key=self._pepper, digest_size=SALT_BYTES).digest()


def _offered_keys() -> list[bytes]:
    scheme, _, bearer = _header("Authorization").partition(b" ")
    offered = [bearer.strip() if scheme.lower() == b"bearer" else b"", _header("X-Api-Key")]
    return [secret for secret in offered if secret]


def _header(name: str) -> bytes:
    return flask.request.headers.get(name, "").encode("latin-1")  # as WSGI has decoded it
