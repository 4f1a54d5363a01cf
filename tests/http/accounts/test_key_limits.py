"""Weights, expiry, models, access, rates and renewing quotas, on a running server."""

import math
import time
from datetime import UTC, datetime, timedelta

import flask
import pytest

from llama_serve.api.core.caller import Caller
from llama_serve.api.core.charging import Billing
from llama_serve.api.http.errors import ApiError
from tests.http.accounts.team import ROUTES, Person, objects
from tests.support.waiting import wait_until

PAST = "2020-02-01 00:00:00"


def message_of(response):
    return response.status_code, response.json()["error"]["message"]


def test_a_weight_reaches_the_engine_and_may_change(team, database):
    ann = Person(database, "--weight", 2.5)
    with team.waiting(ann) as (_, job):
        assert job.weight == 2.5
    ann.run("keys", "set", "--weight", 1)
    with team.waiting(ann) as (_, job):
        assert job.weight == 1


def test_a_key_for_metrics_reads_nothing_else(team, database):
    ann = Person(database, "--access", "metrics")
    assert team.http.get("/metrics", headers=ann.headers).status_code == 200
    assert team.ask(ann).status_code == 403


def test_a_key_may_use_only_its_models(team, database):
    ann = Person(database, "--models", "other")
    assert team.ask(ann).status_code == 403
    ann.run("keys", "set", "--models", "other,sm*")
    assert team.ask(ann).status_code == 200


def test_an_expired_key_is_told_so_and_can_be_revived(team, database):
    ann = Person(database, "--expires", "1h")
    with team.waiting(ann) as (running, _):
        ann.set_time("expires_at", PAST)
        assert objects(running.getresponse().read().decode())[-1]["error"]["code"] == 401
    told = 401, f"The key of {ann.name} expired at 2020-02-01T00:00Z"
    assert message_of(team.ask(ann)) == told
    assert message_of(team.http.get("/v1/models", headers=ann.headers)) == told
    ann.run("keys", "set", "--expires", "never")
    assert team.ask(ann).status_code == 200


def test_past_its_requests_a_minute_a_key_is_told_how_long_to_wait(team, database):
    ann, bob = (Person(database, "--requests_per_minute", 2) for _ in range(2))
    began = time.monotonic()
    assert team.ask(ann, "/tokenize", content="free").status_code == 200
    assert team.ask(ann, "/v1/completions", n=4).status_code == 200
    assert team.ask(ann).status_code == 200
    for route in ROUTES:
        refusal = team.ask(ann, route)
        assert refusal.status_code == 429
        assert "requests a minute: this key may have 2" in refusal.text
        # The first request came after `began`, so it has at least the rest of its minute left.
        earliest = math.floor(60 - (time.monotonic() - began))
        assert earliest <= int(refusal.headers["Retry-After"]) <= 60
    assert team.ask(bob).status_code == 200
    ann.run("keys", "set", "--requests_per_minute", 3)  # The refused ones have not counted.
    assert [team.ask(ann).status_code for _ in range(2)] == [200, 429]
    ann.run("keys", "set", "--requests_per_minute", "unlimited")
    assert team.ask(ann).status_code == 200


def test_tokens_a_minute_refuse_the_next_request_and_cut_none_short(team, database):
    ann = Person(database, "--tokens_per_minute", 11)
    replies = [team.ask(ann, prompt=[5, 6]) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert "tokens a minute: this key may have 11" in replies[-1].text
    assert ann.charged() == (4, 16)


@pytest.mark.parametrize("period", ["day", "month"])
def test_a_spent_quota_says_when_it_renews_and_then_does(team, database, period):
    ann = Person(database, "--quota", 10, "--renews", period)
    assert team.ask(ann, prompt=[5, 6]).status_code == 200
    # A period that lies ahead cannot end in the middle of this test.
    ann.set_time("period_start", "2999-02-01 00:00:00")
    renews_on = {"day": "2999-02-02", "month": "2999-03-01"}[period]
    spent = f"This key's quota of 10 tokens is spent; it renews at {renews_on}T00:00Z"
    assert message_of(team.ask(ann)) == (402, spent)
    assert team.ask(ann, "/tokenize", content="free").status_code == 200

    ann.set_time("period_start", PAST)
    assert ann.listed()["used"] == 0
    assert team.ask(ann, prompt=[5, 6, 7]).status_code == 200
    assert ann.column("used") == 11
    assert datetime.fromisoformat(ann.listed()["renews_at"]) > datetime.now(UTC)


def test_a_new_period_counts_its_own_charges_and_an_unchanged_one_keeps_a_reset(ann):
    now = datetime.now(UTC)
    ann.charge(100, now - timedelta(days=40))
    ann.charge(7, now + timedelta(minutes=5))  # in this period, even if midnight is near
    for flags, used in [
        ("--weight 2", 107),
        ("--renews month", 7),
        ("--renews never", 7),
        ("--renews day --reset", 0),
        ("--renews day", 0),
    ]:
        ann.run("keys", "set", *flags.split())
        assert ann.listed()["used"] == used, flags


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/team.db"


def test_the_caller_has_the_keys_limits(url):
    ann = Person(url, "--weight", 3, "--models", "chat, qwen*", "--access", "metrics")
    billing = Billing(url, logs_dialogs=False)
    digest = billing.identify(ann.key.encode())
    assert billing.describe(digest) == Caller(
        owner=digest, name=ann.name, weight=3, access="metrics", models=("chat", "qwen*")
    )
    ann.run("keys", "set", "--weight", 1, "--models", "all", "--access", "models")
    billing.identify(ann.key.encode())
    assert billing.describe(digest) == Caller(owner=digest, name=ann.name)


def test_a_spent_key_may_not_load_a_model_but_may_use_free_routes(url):
    ann, billing = Person(url, "--quota", 0), Billing(url, logs_dialogs=False)
    with flask.Flask(__name__).test_request_context():
        digest = billing.identify(ann.key.encode())
        meter = billing.meter(digest, billing.describe(digest), b"", None)
        with pytest.raises(ApiError, match="quota of 0 tokens is spent"):
            meter.check()
        flask.g.model = object()
        meter.check()
        meter.is_waiting_for_model = True
        with pytest.raises(ApiError, match="quota of 0 tokens is spent"):
            meter.check()


def test_a_request_that_is_refused_for_its_second_prompt_uses_none_of_the_rate(team, database):
    ann = Person(database, "--requests_per_minute", 1, "--quota", 20)
    refusal = team.ask(ann, "/v1/completions", prompt=["Hi", *["word " * 200] * 2])
    assert refusal.status_code == 402
    wait_until(lambda: team.ask(ann).status_code == 200)


def test_a_time_zones_plus_need_not_be_escaped_in_a_query(team, database):
    reply = team.http.get(
        "/v1/usage?since=2027-01-31T09:00+01:00", headers=Person(database).headers
    )
    assert reply.json()["since"].startswith("2027-01-31T08:00")
