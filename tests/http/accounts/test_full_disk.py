"""A limit on the size of files stands in for a full disk: writes that need room fail."""

import resource

from tests.http.accounts.team import WORDS, Person, objects, total, usage_of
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
