"""Brings a database up to date, through Alembic.

A migration is a file versions/vNNNN_what.py whose revision is NNNN. Once released, it never
changes, and it imports nothing of ours.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa

from llama_serve.errors import FatalError

FOLDER = Path(__file__).parent
REVISIONS = sorted(path.name[1:5] for path in FOLDER.glob("versions/v*.py"))
VERSION_TABLE = "llama_serve_version"
LOCK_ID = int.from_bytes(b"llamasrv")  # among PostgreSQL's advisory locks

Transaction = Callable[[], contextlib.AbstractContextManager[sa.Connection]]


def is_current(connection: sa.Connection) -> bool:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return False
    revision = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision is not None and revision not in REVISIONS:
        raise FatalError(
            f"the database is from a newer release of llama_serve (its version is {revision}, and "
            f"this release knows up to {REVISIONS[-1]}); upgrade llama_serve"
        )
    return bool(revision == REVISIONS[-1])


def upgrade(writing: Transaction) -> None:
    """Run the missing migrations in one transaction, one process at a time."""
    from alembic import command, config  # Slow to import, and seldom needed.

    with writing() as connection:
        if connection.dialect.name == "postgresql":  # SQLite has only one writer anyway.
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(LOCK_ID)))
        if not is_current(connection):
            alembic = config.Config(attributes={"connection": connection})
            alembic.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
            command.upgrade(alembic, "head")
