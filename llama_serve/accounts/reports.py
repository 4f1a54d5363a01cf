"""The queries of the `usage` and `dialogs` commands."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from llama_serve.accounts.schema import charges, dialogs, keys
from llama_serve.errors import FatalError

Row = dict[str, object]
USAGE_COLUMNS = ("key", "model", "requests", "prompt_tokens", "completion_tokens", "total_tokens")


class Selection(NamedTuple):
    name: str | None = None  # a key's name; revoked keys match too
    since: datetime | None = None
    until: datetime | None = None  # not included

    def conditions(self, connection: sa.Connection) -> Iterator[sa.ColumnElement[bool]]:
        if self.name is not None:
            if not connection.scalar(sa.select(keys.c.id).where(keys.c.name == self.name)):
                raise FatalError(f"no key is named {self.name!r}; see llama-serve keys list")
            yield keys.c.name == self.name
        if self.since:
            yield charges.c.started_at >= self.since
        if self.until:
            yield charges.c.started_at < self.until


def usage(connection: sa.Connection, selection: Selection) -> list[Row]:
    """Return totals by key and model. The key is None for all --api_key keys together."""
    sums = (sa.func.sum(charges.c.prompt_tokens), sa.func.sum(charges.c.completion_tokens))
    query = (
        sa.select(keys.c.name, charges.c.model, sa.func.count())
        .add_columns(*(sa.cast(total, sa.BigInteger) for total in sums))
        .select_from(charges.outerjoin(keys))
        .where(*selection.conditions(connection))
        .where(charges.c.prompt_tokens + charges.c.completion_tokens > 0)  # 0: it was refunded
        .group_by(keys.c.name, charges.c.model)
        .order_by(keys.c.name.nulls_last(), charges.c.model)
    )
    return [
        dict(zip(USAGE_COLUMNS, (*row, row[-2] + row[-1]), strict=True))
        for row in connection.execute(query)
    ]


def logged_dialogs(connection: sa.Connection, selection: Selection) -> Iterator[Row]:
    """Yield the dialogs, oldest first. They are streamed, since the log may not fit in memory."""
    query = (
        sa.select(charges, dialogs, keys.c.name)
        .select_from(dialogs.join(charges).outerjoin(keys))
        .where(*selection.conditions(connection))
        .order_by(charges.c.started_at)
        .execution_options(yield_per=64)
    )
    for row in connection.execute(query):
        yield {
            "time": row.started_at,
            "key": row.name,
            "model": row.model,
            "route": row.route,
            "prompt_tokens": row.prompt_tokens,
            "completion_tokens": row.completion_tokens,
            "request": json.loads(row.request),
            "replies": json.loads(row.replies),
        }
