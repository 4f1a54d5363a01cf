"""Listing the requests under way, and cancelling one."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from llama_serve.api.admin.requests import state_of
from llama_serve.api.app import ApiServer
from llama_serve.api.core.caller import Caller
from llama_serve.api.core.catalog import Model
from llama_serve.api.core.meter import Meter
from llama_serve.config.settings import Settings
from tests.http.accounts.team import WORDS, objects
from tests.http.admin.office import ADMIN, USER
from tests.support.scripted_server import END, MESSAGES
from tests.support.waiting import PATIENCE_S

PROMPT = [*range(100, 140)]
CANCELLED = "An admin cancelled the request"


def test_the_state_and_counts_follow_the_engine(office):
    ann = office.new_person()
    ann.headers["X-Request-Id"] = "mine"
    with office.waiting(ann, model="smol", prompt=PROMPT) as (connection, job):
        assert job.reports_progress
        listed = office.await_request(state="queued", processed_tokens=0)
        assert listed.pop("age_s") >= listed.pop("queue_s") >= 0
        request_id = listed.pop("id")
        assert listed == {
            "client_id": "mine",
            "key": ann.name,
            "address": "127.0.0.1",
            "route": "/completion",
            "model": "smol",
            "state": "queued",
            "replies": 1,
            "prompt_tokens": 40,
            "processed_tokens": 0,
            "completion_tokens": 0,
        }
        office.emit(job, [], num_processed=16)
        queue_s = office.await_request(state="prefill", processed_tokens=16)["queue_s"]
        office.emit(job, WORDS[:2])
        office.await_request(state="decoding", processed_tokens=40, completion_tokens=2)
        office.emit(job, [])  # preempted
        office.await_request(state="queued", completion_tokens=2)
        office.emit(job, [], num_processed=41)
        office.await_request(state="prefill", processed_tokens=40, queue_s=queue_s)
        office.emit(job, [END], "stop")
        response = connection.getresponse()
        events = objects(response.read().decode())
    assert response.headers["X-Request-Id"] == request_id
    assert events[-1]["tokens_predicted"] == 3
    assert not any("prompt_progress" in event for event in events)


def test_choices_count_their_prompt_once_and_the_furthest_gives_the_state(office):
    with office.waiting(USER, model="smol", prompt=PROMPT, n=2) as (_, first):
        office.emit(office.unanswered.get(timeout=PATIENCE_S), [END], "stop")
        office.await_request(state="queued", replies=2, prompt_tokens=40, completion_tokens=1)
        office.emit(first, WORDS[:1])
        office.await_request(state="decoding", prompt_tokens=40, completion_tokens=2)


def test_the_states_of_a_request_that_has_no_jobs():
    api, meter = ApiServer(Settings()), Meter(Caller())
    api.catalog.add(Model(name="mini", role="embedding", settings=Settings()))
    with api.app.app_context():
        assert state_of(meter) == "preparing"
        meter.model_name = "mini"
        assert state_of(meter) == "encoding"
        meter.is_waiting_for_model = True
        assert state_of(meter) == "loading"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "route", ["/completion", "/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"]
)
def test_a_cancelled_request_gets_its_dialects_error_and_pays_for_what_it_had(
    office, route, stream
):
    ann, office.script = office.new_person(), []
    with ThreadPoolExecutor() as pool:
        while not office.jobs.empty():
            office.next_job()
        pending = pool.submit(office.ask, ann, route, stream=stream)
        office.emit(job := office.next_job(), WORDS[:3])
        office.script = [*WORDS, END]
        request_id = office.await_request(completion_tokens=3)["id"]
        assert office.cancel(request_id).json() == {"success": True}
        response = pending.result()
    assert response.status_code == (200 if stream else 410)
    last = objects(response.text)[-1]
    error = last.get("response", last)["error"]
    assert (error if route == "/api/chat" else error["message"]) == CANCELLED
    assert (last.get("type") == "error") == (route == "/v1/messages")
    assert ann.charged() == (len(job.prompt), 3)
    while office.next_cancel().id != job.id:
        pass
    line = office.line_of(request_id)
    assert (line["final_status"], line["error"]) == (410, CANCELLED)


@pytest.mark.parametrize("num_processed", [0, 16])
def test_before_its_first_token_it_pays_for_the_prefill_so_far(office, num_processed):
    ann = office.new_person()
    with office.waiting(ann, model="smol", prompt=PROMPT, stream=False) as (connection, job):
        office.emit(job, [], num_processed=num_processed)
        office.cancel(office.await_request(processed_tokens=num_processed)["id"])
        assert connection.getresponse().status == 410
    assert ann.charged() == (num_processed, 0)


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_the_sdks_do_not_send_it_again(office, sdk):
    kind, path = (openai.OpenAI, "/v1") if sdk is openai else (anthropic.Anthropic, "")
    client = kind(base_url=office.url + path, api_key=USER.key, timeout=PATIENCE_S)
    create = client.chat.completions.create if sdk is openai else client.messages.create
    office.script = []
    with client, ThreadPoolExecutor() as pool:
        pending = pool.submit(create, model="smol", messages=MESSAGES, max_tokens=9)
        request_id = office.await_request(state="queued")["id"]
        office.script = [*WORDS, END]  # A second try would succeed.
        office.cancel(request_id)
        with pytest.raises(sdk.APIStatusError, match=CANCELLED):
            pending.result()


def test_without_the_admin_key_or_the_id_nothing_is_cancelled(office):
    ann = office.new_person()
    with office.waiting(ann, model="smol", stream=False) as (connection, job):
        request_id = office.await_request(state="queued")["id"]
        assert office.http.post(f"/admin/requests/{request_id}/cancel").status_code == 401
        assert [office.cancel(request_id, each).status_code for each in (ann, USER)] == [403, 403]
        assert office.cancel("0" * 12).status_code == 404
        office.await_request(state="queued")
        office.emit(job, [END], "stop")
        assert connection.getresponse().status == 200
    office.await_idle()
    assert office.cancel(request_id).status_code == 404


def test_a_relayed_request_is_listed_and_cancelled(office, monkeypatch):
    def answer(call):
        call.open_stream()
        call.chunk("One")
        call.fall_silent()

    monkeypatch.setattr(office.upstream, "answer", answer)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(office.ask, ADMIN, "/v1/completions", model="far", stream=True)
        listed = office.await_request(model="far", state="relayed", completion_tokens=1)
        office.cancel(listed["id"])
        response = pending.result()
    assert response.headers["X-Request-Id"] == listed["id"]
    assert objects(response.text)[-1]["error"]["message"] == CANCELLED
    assert office.upstream.hang_ups.get(timeout=PATIENCE_S) == "/v1/completions"
    assert "Hi there" not in json.dumps(listed)
