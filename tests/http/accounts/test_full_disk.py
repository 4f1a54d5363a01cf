"""A limit on the size of files stands in for a full disk: writes that need room fail."""

import resource
import shutil
from contextlib import closing

from llama_serve.accounts.charges import Charge, Dialog
from llama_serve.accounts.database import Database
from llama_serve.accounts.ledger import Ledger
from tests.http.accounts.team import WORDS, Person, connect, objects, total, usage_of
from tests.support.scripted_server import END
from tests.support.waiting import wait_until


def test_requests_are_refused_until_there_is_room_and_no_charge_is_lost(new_server, tmp_path):
    ann = Person(f"sqlite:///{tmp_path}/team.db")
    server = new_server(database=ann.url, log_dialogs=True).start()
    served = usage_of(server.ask(ann))
    with server.waiting(ann, prompt=[5, 6]) as (stream, job):
        _, ceiling = room = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, ceiling))
        server.emit(job, [WORDS[0], END], "stop")
        assert objects(stream.getresponse().read().decode())[-1]["error"]["code"] == 503
    refusal = server.ask(ann)
    assert refusal.status_code == 503
    assert "full" in refusal.json()["error"]["message"]
    assert ann.charged() == served
    refusal = server.ask(ann, "/tokenize", content="Hi", padding="x" * 2**21)
    assert refusal.status_code == 503
    assert "cannot store" in refusal.json()["error"]["message"]

    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, room)
    wait_until(lambda: ann.charged() == total([served, (2, 2)]))
    wait_until(lambda: server.ask(ann).status_code == 200)
    assert len(ann.dialogs()) == 3
    assert "disk" in server.end()


def test_a_dialog_too_large_for_the_disk_is_dropped_and_stops_nobody(new_server, tmp_path):
    ann, bob = (Person(f"sqlite:///{tmp_path}/team.db") for _ in range(2))
    server = new_server(database=ann.url, log_dialogs=True).start()
    _, ceiling = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (200_000, ceiling))
    assert usage_of(server.ask(ann, padding="x" * 400_000)) == ann.charged()
    assert usage_of(server.ask(bob)) == bob.charged()
    assert (len(ann.dialogs()), len(bob.dialogs())) == (0, 1)
    (line,) = server.read_log().splitlines()
    assert f"dropped a dialog of {ann.name}" in line


def commit_together(person, sizes):
    """Write a charge of 1 token with a dialog of each size, in one batch. Gives the sizes kept."""
    with closing(Database(person.url)) as database:
        ledger = Ledger(database)
        digest = ledger.identify(person.key.encode())
        batch = [
            Charge(digest, "/completion", "chat", 1, dialog=Dialog(f'"{"x" * size}"', "[]"))
            for size in sizes
        ]
        assert ledger._try_to_write(dict(zip(batch, batch, strict=True)))
    assert person.charged() == (len(sizes), 0)
    return sorted(len(dialog["request"]) for dialog in person.dialogs())


def test_a_dialog_that_postgresql_refuses_takes_no_other_with_it(postgresql):
    ann = Person(postgresql.new_database())
    with connect(ann.url) as connection:  # The constraint stands in for the server's full disk.
        connection.execute("ALTER TABLE dialogs ADD CHECK (length(request) < 1000)")
    assert commit_together(ann, [10, 5000, 20]) == [10, 20]


def test_a_dialog_that_would_fit_in_the_wal_alone_is_not_begun(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    ann = Person(f"sqlite:///{tmp_path}/team.db")
    assert commit_together(ann, [1_000_000, 500_000]) == [500_000]
