"""Loading and unloading while serving, with the test in the place of rank 0."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import ollama
import pytest

from llama_serve.api.dialects.ollama.keep_alive import FOR_EVER, parse_duration
from llama_serve.errors import InputError
from llama_serve.ipc.messages import Answer, Close, Failed, Load, Locate, Open
from tests.support import text_folders
from tests.support.scripted_server import END, LIMITS, Server, configured
from tests.support.waiting import PATIENCE_S, wait_until

CONFIG = """
models_max = 2
[models.main]
model = "main"
[models.a]
model = "a"
load = "on_demand"
[models.b]
model = "b"
load = "on_demand"
aliases = ["bee"]
[models.c]
model = "c"
load = "on_demand"
[models.brief]
model = "brief"
load = "on_demand"
idle_timeout = 0.05
[models.broken]
model = "broken"
load = "on_demand"
[models.lost]
model = "lost"
load = "on_demand"
"""


class Team(Server):
    def __init__(self, folder):
        super().__init__(**configured(folder, CONFIG))
        self.folder, self.ids, self.pool = (
            text_folders.smollm_folder(),
            {0: "main"},
            ThreadPoolExecutor(8),
        )
        self.start()

    def expect(self, kind):
        message = self.answers.get(timeout=PATIENCE_S)
        assert isinstance(message, kind), message
        return message

    def locate(self, name):
        order = self.expect(Locate)
        assert order.settings.alias == name
        self.pipe.send(Answer(order.id, Load(name, str(self.folder))))

    def open(self, name, result=LIMITS):
        order = self.expect(Open)
        assert order.settings.alias == name
        self.ids[order.id] = name
        self.pipe.send(Answer(order.id, result))
        return order

    def closed(self):
        self.pipe.send(Answer(model_id := self.expect(Close).id))
        return self.ids[model_id]

    def ask(self, name, route="/completion", **fields):
        return self.pool.submit(self.post, route, model=name, **fields)

    def use(self, name, *evicted):
        """Send a request that loads the model."""
        reply = self.ask(name)
        self.locate(name)
        assert tuple(self.closed() for _ in evicted) == evicted
        self.open(name)
        assert reply.result().status_code == 200
        assert self.ids[self.next_job().model] == name

    def statuses(self):
        return {each["id"]: each["status"] for each in self.http.get("/models").json()["data"]}

    def state(self, name):
        return self.statuses()[name]["value"]

    def count_waiting(self):
        listed = self.http.get("/admin/requests").json()["requests"]
        return sum(request["state"] == "loading" for request in listed)


@pytest.fixture(scope="module")
def shared_team(tmp_path_factory):
    team = Team(tmp_path_factory.mktemp("team"))
    yield team
    assert "Traceback" not in team.read_log()


@pytest.fixture
def team(shared_team):
    yield (team := shared_team.reset([100, END]))
    for name, status in team.statuses().items():
        if name != "main" and status["value"] == "loaded":
            team.post("/models/unload", model=name, force=True).raise_for_status()
            assert team.closed() == name
    wait_until(lambda: all(each["value"] != "unloading" for each in team.statuses().values()))
    assert team.answers.empty()


def test_requests_wait_for_one_load_while_another_model_answers(team):
    assert (team.state("main"), team.state("b")) == ("loaded", "unloaded")
    assert team.post("/api/show", model="b").status_code == 200
    assert team.http.get("/props?model=b&autoload=false").status_code == 400
    replies = [team.ask(name) for name in ("b", "bee", "B:latest")]
    team.locate("b")
    wait_until(lambda: team.count_waiting() == 3)
    assert team.state("b") == "loading"
    assert team.post("/completion", model="main").status_code == 200
    order = team.open("b")
    assert [reply.result().json()["model"] for reply in replies] == ["b"] * 3
    assert [team.next_job().model for _ in range(4)] == [0, *[order.id] * 3]
    assert order.leaves_room


def test_an_idle_model_is_unloaded_and_keeps_its_totals(team):
    for count in (1, 2):
        team.use("brief")
        assert team.closed() == "brief"
        wait_until(lambda: team.state("brief") == "unloaded")
        assert team.http.get("/v1/metrics").json()["models"]["brief"]["replies"] == count


def test_the_least_recently_used_makes_room_and_polling_is_no_use(team):
    team.use("a")
    team.use("b")
    assert team.post("/completion", model="a").status_code == 200
    team.next_job()
    assert team.http.get("/slots?model=b").status_code == 200
    team.use("c", "b")


def test_a_lack_of_memory_evicts_until_only_busy_or_permanent_models_are_left(team):
    team.use("a")
    team.script = None
    running, job = team.ask("a"), team.next_job()
    reply = team.ask("b")
    team.locate("b")
    assert team.open("b", Failed("too little", lacks_room=True)).least_tokens
    wait_until(lambda: team.state("a") == "unloading")
    assert team.answers.empty()
    team.emit(job, [END], "stop")
    assert (running.result().status_code, team.closed()) == (200, "a")
    team.script = [END]
    assert not team.open("b").least_tokens
    assert reply.result().status_code == 200


def test_a_failed_load_evicts_nothing_and_is_not_tried_again_at_once(team):
    team.use("a")
    reply = team.ask("broken", "/v1/chat/completions")
    team.locate("broken")
    team.open("broken", Failed("it lacks a tensor"))
    for response in (reply.result(), team.post("/completion", model="broken")):
        assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
        assert response.json()["error"]["message"].endswith("it lacks a tensor")
    failed = {"value": "unloaded", "failed": True, "error": "it lacks a tensor"}
    assert (team.statuses()["broken"], team.state("a")) == (failed, "loaded")

    team.use("b")
    reply = team.pool.submit(team.post, "/models/load", model="lost", wait=True)
    team.pipe.send(Answer(team.expect(Locate).id, Failed("it is missing")))
    assert "it is missing" in reply.result().json()["error"]["message"]


def test_a_client_that_leaves_during_the_load_holds_nothing(team):
    connection = team.begin("/completion", model="brief")
    team.locate("brief")
    connection.close()
    wait_until(lambda: not team.count_waiting())
    team.open("brief")
    assert (team.closed(), team.jobs.empty()) == ("brief", True)


def test_no_model_is_evicted_for_a_poll_or_for_a_client_that_has_left(team):
    team.use("a")
    team.use("b")
    poll = team.pool.submit(team.http.get, "/slots?model=c")
    team.locate("c")
    assert poll.result().status_code == 503
    connection = team.begin("/completion", model="c")
    order = team.expect(Locate)
    connection.close()
    wait_until(lambda: not team.count_waiting())
    team.pipe.send(Answer(order.id, Load("c", str(team.folder))))
    wait_until(lambda: team.statuses()["c"] == {"value": "unloaded"})
    assert team.state("a") == team.state("b") == "loaded"


@pytest.mark.parametrize("force", [False, True])
def test_an_unload_lets_requests_finish_unless_it_is_forced(team, force):
    team.script = None
    running, job = team.ask("main", "/api/generate", prompt="Hi"), team.next_job()
    team.emit(job, [100])
    assert team.post("/models/unload", model="main", force=force).json() == {"success": True}
    assert "unloaded the model main" in team.post("/completion", model="main").text
    if force:
        assert team.next_cancel().id == job.id
    else:
        assert (team.state("main"), team.answers.empty()) == ("unloading", True)
        team.emit(job, [END], "stop")
    last = json.loads(running.result().text.splitlines()[-1])
    assert "unloaded" in last["error"] if force else last["done_reason"] == "stop"
    assert team.closed() == "main"
    wait_until(lambda: team.state("main") == "unloaded")
    assert team.post("/models/unload", model="main").status_code == 400
    assert team.post("/api/generate", model="main", keep_alive=-1).status_code == 503

    loaded = team.pool.submit(team.post, "/models/load", model="main", wait=True)
    team.locate("main")
    assert team.post("/models/load", model="main").status_code == 400
    team.open("main")
    assert (loaded.result().status_code, team.state("main")) == (200, "loaded")


@pytest.mark.parametrize("route", ["/models/load", "/models/unload"])
def test_only_a_model_of_the_config_can_be_managed(team, route):
    for name in (str(team.folder), "HuggingFaceTB/SmolLM2-135M-Instruct", ""):
        assert team.post(route, model=name).status_code == 404
    assert team.post(route).status_code == team.post(route, model=["a"]).status_code == 400


def test_the_events_give_every_state_and_then_each_change(team):
    with team.http.stream("GET", "/models/sse") as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line)
        first = [next(events) for _ in team.statuses()]
        assert first[0] == {"model": "main", "event": "model_status", "data": {"status": "loaded"}}
        team.use("brief")
        assert team.closed() == "brief"
        states = [next(events)["data"]["status"] for _ in range(4)]
    assert states == ["loading", "loaded", "unloading", "unloaded"]


def test_ollamas_client_loads_keeps_and_stops_a_model(team):
    client = ollama.Client(team.url)

    def minutes_left():
        now = datetime.now(UTC)
        return {
            m.model: round((m.expires_at - now).total_seconds() / 60) for m in client.ps().models
        }

    assert client.generate("a", keep_alive=0).done_reason == "unload"  # It loads nothing for that.
    loaded = team.pool.submit(client.generate, "a")
    team.locate("a")
    team.open("a")
    assert (loaded.result().done_reason, minutes_left()["a"]) == ("load", 5)
    client.chat("a", [{"role": "user", "content": "Hi"}], keep_alive="1h30m")
    assert (minutes_left()["a"], minutes_left().keys()) == (90, {"main", "a"})
    client.generate("a", keep_alive=-1)
    client.generate("main", "Hi", keep_alive=0)
    assert minutes_left()["a"] == minutes_left()["main"] > 10**6
    with pytest.raises(ollama.ResponseError, match="keep_alive"):
        client.generate("a", keep_alive="soon")
    assert client.generate("a", "Hi", keep_alive=0).done_reason == "stop"
    assert team.closed() == "a"
    assert len(client.list().models) == len(team.statuses())


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(90, 90), ("90", 90), ("1.5h", 5400), ("1m30s", 90), ("500ms", 0.5), ("0m", 0), ("-0", 0)]
    + [(given, FOR_EVER) for given in (-1, "-1m", "-1", 1e300, 10**400)],
)
def test_durations_are_gos(given, seconds):
    assert parse_duration(given) == seconds


@pytest.mark.parametrize("given", ["", "m", "5 m", "5d", "1e3", "--1", True, [1], "1" * 10_000])
def test_what_is_no_duration_is_refused(given):
    with pytest.raises(InputError, match=r"^keep_alive"):
        parse_duration(given)
