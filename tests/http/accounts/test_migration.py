"""A database of the first format is migrated whole, or not at all."""

import itertools
import json
import multiprocessing
import os
import signal
from contextlib import closing

import alembic.command  # noqa: F401  (imported once here, and not again in each forked process)
import pytest
import sqlalchemy as sa

from llama_serve.accounts.database import Database
from llama_serve.accounts.migrations import REVISIONS, VERSION_TABLE
from tests.http.accounts.team import connect, load_first_format, run

FORK = multiprocessing.get_context("fork")
FIRST_COLUMNS = "id, name, digest, quota, used, max_requests, created_at, revoked_at"


@pytest.fixture
def old(empty):
    load_first_format(empty)
    return empty


def rows_of(url):
    """All that the first format holds, as the database's own driver reads it."""
    tables = {"api_keys": FIRST_COLUMNS, "charges": "*", "dialogs": "*"}
    with connect(url) as connection:
        return [
            connection.execute(f"SELECT {columns} FROM {table} ORDER BY 1").fetchall()
            for table, columns in tables.items()
        ]


def format_of(url):
    """The version that the database states, and the columns that its keys really have."""
    with connect(url) as connection:
        ((version,),) = connection.execute(f"SELECT version_num FROM {VERSION_TABLE}").fetchall()
        columns = connection.execute("SELECT * FROM api_keys").description
        return version, tuple(column[0] for column in columns)


def migrate_and_die(url, num_steps):
    """Open the database, and get SIGKILL after so many statements, of which COMMIT is one."""
    steps = itertools.count(1)

    def step(*_):
        if next(steps) == num_steps:
            os.kill(os.getpid(), signal.SIGKILL)

    def commit(_dialect, connection):
        connection.commit()
        step()

    sa.event.listen(sa.Engine, "after_cursor_execute", step)
    sa.engine.default.DefaultDialect.do_commit = commit
    Database(url)


def test_a_process_killed_after_any_statement_loses_nothing(old):
    rows, first = rows_of(old), format_of(old)
    assert all(rows)
    left = []
    for num_steps in itertools.count(1):
        process = FORK.Process(target=migrate_and_die, args=[old, num_steps])
        process.start()
        process.join()
        assert rows_of(old) == rows
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        left.append(format_of(old))
    *before_commit, after_commit = left
    assert set(before_commit) == {first}
    assert after_commit == format_of(old)
    assert after_commit[0] == REVISIONS[-1]
    assert len(before_commit) > len(after_commit[1]) - len(first[1])  # a kill for each new column


def test_processes_may_migrate_at_once(old):
    rows, barrier = rows_of(old), FORK.Barrier(4)

    def migrate():
        barrier.wait()
        Database(old)

    processes = [FORK.Process(target=migrate) for _ in range(barrier.parties)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert {process.exitcode for process in processes} == {0}
    assert (rows_of(old), format_of(old)[0]) == (rows, REVISIONS[-1])


def test_old_keys_gain_no_limit_and_list_as_they_did(old):
    ann, _ = json.loads(run("keys", "list", "--json", "--database", old))
    assert {name: value for name, value in ann.items() if value is not None} == {
        "name": "ann",
        "quota": 5 * 10**9,
        "used": 42,
        "max_requests": 64,
        "created_at": ann["created_at"],
        "weight": 1,
        "access": "models",
    }
    head = run("keys", "list", "--database", old).splitlines()[0]
    assert head.split() == ["name", "quota", "used", "max_requests", "created_at", "revoked_at"]


def test_a_restored_backup_of_the_first_format_is_migrated_while_open(tmp_path):
    url, backup = f"sqlite:///{tmp_path}/team.db", f"sqlite:///{tmp_path}/backup.db"
    load_first_format(backup)
    rows = rows_of(backup)
    with closing(Database(url)) as database:
        (tmp_path / "backup.db").replace(tmp_path / "team.db")
        with database.reading() as connection:
            assert connection.scalar(sa.text("SELECT sum(weight) FROM api_keys")) == 2
    assert rows_of(url) == rows
