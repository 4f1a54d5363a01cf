"""How owners share the HTTP queue, and what their jobs tell the engine."""

from contextlib import ExitStack
from types import SimpleNamespace

import flask
import pytest

from llama_serve.api.core.caller import Caller
from llama_serve.api.core.meter import Meter
from llama_serve.api.http.admission import EXTRA_PLACES, AdmissionLimit
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings
from tests.http.accounts.team import ROUTES, UNSCRIPTED, Person, TeamServer
from tests.support.waiting import wait_until


class Queue:
    def __init__(self, **settings):
        self.limit = AdmissionLimit(Settings(**settings), SimpleNamespace(models=[]))
        self.releases = {}  # by owner

    def fill(self, owner, weight=1):
        """Send requests until one is refused, and return how many the owner then has."""
        releases = self.releases.setdefault(owner, [])
        meter = Meter(Caller(owner=owner, weight=weight))
        with flask.Flask(__name__).app_context():
            try:
                while True:
                    releases.append(self.limit.acquire(meter))
            except ApiError as error:
                status = error.status
        assert status == 503
        return len(releases)


def test_owners_that_fill_the_queue_lock_nobody_out_and_take_no_more_than_the_threads():
    queue = Queue()
    assert queue.fill("a") == 512
    assert queue.fill("b") == EXTRA_PLACES // 2
    assert [queue.fill(str(number)) for number in range(40)] == [1] * 32 + [0] * 8
    assert queue.limit.num_admitted == queue.limit.max_requests


def test_a_full_queue_comes_to_follow_the_weights():
    queue = Queue()
    queue.fill("a")
    for _ in range(450):
        queue.releases["a"].pop()()
        held = [queue.fill("a"), queue.fill("b", weight=3)]
    assert held == [128, 384]


def test_a_model_that_is_not_loaded_has_a_place_for_a_request():
    assert Queue(max_queue=0).fill("a") == 1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('fair')}/team.db"
    server = TeamServer(database=database, max_batch_size=2, max_queue=4)
    yield server.start()
    server.stop()


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "/infill"])
def test_a_job_has_its_requests_priority_and_its_keys_weight(server, route):
    ann = Person(server.settings.database, "--weight", 2.5)

    def place(**fields):
        return {"options": fields} if route.startswith("/api/") else fields

    with server.waiting(ann, route, **place(priority=-7, seed=UNSCRIPTED)) as (_, job):
        assert (job.priority, job.weight) == (-7, 2.5)
    for bad in ("high", 1.5, 2**63):
        response = server.ask(ann, route, **place(priority=bad))
        assert (response.status_code, "priority" in response.text) == (400, True)


def test_many_choices_count_as_many_once_another_owner_wants_the_queue(server):
    ann, bob = (Person(server.settings.database) for _ in range(2))
    with ExitStack() as stack:
        stack.enter_context(server.waiting(ann, n=6))
        for _ in range(5):
            server.unanswered.get()
        stack.enter_context(server.waiting(bob))
        wait_until(lambda: server.ask(bob).status_code == 200)
        assert server.ask(ann).status_code == 503
