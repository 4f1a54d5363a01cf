"""Cancelling a relayed request, and models that come and go, on a gateway in this process."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import flask
import pytest

from llama_serve.api.app import ApiServer
from llama_serve.api.core.catalog import Catalog, Model
from llama_serve.api.gateway import close_remote_models, registration, remote_model
from llama_serve.api.gateway.registration import Heartbeat, Members, Offer
from llama_serve.api.http.errors import ApiError
from llama_serve.config.settings import Settings
from tests.http.gateway.servers import Call
from tests.http.gateway.test_endings import error_of
from tests.http.gateway.test_faulty_upstreams import COMMENT, pinging
from tests.http.gateway.test_ours import BODIES, TOKENS, every_route
from tests.support.waiting import PATIENCE_S, wait_until

CANCELLED = ApiError(409, "An admin has cancelled the request")


@pytest.fixture
def relay():
    """Begins a request to one upstream. Gives its model, its meter and its future response."""
    api, contexts = ApiServer(Settings(quiet=True)), queue.Queue()
    api.is_loading = False

    def begin(url, route, fields=None, **settings):
        model = remote_model(Settings(alias="smol", upstreams=(url,), **settings))
        api.catalog.add(model)
        body = BODIES[route] | (fields or {})
        result = threads.submit(api.app.test_client().post, route, json=body, buffered=True)
        context = contexts.get(timeout=PATIENCE_S)
        wait_until(lambda: "meter" in context)
        return SimpleNamespace(model=model, meter=context.meter, response=result.result)

    def keep_context(_):
        contexts.put(flask.g._get_current_object())

    with ThreadPoolExecutor() as threads, flask.request_started.connected_to(keep_context, api.app):
        yield begin
        close_remote_models()
        for model in api.catalog.models:
            model.retire()


@pytest.mark.parametrize("answer", [Call.fall_silent, pinging(COMMENT)], ids=["silence", "pings"])
def test_a_cancel_before_the_first_byte_gives_its_status(relay, foreign, answer):
    foreign.answer = answer
    request = relay(foreign.url, "/v1/messages", {"stream": True}, upstream_timeout=20)
    wait_until(lambda: foreign.calls)
    request.meter.cancel(CANCELLED)
    response = request.response()
    assert (response.status_code, response.json["type"]) == (409, "error")


def test_a_cancel_ends_a_request_that_the_upstream_does_not_read(relay, foreign, monkeypatch):
    is_stuck, is_over = threading.Event(), threading.Event()
    monkeypatch.setattr(Call, "do_POST", lambda call: (is_stuck.set(), is_over.wait(PATIENCE_S)))
    request = relay(foreign.url, "/completion", {"prompt": "x" * 15_000_000})
    is_stuck.wait(PATIENCE_S)
    request.meter.cancel(CANCELLED)
    assert request.response().status_code == 409
    is_over.set()


@every_route
def test_a_cancel_in_mid_stream_gives_the_dialects_error(relay, ours, route):
    ours.script = TOKENS  # and no end
    request = relay(ours.url, route, {"stream": True}, upstream_api_key="inner")
    job = ours.next_job()
    wait_until(lambda: request.meter.num_completion_tokens == len(TOKENS))
    request.meter.cancel(CANCELLED)
    assert error_of(request.response()) == str(CANCELLED)
    assert request.meter.num_prompt_tokens == len(job.prompt)
    assert ours.next_cancel().id == job.id


def test_a_cancelled_whole_request_is_charged_what_the_upstream_has_made(relay, ours, monkeypatch):
    monkeypatch.setattr("llama_serve.api.gateway.relay.ASK_EVERY_S", PATIENCE_S)
    monkeypatch.setattr("secrets.token_hex", lambda num_bytes: "a" * 2 * num_bytes)
    ours.script = TOKENS
    request = relay(ours.url, "/completion", upstream_api_key="inner")
    counts = len(ours.next_job().prompt), len(TOKENS)
    (upstream,) = request.model.pool.upstreams
    wait_until(lambda: upstream.ask_counts("a" * 32) == counts)
    request.meter.cancel(CANCELLED)
    assert request.response().status_code == 409
    assert (request.meter.num_prompt_tokens, request.meter.num_completion_tokens) == counts


def test_a_retired_model_stops_probing_and_finishes_its_requests(relay, foreign):
    may_answer, before = threading.Event(), set(threading.enumerate())
    foreign.answer = lambda call: (may_answer.wait(PATIENCE_S), call.as_openai())
    request = relay(foreign.url, "/v1/completions")
    wait_until(lambda: foreign.calls)
    (probe,) = (each for each in set(threading.enumerate()) - before if each.name == "probe")
    request.model.retire()
    wait_until(lambda: not probe.is_alive())
    may_answer.set()
    assert request.response().json["choices"][0]["text"] == "One two three"


@pytest.fixture
def members(foreign):
    """A gateway's catalog, and a function that gives the gateway one member's heartbeat."""
    catalog = Catalog()
    members = Members(catalog, Settings())

    def beat(*offers):
        heartbeat = Heartbeat(models=offers, port=1, lease_s=PATIENCE_S)
        return members.take_heartbeat(foreign.url, heartbeat)

    yield catalog, beat
    beat()


def test_a_members_models_come_and_go_without_disturbing_its_others(members):
    catalog, beat = members
    beat(Offer("stays"), Offer("goes"))
    (upstream,) = catalog.get("stays").pool.upstreams
    for max_seq_len in (512, None):  # It is loaded, and unloaded again.
        beat(Offer("stays", max_seq_len=max_seq_len), Offer("comes"))
        assert {model.name for model in catalog.models} == {"stays", "comes"}
        assert catalog.get("stays").max_seq_len == 512
        assert catalog.get("stays").pool.upstreams == (upstream,)


def test_a_member_joins_the_model_that_a_reload_has_put_in_place(members, nowhere):
    catalog, beat = members
    beat(Offer("big"))
    catalog.get("big").retire()
    catalog.remove("big")
    catalog.add(configured := remote_model(Settings(alias="big", upstreams=(nowhere,))))
    beat(Offer("big"))
    configured.retire()
    assert catalog.get("big") is configured and len(configured.pool.upstreams) == 2


def test_a_member_cannot_take_the_names_of_a_model_that_is_not_loaded(members):
    catalog, beat = members
    catalog.add(Model(name="idle", role="chat", settings=Settings(aliases=("gpt-4o",))))
    assert len(beat(Offer("idle"), Offer("gpt-4o")).refusals) == 2


def test_each_heartbeat_offers_the_catalog_as_it_is(foreign, monkeypatch):
    def send(gateway, headers, heartbeat, host):
        offered.append([offer.name for offer in heartbeat.models])
        if len(offered) == 2:
            raise SystemExit  # which ends the thread
        catalog.remove("old")
        catalog.add(Model(name="new", role="chat", settings=Settings()))
        return ""

    catalog, offered = Catalog(), []
    catalog.add(Model(name="old", role="chat", settings=Settings()))
    monkeypatch.setattr(registration, "_beat", send)
    monkeypatch.setattr(registration, "HEARTBEAT_EVERY_S", 0)
    monkeypatch.setattr(threading, "excepthook", lambda ending: ended.put(ending.exc_type))
    ended = queue.Queue()
    registration.register_with_gateway(Settings(register=foreign.url), catalog, 1)
    assert ended.get(timeout=PATIENCE_S) is SystemExit
    assert offered == [["old"], ["new"]]
