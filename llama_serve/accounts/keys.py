"""The table of personal keys. It holds a digest of each key, never the key itself."""

import hashlib
import secrets
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from llama_serve.accounts.periods import Period, end_of, start_of
from llama_serve.accounts.schema import charges, is_active, keys
from llama_serve.errors import FatalError


class Key(NamedTuple):
    id: int
    digest: str  # It identifies the key in any copy of the database, which `id` does not.
    name: str
    quota: int | None
    used: int
    max_requests: int | None
    created_at: datetime
    revoked_at: datetime | None
    weight: float = 1.0
    expires_at: datetime | None = None
    models: list[str] | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    renews: Period | None = None
    period_start: datetime | None = None
    access: Literal["metrics", "models"] = "models"

    @property
    def renews_at(self) -> datetime | None:
        return end_of(self.renews, self.period_start) if self.renews and self.period_start else None

    def renewed(self, now: datetime) -> "Key":
        """Return the key with `used` at 0 if its period has ended.

        Nothing runs at midnight: every read renews the key, and the next charge stores that. A
        period never moves back, so a server whose clock is late cannot renew a quota twice.
        """
        if not self.renews or (self.renews_at and now < self.renews_at):
            return self
        return self._replace(used=0, period_start=start_of(self.renews, now))


_ALL = sa.select(*(keys.c[name] for name in Key._fields)).order_by(keys.c.id)
_LOCKED = _ALL.with_for_update(key_share=True)
_BY_DIGEST = _ALL.where(keys.c.digest == sa.bindparam("digest"))


def new_secret() -> str:
    return f"sk-{secrets.token_hex(24)}"


def _digest(secret: bytes) -> str:
    """A fast hash suffices for 192 random bits, and every request needs one."""
    return f"sha256:{hashlib.sha256(secret).hexdigest()}"


def _read(connection: sa.Connection, query: sa.Executable, **values: object) -> list[Key]:
    rows = connection.execute(query, values).all()
    return [Key(*row).renewed(datetime.now(UTC)) for row in rows]


def find(connection: sa.Connection, secret: bytes) -> Key | None:
    return next(iter(_read(connection, _BY_DIGEST, digest=_digest(secret))), None)


def list_all(connection: sa.Connection) -> list[Key]:
    return _read(connection, _ALL)


def lock(connection: sa.Connection, digests: Collection[str]) -> list[Key]:
    """Lock and return these keys. Every server locks in the order of ids, so none can deadlock."""
    return _read(connection, _LOCKED.where(keys.c.digest.in_(digests)))


def add(
    connection: sa.Connection,
    name: str,
    secret: bytes,
    quota: int | None,
    max_requests: int | None,
    **limits: object,
) -> None:
    """Add a key. `limits` are further columns of its row."""
    if connection.scalar(sa.select(keys.c.id).where(keys.c.name == name, is_active)):
        raise FatalError(f"{name} has a key already; revoke it first, or choose another name")
    if other := find(connection, secret):
        state = "was revoked from" if other.revoked_at else "already belongs to"
        raise FatalError(f"that key {state} {other.name}")
    row = {"name": name, "digest": _digest(secret), "quota": quota, "max_requests": max_requests}
    connection.execute(keys.insert().values(**row, **limits, used=0, created_at=datetime.now(UTC)))


def change(connection: sa.Connection, name: str, **values: Any) -> None:
    """Set columns of an active key. A change of `renews` counts `used` again from the charges."""
    found = _read(connection, _LOCKED.where(keys.c.name == name, is_active))
    if not found:
        raise FatalError(f"no active key is named {name!r}; see llama-serve keys list")
    (key,) = found
    used, period_start = key.used, key.period_start
    if (renews := values.get("renews", key.renews)) is None:
        period_start = None
    elif renews != key.renews:
        period_start = start_of(renews, datetime.now(UTC))
        used = _charged_since(connection, key, period_start)
    values = {"used": used, "period_start": period_start} | values
    connection.execute(keys.update().where(keys.c.id == key.id).values(**values))


def _charged_since(connection: sa.Connection, key: Key, since: datetime) -> int:
    total = sa.func.sum(charges.c.prompt_tokens + charges.c.completion_tokens)
    query = sa.select(total).where(charges.c.key_id == key.id, charges.c.started_at >= since)
    return int(connection.scalar(query) or 0)
