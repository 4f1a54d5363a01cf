"""Opening, migrating and writing, on both databases."""

import json
import multiprocessing
import stat
import threading
from contextlib import closing, contextmanager

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from llama_serve.accounts import keys, schema
from llama_serve.accounts.charges import Charge, Dialog, record
from llama_serve.accounts.database import Database, DatabaseError
from llama_serve.accounts.ledger import Ledger
from llama_serve.accounts.migrations import VERSION_TABLE
from llama_serve.errors import FatalError
from tests.http.accounts.postgresql import PASSWORD
from tests.http.accounts.team import Person, connect, load_first_format, run
from tests.support.ports import free_port
from tests.support.waiting import PATIENCE_S


def differences_from_the_schema(url):
    with closing(Database(url)) as database, database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, schema.metadata)


def test_the_migrations_make_the_schema(empty):
    assert differences_from_the_schema(empty) == []


def test_a_database_of_the_first_version_still_opens(empty):
    load_first_format(empty)
    assert differences_from_the_schema(empty) == []
    with closing(Database(empty)) as database, database.reading() as connection:
        ann, bob = (keys.find(connection, secret) for secret in (b"sk-ann", b"sk-bob"))
    assert (ann.name, ann.quota, ann.used, ann.revoked_at) == ("ann", 5 * 10**9, 42, None)
    assert bob.revoked_at
    usage = json.loads(run("usage", "--json", "--database", empty))
    assert [(row["key"], row["total_tokens"]) for row in usage] == [("ann", 42), (None, 7)]
    assert json.loads(run("dialogs", "--database", empty)) == {
        "time": "2026-12-01T09:30:00+00:00",
        "key": "ann",
        "model": "chat",
        "route": "/completion",
        "prompt_tokens": 30,
        "completion_tokens": 12,
        "request": {"prompt": "ü\0"},
        "replies": ["Hello"],
    }
    assert Person(empty).charged() == (0, 0)


def test_a_database_from_a_newer_release_is_refused(empty):
    Person(empty)
    with connect(empty) as connection:
        connection.execute(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(FatalError, match=r"newer release.*9999.*upgrade"):
        run("keys", "list", "--database", empty)


def test_many_processes_may_be_the_first_to_open_it(empty):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(6)

    def add(name):
        barrier.wait()
        run("keys", "add", name, "--database", empty)

    processes = [context.Process(target=add, args=[name]) for name in "abcdef"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    listed = json.loads(run("keys", "list", "--json", "--database", empty))
    assert sorted(key["name"] for key in listed) == [*"abcdef"]


def test_a_charge_that_is_written_again_is_paid_once(ann):
    with closing(Database(ann.url)) as database:
        with database.reading() as connection:
            key = keys.find(connection, ann.key.encode())
        charge = Charge(key.digest, "/completion", "odd\0\ud83d", 10, 1, Dialog("{}", "[]"))
        for charge.num_completion_tokens in (5, 5, 9, 7):
            with database.writing() as connection:
                record(connection, [charge])
    assert ann.charged() == (10, 7)
    assert len(ann.dialogs()) == 1


@pytest.mark.parametrize("is_acknowledged", [True, False])
def test_a_charge_may_fall_back_to_0_while_it_is_being_written(ann, monkeypatch, is_acknowledged):
    """As a gateway's does when an upstream fails."""
    is_stored, may_return = threading.Event(), threading.Event()
    with closing(Database(ann.url)) as database:
        writing = database.writing

        @contextmanager
        def write_and_linger():
            monkeypatch.undo()
            with writing() as connection:
                yield connection
            is_stored.set()
            may_return.wait(PATIENCE_S)
            if not is_acknowledged:
                raise DatabaseError("the connection was lost")

        monkeypatch.setattr(database, "writing", write_and_linger)
        ledger = Ledger(database)
        charge = Charge(ledger.identify(ann.key.encode()), "/completion", "big", 10)
        ledger.watch(charge)
        assert is_stored.wait(PATIENCE_S)
        assert ann.charged() == (10, 0)
        charge.num_prompt_tokens = 0
        threading.Timer(0.05, may_return.set).start()
        assert ledger.commit(charge)
    assert (ann.charged(), ann.run("usage", "--json")) == ((0, 0), "[]\n")


def test_a_new_key_inherits_nothing_from_one_deleted_by_hand(tmp_path):
    url = f"sqlite:///{tmp_path}/team.db"  # PostgreSQL refuses to delete a key that has charges.
    ann = Person(url)
    with closing(Database(url)) as database, database.writing() as connection:
        key = keys.find(connection, ann.key.encode())
        record(connection, [Charge(key.digest, "/completion", "chat", 10, 1, Dialog("{}", "[]"))])
    with connect(url) as connection:
        connection.execute("DELETE FROM api_keys")
    bob = Person(url)
    assert (bob.charged(), bob.dialogs()) == ((0, 0), [])


def test_a_file_is_private_and_holds_no_key(tmp_path):
    ann = Person(str(tmp_path / "my team?.db"))
    (path,) = tmp_path.iterdir()
    assert (path.name, stat.S_IMODE(path.stat().st_mode)) == ("my team?.db", 0o600)
    assert ann.name.encode() in path.read_bytes()
    assert ann.key[-12:].encode() not in path.read_bytes()


def test_each_spelling_of_postgresql_works(postgresql):
    rest = postgresql.new_database().removeprefix("postgresql")
    for scheme in ("postgres", "postgresql+psycopg", "postgresql+psycopg2"):
        assert Person(scheme + rest).key


def test_no_complaint_shows_the_password(postgresql):
    url, closed = postgresql.new_database(), f"127.0.0.1:{free_port()}"
    for wrong, complaint in [
        (url.replace(PASSWORD, f"{PASSWORD}2"), "password authentication failed"),
        (f"{url}x", "does not exist"),
        (f"postgresql://me@{closed}/x?password={PASSWORD}", "refused"),
        (f"postgresql://me:a@{PASSWORD}@{closed}/x", "%40"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1:port/x", "bad --database"),
        (f"postgresql:/me:{PASSWORD}@{closed}/x", "bad --database"),
        (f"postgresql//me:{PASSWORD}@{closed}/x", "bad --database"),
        (f" postgresql://me:{PASSWORD}@{closed}/x", "bad --database"),
        (f"host=/tmp user=me password={PASSWORD}", "bad --database"),
        (f"mysql://me:{PASSWORD}@{closed}/x", "mysql is not supported"),
    ]:
        with pytest.raises(FatalError, match=complaint) as raised:
            Database(wrong)
        assert PASSWORD not in str(raised.value)
