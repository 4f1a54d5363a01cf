"""The SQLite file is replaced, overwritten, moved or deleted under a running server."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.http.accounts.team import WORDS, Person, connect, objects, run, total, usage_of
from tests.support.scripted_server import END
from tests.support.waiting import wait_until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "team.db"


def back_up(path):
    backup = path.with_name("backup.db")
    with connect(f"sqlite:///{path}") as source, connect(f"sqlite:///{backup}") as target:
        source.backup(target)
    return backup


def is_sound(path):
    with connect(f"sqlite:///{path}") as connection:
        return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def delete_and_copy(backup, path):
    for each in path.parent.glob(f"{path.name}*"):
        each.unlink()
    shutil.copyfile(backup, path)


def copy_with_a_wal(backup, path):
    """As from a snapshot of a disk, where the backup's last change lies in its WAL."""
    with connect(f"sqlite:///{backup}") as connection:
        connection.execute("UPDATE api_keys SET quota = 12345")
        for suffix in ("", "-wal", "-shm"):
            subprocess.run(["cp", f"{backup}{suffix}", f"{path}{suffix}"], check=True)


def restore_through_sqlite(backup, path):
    with connect(f"sqlite:///{backup}") as source, connect(f"sqlite:///{path}") as target:
        source.backup(target)


@pytest.mark.parametrize(
    "restore",
    [os.replace, shutil.copyfile, delete_and_copy, copy_with_a_wal, restore_through_sqlite],
    ids=lambda restore: restore.__name__,
)
def test_the_server_goes_on_with_a_restored_file(new_server, path, restore):
    ann, bob = (Person(f"sqlite:///{path}") for _ in range(2))
    server = new_server(database=ann.url, log_dialogs=True).start()
    before = usage_of(server.ask(bob))
    backup = back_up(path)
    usage_of(
        server.ask(ann, padding="x" * 100_000)
    )  # The old file has pages that the backup lacks.
    restore(backup, path)
    ann.run("keys", "revoke")
    assert server.ask(ann).status_code == 401
    after = usage_of(server.ask(bob))
    log = server.end()
    assert log.count(f"WARNING: the database {path} has been") == 1
    assert is_sound(path)
    assert (ann.charged(), bob.charged()) == ((0, 0), total([before, after]))
    assert ("12345" in run("keys", "list", "--database", ann.url)) == (restore is copy_with_a_wal)


def test_a_wal_that_another_reader_has_kept_is_not_applied_to_the_new_file(new_server, path):
    ann = Person(f"sqlite:///{path}")
    server, backup = new_server(database=ann.url).start(), back_up(path)
    with connect(ann.url) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM api_keys").fetchall()
        usage_of(server.ask(ann))
        assert Path(f"{path}-wal").stat().st_size
        backup.replace(path)
        after = usage_of(server.ask(ann))
    assert is_sound(path)
    assert ann.charged() == after


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "moved or deleted"),
        (lambda path: path.rename(path.with_name("moved.db")), "moved or deleted"),
        (lambda path: os.truncate(path, 0), "empty"),
        (lambda path: os.truncate(path, 8192), "malformed"),
        (lambda path: path.write_text("notes " * 100), "not a database"),
    ],
    ids=["deleted", "moved", "emptied", "half copied", "no database"],
)
def test_without_its_file_the_server_refuses_and_keeps_its_charges(new_server, path, damage, cause):
    ann = Person(f"sqlite:///{path}")
    server, backup = new_server(database=ann.url).start(), back_up(path)
    with server.waiting(ann, prompt=[5, 6]) as (stream, job):
        damage(path)
        left = path.exists() and path.read_bytes()
        server.emit(job, [WORDS[0], END], "stop")
        assert objects(stream.getresponse().read().decode())[-1]["error"]["code"] == 503
    assert server.ask(ann).status_code == 503
    assert (path.exists() and path.read_bytes()) == left
    backup.replace(path)
    wait_until(lambda: ann.charged() == (2, 2))
    wait_until(lambda: server.ask(ann).status_code == 200)
    assert cause in server.end()


def test_a_running_request_is_not_charged_to_the_key_with_its_id_in_another_file(new_server, path):
    ann, bob = Person(f"sqlite:///{path}"), Person(f"sqlite:///{path.with_name('other.db')}")
    server = new_server(database=ann.url).start()
    with server.waiting(ann, prompt=[5, 6]) as (stream, job):
        path.with_name("other.db").replace(path)
        server.emit(job, [WORDS[0], END], "stop")
        stream.getresponse().read()
    bob.url = ann.url
    assert server.ask(ann).status_code == 401
    assert usage_of(server.ask(bob)) == bob.charged()
    assert f"the key of {ann.name} is gone from the database" in server.end()
