"""Writes the tokens that requests have used, and their dialogs."""

import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from llama_serve.accounts import keys, schema
from llama_serve.accounts.keys import Key
from llama_serve.accounts.schema import charges, dialogs


class Dialog(NamedTuple):
    """A request's body and its replies, each as JSON in ASCII."""

    request: str
    replies: str


@dataclass(eq=False)
class Charge:
    """One request's totals so far."""

    key_digest: str | None  # None: an --api_key
    route: str
    model: str = ""
    num_prompt_tokens: int = 0
    num_completion_tokens: int = 0
    dialog: Dialog | None = None
    num_written: int = 0  # tokens that the database is known to have
    may_be_stored: bool = False  # A write of some tokens has begun, and may have been committed.
    id: uuid.UUID = field(default_factory=uuid.uuid4)
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def num_tokens(self) -> int:
        return self.num_prompt_tokens + self.num_completion_tokens

    @property
    def num_dialog_bytes(self) -> int:
        return sum(map(len, self.dialog or ()))


_STORED = (
    sa.select(charges.c.id, charges.c.prompt_tokens + charges.c.completion_tokens)
    .add_columns(dialogs.c.charge_id)
    .outerjoin(dialogs)
    .where(charges.c.id.in_(sa.bindparam("ids", expanding=True)))
)
_UPDATE_CHARGE = charges.update().where(charges.c.id == sa.bindparam("which"))
_UPDATE_KEY = schema.keys.update().where(schema.keys.c.id == sa.bindparam("which"))


def record(connection: sa.Connection, batch: Sequence[Charge]) -> list[Key]:
    """Update the rows to these totals, and return the charges' keys, as updated.

    A key pays the difference from what is stored. So a batch may be written again, as it must be
    when a connection is lost and nobody knows whether the commit went through.
    """
    payers = keys.lock(connection, {each.key_digest for each in batch if each.key_digest})
    key_ids: dict[str | None, int] = {key.digest: key.id for key in payers}
    found = connection.execute(_STORED, {"ids": [charge.id for charge in batch]}).all()
    stored = {charge_id: num_tokens for charge_id, num_tokens, _ in found}
    logged = {dialog_id for _, _, dialog_id in found}

    owed = Counter[str | None]()
    new, grown, new_dialogs = [], [], []
    for charge in batch:
        owed[charge.key_digest] += charge.num_tokens - stored.get(charge.id, 0)
        row = {
            "model": _storable(charge.model),
            "prompt_tokens": charge.num_prompt_tokens,
            "completion_tokens": charge.num_completion_tokens,
        }
        if charge.id in stored:
            grown.append({**row, "which": charge.id})
        elif charge.num_tokens:
            key_id = key_ids.get(charge.key_digest)  # None too if the database lacks the key
            when = {"started_at": charge.started_at, "route": charge.route}
            new.append({**row, **when, "id": charge.id, "key_id": key_id})
        if charge.dialog and charge.num_tokens and charge.id not in logged:
            new_dialogs.append({"charge_id": charge.id, **charge.dialog._asdict()})
    # A refund may concern tokens from before a renewal or a reset, so `used` stops at 0.
    payers = [key._replace(used=max(key.used + owed[key.digest], 0)) for key in payers]
    paid = [
        {"which": key.id, "used": key.used, "period_start": key.period_start}
        for key in payers
        if owed[key.digest]
    ]

    for statement, rows in (
        (charges.insert(), new),
        (_UPDATE_CHARGE, grown),
        (dialogs.insert(), new_dialogs),
        (_UPDATE_KEY, paid),
    ):
        if rows:
            connection.execute(statement, rows)
    return payers


def _storable(name: str) -> str:
    """Make a model's name storable. It may come from an upstream, and a bad row fails a batch."""
    return name.replace("\0", "?").encode(errors="replace").decode()
