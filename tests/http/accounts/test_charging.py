"""The ledger against what the replies say, however they end."""

import contextlib
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest

from tests.http.accounts.team import ROUTES, WORDS, Person, connect, objects, run, total, usage_of
from tests.support.scripted_server import END, smollm_tokenizer
from tests.support.waiting import wait_until

WITH_USAGE = {"stream_options": {"include_usage": True}}
REQUESTS = [
    (route, fields | {"stream": stream} | WITH_USAGE)
    for stream in (False, True)
    for route, fields in [
        *((route, {}) for route in ROUTES),
        ("/v1/chat/completions", {"n": 3}),
        ("/v1/completions", {"prompt": ["One", "and two", [5, 6, 7, 8]], "n": 2, "max_tokens": 3}),
        ("/v1/completions", {"stop": smollm_tokenizer().decode(WORDS[2:3])}),
        ("/completion", {"prompt": ["One", "and two"]}),
        ("/completion", {"n_predict": 0}),
        ("/api/generate", {"raw": False}),
    ]
]


def test_with_32_clients_the_ledger_equals_the_replies(team, database):
    people = [Person(database, "--quota", "1M") for _ in range(4)]

    def client(number):
        requests = random.Random(number).sample(REQUESTS, 8) + REQUESTS[number::32]
        person = people[number % 4]
        return total(usage_of(team.ask(person, route, **fields)) for route, fields in requests)

    with ThreadPoolExecutor(32) as pool:
        usages = list(pool.map(client, range(32)))
    for index, person in enumerate(people):
        num_prompt, num_completion = total(usages[index::4])
        assert person.charged() == (num_prompt, num_completion)
        assert json.loads(person.run("usage", "--json")) == [
            {
                "key": person.name,
                "model": "smol",
                "requests": len(person.dialogs()),
                "prompt_tokens": num_prompt,
                "completion_tokens": num_completion,
                "total_tokens": num_prompt + num_completion,
            }
        ]


def test_after_kill_9_every_whole_reply_has_been_charged(new_server, empty):
    server, answered, enough = new_server(database=empty), {}, threading.Event()
    ann = Person(empty)  # while the server is making the tables too
    server.start()
    lengths = itertools.count(1)  # A prompt's length tells its row.

    def client(is_streamed):
        with contextlib.suppress(httpx.TransportError):
            while (length := next(lengths)) < 240:
                body = {"prompt": [5] * length, "stream": is_streamed}
                with server.http.stream("POST", "/completion", json=body, headers=ann.headers) as r:
                    for line in r.iter_lines():  # The last event is enough, without the body's end.
                        if '"stop":true' in line:
                            answered[length] = objects(line)[0]["tokens_predicted"]
                            if len(answered) >= 100:
                                server.process.kill()
                                enough.set()

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(client, [False, True] * 16))
    assert enough.is_set()
    server.process.wait()
    with connect(empty) as connection:
        rows = connection.execute("SELECT prompt_tokens, completion_tokens FROM charges").fetchall()
    assert set(answered.items()) <= set(rows)
    assert json.loads(ann.run("usage", "--json"))[0]["total_tokens"] >= sum(map(sum, rows))
    ann.charged()


@pytest.mark.parametrize("route", ["/completion", "/v1/chat/completions"])
def test_a_dropped_stream_is_charged_for_what_it_got(team, ann, route):
    with team.waiting(ann, route) as (_, job):
        team.emit(job, WORDS[:3])
        wait_until(lambda: ann.charged() == (len(job.prompt), 3))  # while it runs
    wait_until(ann.dialogs)
    assert ann.dialogs()[0]["replies"] == [smollm_tokenizer().decode(WORDS[:3])]
    assert ann.charged() == (len(job.prompt), 3)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_before_the_first_token_costs_the_prompt(team, ann, stream):
    with team.waiting(ann, prompt=[5] * 50, stream=stream):
        pass
    wait_until(lambda: ann.charged() == (50, 0))


def test_a_failed_reply_is_charged_and_a_refused_request_is_not(team, ann):
    assert team.ask(ann, prompt=[5] * 300).status_code == 400
    assert team.ask(ann, prompt=[[5, 6], [-1]]).status_code == 400
    assert team.ask(ann, "/tokenize", content="Hi").status_code == 200
    with team.waiting(ann, prompt=[5, 6], stream=False) as (connection, job):
        team.emit(job, WORDS[:4])
        team.emit(job, [], "error", error="a rank died")
        assert connection.getresponse().status == 500
    assert ann.charged() == (2, 4)


def test_an_api_key_works_beside_personal_ones_and_is_counted_apart(team, database):
    since = datetime.now(UTC).isoformat()
    admin = SimpleNamespace(headers={"X-Api-Key": "admin", "Authorization": "Bearer undefined"})
    usage = usage_of(team.ask(admin))
    (row,) = json.loads(run("usage", "--json", "--since", since, "--database", database))
    assert (row["key"], row["prompt_tokens"], row["completion_tokens"]) == (None, *usage)


def test_a_dialog_comes_back_as_it_was_said(team, ann):
    messages = [{"role": "user", "content": "nul \0, half \ud83d, line \u2028, 100% ü 🦙"}]
    said = "a\0b ü"
    started_at = datetime.now(UTC)
    with team.waiting(ann, "/v1/chat/completions", messages=messages) as (connection, job):
        team.emit(job, [*smollm_tokenizer().encode(said).ids, END], "stop")
        assert connection.getresponse().read().endswith(b"[DONE]\n\n")
    (dialog,) = ann.dialogs()
    assert dialog["request"]["messages"][0]["content"] == messages[0]["content"].replace(
        "\ud83d", "\ufffd"
    )
    assert dialog["replies"] == [said]
    assert (dialog["key"], dialog["model"]) == (ann.name, "smol")
    assert dialog["route"] == "/v1/chat/completions"
    assert started_at <= datetime.fromisoformat(dialog["time"]) <= datetime.now(UTC)
    assert ann.run("dialogs", "--until", started_at.isoformat()) == ""


def test_a_locked_database_gives_503_and_gets_its_charges_later(new_server, empty):
    is_sqlite = empty.startswith("sqlite")
    impatient = "?timeout=0.1" if is_sqlite else "?options=-c%20lock_timeout%3D100"
    server, ann = new_server(database=empty + impatient).start(), Person(empty)
    with connect(empty) as connection, server.waiting(ann, prompt=[5, 6]) as (stream, job):
        connection.execute("BEGIN IMMEDIATE" if is_sqlite else "BEGIN; LOCK charges")
        server.emit(job, [WORDS[0], END], "stop")
        assert objects(stream.getresponse().read().decode())[-1]["error"]["code"] == 503
        refusal = server.ask(ann, stream=True)
        assert refusal.status_code == 503
        assert "database" in refusal.json()["error"]["message"]
        connection.execute("ROLLBACK")
    wait_until(lambda: ann.charged() == (2, 2))
    wait_until(lambda: server.ask(ann).status_code == 200)
    assert ann.dialogs() == []  # Nobody has asked for them.
    assert f"2 prompt and 2 completion tokens of smol for {ann.name}" in server.end()
