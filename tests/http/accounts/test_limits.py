"""Who is let in, how far a quota stretches, and how long a request may last."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest

from llama_serve.ipc.messages import Failed
from tests.http.accounts.postgresql import PASSWORD
from tests.http.accounts.team import ROUTES, UNSCRIPTED, WORDS, Person, objects, total, usage_of
from tests.support.scripted_server import END, MESSAGES
from tests.support.waiting import PATIENCE_S, wait_until

OVERDRAFT = 512  # as docs/teams.md promises
NOBODY = SimpleNamespace(headers={})


def refusals(server, key):
    """What each official client makes of a streamed request: the status, and the error's name."""
    client, found = server.openai(key), []
    with pytest.raises(openai.APIStatusError) as raised:
        client.chat.completions.create(model="m", messages=MESSAGES, stream=True)
    found.append((raised.value.status_code, raised.value.type))
    with pytest.raises(openai.APIStatusError) as raised:
        client.responses.create(model="m", input="Hi", stream=True)
    found.append((raised.value.status_code, raised.value.code))
    client = anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)
    with pytest.raises(anthropic.APIStatusError) as raised:
        client.messages.create(model="m", messages=MESSAGES, max_tokens=9, stream=True)
    found.append((raised.value.status_code, raised.value.body["error"]["type"]))
    client = ollama.Client(server.url, headers={"Authorization": f"Bearer {key}"})
    with pytest.raises(ollama.ResponseError) as raised:
        next(client.chat("m", MESSAGES, stream=True))
    assert {status for status, _ in found} == {raised.value.status_code}
    return raised.value.status_code, [name for _, name in found], raised.value.error


def test_a_key_works_from_when_it_is_added_until_it_is_revoked(team, ann):
    assert team.ask(NOBODY).status_code == 401
    assert team.http.get("/health").status_code == 200
    assert team.http.get("/v1/models", headers={"X-Api-Key": ann.key}).status_code == 200
    with team.waiting(ann) as (running, _):
        ann.run("keys", "revoke")
        assert refusals(team, ann.key) == (
            401,
            ["authentication_error", "invalid_api_key", "authentication_error"],
            "Invalid API Key",
        )
        assert objects(running.getresponse().read().decode())[-1]["error"]["code"] == 401


def test_a_spent_quota_gets_402_until_it_is_raised_or_reset(team, database):
    ann = Person(database, "--quota", 20)
    assert [team.ask(ann, prompt=[5, 6]).status_code for _ in range(3)] == [200, 200, 402]
    assert ann.charged() == (4, 16)
    assert refusals(team, ann.key) == (
        402,
        ["insufficient_quota", "insufficient_quota", "billing_error"],
        "This key's quota of 20 tokens is spent",
    )
    assert team.http.get("/v1/models", headers=ann.headers).status_code == 200
    for change in (["--quota", 21], ["--reset", "--quota", 1]):
        ann.run("keys", "set", *change)
        assert [team.ask(ann).status_code for _ in range(2)] == [200, 402]


def test_too_many_requests_at_once_get_429(team, database):
    ann, bob = (Person(database, "--max_requests", 2) for _ in range(2))
    with team.waiting(ann):
        with team.waiting(ann):
            assert refusals(team, ann.key)[:2] == (
                429,
                ["rate_limit_error", "rate_limit_exceeded", "rate_limit_error"],
            )
            assert {team.ask(ann, route).headers["Retry-After"] for route in ROUTES} == {"1"}
            assert team.ask(bob).status_code == 200
        wait_until(lambda: team.ask(ann).status_code == 200)
        # Whole, refused or many-headed, a request has left its place when its reply arrives.
        for _ in range(5):
            assert team.ask(ann, "/v1/completions", n=4).status_code == 200
            assert team.ask(ann, prompt=[-1]).status_code == 400


def test_many_large_prompts_at_once_stop_at_the_quota(team, database):
    ann = Person(database, "--quota", 1000)
    assert "1000 tokens left" in team.ask(ann, prompt=[[5] * 200] * 10, stream=True).text
    fields = {"prompt": [5] * 200, "n_predict": 50, "stream": True, "seed": UNSCRIPTED}
    with ThreadPoolExecutor(32) as pool:
        futures = [pool.submit(team.ask, ann, **fields) for _ in range(32)]
        jobs = [team.unanswered.get(timeout=PATIENCE_S) for _ in range(4)]  # These may need it all.
        with pytest.raises(queue.Empty):
            team.unanswered.get(timeout=0.5)
        for job in jobs:
            team.emit(job, [*WORDS, END], "stop")
        team.emit(team.unanswered.get(timeout=PATIENCE_S), [*WORDS, END], "stop")
        replies = [future.result() for future in futures]
    # 208 tokens each. None is refused while tokens are left, and none is cut short.
    assert sorted(reply.status_code for reply in replies) == [200] * 5 + [402] * 27
    assert ann.charged() == total(usage_of(reply) for reply in replies if reply.is_success)


def test_long_replies_are_cut_off_past_the_quota(team, database):
    ann = Person(database, "--quota", 100)
    with team.waiting(ann, prompt=[5], n=4) as (connection, first):
        jobs = [first, *(team.unanswered.get(timeout=PATIENCE_S) for _ in range(3))]
        team.emit(first, WORDS[:1])
        response = connection.getresponse()
        events = []
        for job in jobs * 250:  # A token at a time, as an engine sends them.
            events += objects(response.readline().decode() + response.readline().decode())
            if "error" in events[-1]:
                break
            team.emit(job, WORDS[:1])
    assert events[-1]["error"]["code"] == 402
    assert sum(ann.charged()) == len(events) == 100 + OVERDRAFT + 1


def test_servers_on_one_postgresql_share_a_quota_and_outlast_its_restart(new_server, postgresql):
    url = postgresql.new_database()
    one, other = [server.start() for server in [new_server(database=url) for _ in range(2)]]
    ann, bob = Person(url, "--quota", 100), Person(url)
    with ThreadPoolExecutor(16) as pool:
        usages = list(pool.map(lambda server: usage_of(server.ask(bob)), [one, other] * 32))
    assert bob.charged() == total(usages)

    with one.waiting(ann) as (_, job), other.waiting(ann) as (idle, _):
        one.emit(job, WORDS[:1] * 700)
        assert objects(idle.getresponse().read().decode())[-1]["error"]["code"] == 402
    assert other.ask(ann).status_code == 402

    with one.waiting(bob, prompt=[5, 6], stream=False) as (connection, job):
        postgresql.stop()
        try:
            one.emit(job, [END], "stop")
            assert connection.getresponse().status == 503
            assert other.ask(bob).status_code == 503
        finally:
            postgresql.start()
    wait_until(lambda: bob.charged() == total([*usages, (2, 1)]))
    assert other.ask(bob).status_code == 200
    assert PASSWORD not in one.end() + other.end()


def test_a_request_past_its_time_gets_408_and_is_cancelled(new_server, tmp_path):
    url = f"sqlite:///{tmp_path}/team.db"
    ann, server = Person(url), new_server(database=url, request_timeout=3).start()
    with (
        server.waiting(ann, "/v1/chat/completions", stream=False) as (queued, unbegun),
        server.waiting(ann, prompt=[5, 6]) as (stream, begun),
    ):
        server.emit(begun, WORDS[:1])
        response = queued.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (408, "timeout_error")
        first, last = objects(stream.getresponse().read().decode())
        assert (first["tokens"], last["error"]["code"]) == (WORDS[:1], 408)
    assert {server.next_cancel().id for _ in range(2)} == {unbegun.id, begun.id}
    assert ann.charged() == (2, 1)  # Waiting in vain costs nothing.


def test_the_time_limit_needs_no_database(new_server):
    server = new_server(request_timeout=0.1).start()
    assert server.ask(NOBODY, seed=UNSCRIPTED).status_code == 408


def test_a_database_that_will_not_open_stops_the_start(new_server, tmp_path):
    (tmp_path / "notes.txt").write_text(json.dumps(ROUTES))
    answer = new_server(database=str(tmp_path / "notes.txt")).load()
    assert isinstance(answer, Failed)
    assert "notes.txt: file is not a database" in answer.reason
