"""The queries of the `usage` and `dialogs` commands, and of the routes that report usage."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from llama_serve.accounts.schema import charges, dialogs, keys
from llama_serve.errors import FatalError

Row = dict[str, Any]
GROUPS = ("day", "key", "model")
DEFAULT_GROUPS = ("key", "model")
TOTALS = ("requests", "prompt_tokens", "completion_tokens", "total_tokens")


class Selection(NamedTuple):
    name: str | None = None  # a key's name; revoked keys match too
    since: datetime | None = None
    until: datetime | None = None  # not included
    key_digest: str | None = None  # one key, whereas a name may have had several holders

    def conditions(self, connection: sa.Connection) -> Iterator[sa.ColumnElement[bool]]:
        if self.name is not None:
            if not connection.scalar(sa.select(keys.c.id).where(keys.c.name == self.name)):
                raise FatalError(f"no key is named {self.name!r}; see llama-serve keys list")
            yield keys.c.name == self.name
        if self.key_digest is not None:
            yield keys.c.digest == self.key_digest
        if self.since:
            yield charges.c.started_at >= self.since
        if self.until:
            yield charges.c.started_at < self.until


def parse_groups(text: str, allowed: Sequence[str] = GROUPS) -> tuple[str, ...]:
    """Read a list such as "day,key", or raise a ValueError that names the choices."""
    groups = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not set(groups) <= set(allowed):
        raise ValueError(f"{text!r} is not one or more of {', '.join(allowed)}, with commas")
    return groups


def usage(
    connection: sa.Connection, selection: Selection, groups: Sequence[str] = DEFAULT_GROUPS
) -> list[Row]:
    """Return TOTALS for each group. The key is None for all --api_key keys together."""
    known = {"day": _day(connection), "key": keys.c.name, "model": charges.c.model}
    columns = [known[name] for name in groups]
    sums = (sa.func.sum(charges.c.prompt_tokens), sa.func.sum(charges.c.completion_tokens))
    query = (
        sa.select(*columns, sa.func.count())
        .add_columns(*(sa.cast(total, sa.BigInteger) for total in sums))
        .select_from(charges.outerjoin(keys))
        .where(*selection.conditions(connection))
        .where(charges.c.prompt_tokens + charges.c.completion_tokens > 0)  # 0: it was refunded
        .group_by(*columns)
        .order_by(*(column.nulls_last() for column in columns))
    )
    return [
        dict(zip((*groups, *TOTALS), (*row, row[-2] + row[-1]), strict=True))
        for row in connection.execute(query)
    ]


def _day(connection: sa.Connection) -> sa.ColumnElement[Any]:
    """The day in UTC on which a request began, as 2027-01-31."""
    if connection.dialect.name == "postgresql":
        return sa.literal_column("to_char(charges.started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD')")
    return sa.func.date(charges.c.started_at)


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
