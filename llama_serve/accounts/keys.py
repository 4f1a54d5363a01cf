"""The table of personal keys. It holds a digest of each key, never the key itself."""

import hashlib
import secrets
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from llama_serve.accounts.schema import is_active, keys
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


_ALL = sa.select(*(keys.c[name] for name in Key._fields)).order_by(keys.c.id)
_BY_DIGEST = _ALL.where(keys.c.digest == sa.bindparam("digest"))


def new_secret() -> str:
    return f"sk-{secrets.token_hex(24)}"


def _digest(secret: bytes) -> str:
    """A fast hash suffices for 192 random bits, and every request needs one."""
    return f"sha256:{hashlib.sha256(secret).hexdigest()}"


def find(connection: sa.Connection, secret: bytes) -> Key | None:
    row = connection.execute(_BY_DIGEST, {"digest": _digest(secret)}).first()
    return Key(*row) if row else None


def list_all(connection: sa.Connection) -> list[Key]:
    return [Key(*row) for row in connection.execute(_ALL)]


def lock(connection: sa.Connection, digests: Collection[str]) -> list[Key]:
    """Lock and return these keys. Every server locks in the order of ids, so none can deadlock."""
    query = _ALL.where(keys.c.digest.in_(digests)).with_for_update(key_share=True)
    return [Key(*row) for row in connection.execute(query)]


def add(
    connection: sa.Connection, name: str, secret: bytes, quota: int | None, max_requests: int | None
) -> None:
    if connection.scalar(sa.select(keys.c.id).where(keys.c.name == name, is_active)):
        raise FatalError(f"{name} has a key already; revoke it first, or choose another name")
    if other := find(connection, secret):
        state = "was revoked from" if other.revoked_at else "already belongs to"
        raise FatalError(f"that key {state} {other.name}")
    row = {"name": name, "digest": _digest(secret), "quota": quota, "max_requests": max_requests}
    connection.execute(keys.insert().values(**row, used=0, created_at=datetime.now(UTC)))


def change(connection: sa.Connection, name: str, **values: object) -> None:
    update = keys.update().where(keys.c.name == name, is_active).values(**values)
    if not connection.execute(update).rowcount:
        raise FatalError(f"no active key is named {name!r}; see llama-serve keys list")
