"""Usage by day, from the command and over HTTP."""

import json
import subprocess
import sys
from datetime import datetime

import pytest

from llama_serve.api.app import ApiServer
from llama_serve.config.settings import Settings
from tests.http.accounts.team import Person, usage_of

BOSS = {"X-Api-Key": "boss"}
CHARGES = [  # The tests' PostgreSQL is in Tokyo's zone, where the first two share a day.
    (1, "2021-03-01T23:59:59.9999Z", "chat"),
    (20, "2021-03-02T00:00:00Z", "chat"),
    (300, "2021-03-02T23:00:00Z", "chat"),
    (4000, "2021-03-02T12:00:00Z", "code"),
]


@pytest.fixture
def ann(database):
    ann = Person(database)
    for num_tokens, time, model in CHARGES:
        ann.charge(num_tokens, datetime.fromisoformat(time), model)
    return ann


def brief(rows):
    hidden = ("prompt_tokens", "completion_tokens")
    return [tuple(value for name, value in row.items() if name not in hidden) for row in rows]


def ask(team, person, **query):
    return team.http.get("/v1/usage", params=query, headers=person.headers)


def test_the_command_groups_by_days_in_utc(ann):
    days = json.loads(ann.run("usage", "--by", "day", "--json"))
    assert brief(days) == [("2021-03-01", 1, 1), ("2021-03-02", 3, 4320)]
    table = ann.run("usage", "--by", "key,day,model", "--since", "2021-03-02").splitlines()
    assert [line.split()[:4] for line in table] == [
        ["key", "day", "model", "requests"],
        [ann.name, "2021-03-02", "chat", "2"],
        [ann.name, "2021-03-02", "code", "1"],
    ]


def test_a_person_sees_their_limits_and_what_is_left(team, database):
    ann = Person(database, "--quota", 10, "--requests_per_minute", 5, "--expires", "2999-01-31")
    num_prompt_tokens, num_completion_tokens = usage_of(team.ask(ann, prompt=[5, 6, 7]))
    reply = ask(team, ann, by="model").json()
    assert (reply["key"], reply["used"], reply["renews_at"]) == (ann.name, 11, None)
    assert {name: limit for name, limit in reply["limits"].items() if limit} == {
        "quota": 10,
        "max_requests": 64,
        "requests_per_minute": 5,
        "weight": 1,
        "expires_at": "2999-01-31T00:00:00Z",
        "access": "models",
    }
    assert reply["remaining"] == {
        "quota": 0,
        "max_requests": 64,
        "requests_per_minute": 4,
        "tokens_per_minute": None,
    }
    assert reply["total"] == {
        "requests": 1,
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_completion_tokens,
        "total_tokens": 11,
    }
    assert reply["usage"] == [{"model": "smol"} | reply["total"]]


def test_a_person_sees_only_their_own_key(team, ann, database):
    assert ask(team, ann).json()["usage"] == []  # The default is the last 31 days.
    assert brief(ask(team, ann, since="2021-03-01").json()["usage"]) == [
        ("2021-03-01", "chat", 1, 1),
        ("2021-03-02", "chat", 2, 320),
        ("2021-03-02", "code", 1, 4000),
    ]
    assert ask(team, ann, until="2021-03-02").json()["total"]["total_tokens"] == 1
    assert ask(team, Person(database), since="2021-03-01").json()["usage"] == []
    ann.run("keys", "revoke")
    assert ask(team, ann).status_code == 401
    ann.headers = {"X-Api-Key": ann.run("keys", "add").strip()}  # another holder of the name
    assert ask(team, ann, since="2021-03-01").json()["usage"] == []


def test_a_bad_question_is_named(team, database):
    bob = Person(database)
    for name, value in [("key", "ann"), ("by", "key"), ("by", ""), ("since", "yesterday")]:
        error = ask(team, bob, **{name: value}).json()["error"]
        assert (error["code"], error["message"].partition(":")[0]) == (400, name)
    error = team.http.get("/v1/usage", headers={"X-Api-Key": "admin"}).json()["error"]
    assert (error["code"], "personal key" in error["message"]) == (403, True)


def admins_client(database):
    server = ApiServer(Settings(database=database, admin_key=("boss",), quiet=True))
    server.is_loading = False
    return server.app.test_client()


def test_only_an_admin_sees_everyones_usage(ann, database):
    client = admins_client(database)
    assert client.get("/admin/usage", headers=ann.headers).status_code == 403
    reply = client.get("/admin/usage?since=2021-03-01", headers=BOSS).json
    assert brief(row for row in reply["usage"] if row["key"] == ann.name) == [
        ("2021-03-01", ann.name, 1, 1),
        ("2021-03-02", ann.name, 3, 4320),
    ]


def test_without_a_database_the_routes_say_so_and_sqlalchemy_stays_out():
    script = """
import sys
from llama_serve.api.app import ApiServer
from llama_serve.config.settings import Settings
server = ApiServer(Settings(quiet=True))
server.is_loading = False
for route in ("/v1/usage", "/admin/usage"):
    reply = server.app.test_client().get(route)
    assert reply.status_code == 501 and "--database" in reply.text, reply.text
assert "sqlalchemy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_report_gets_503_while_the_database_is_gone(tmp_path):
    path = tmp_path / "team.db"
    client = admins_client(str(path))
    path.unlink()
    assert client.get("/admin/usage", headers=BOSS).status_code == 503
    assert not path.exists()
