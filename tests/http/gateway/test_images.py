"""Images through a gateway: passed on as they came, and kept out of text and the dialog log."""

import base64
import hashlib
import json
import random

import pytest

from llama_serve.accounts import reports
from llama_serve.api.core.catalog import Catalog
from llama_serve.api.gateway.registration import Heartbeat, Members, Offer
from llama_serve.api.gateway.request import TOKENS_PER_IMAGE
from llama_serve.config.settings import Settings
from tests.http.gateway.test_members import register
from tests.support.waiting import wait_until

FILE = random.Random(0).randbytes(30_001)
BASE64 = base64.b64encode(FILE).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
NAME = f"[image sha256:{hashlib.sha256(FILE).hexdigest()}]"
ANY_REPLY = {"choices": [], "content": [], "output": [], "done": True}


def turn(*parts):
    return [{"role": "user", "content": [*parts]}]


def chat(url):
    return {"messages": turn({"type": "image_url", "image_url": {"url": url}})}


def bodies(data, url):
    """A route and a body for each place that holds an image."""
    block = {"type": "image", "source": {"type": "base64", "data": data}}
    part, prompt = {"type": "input_image", "image_url": url}, {"multimodal_data": [data]}
    screenshot = {"type": "computer_screenshot", "image_url": url}
    return [
        ("/v1/chat/completions", chat(url)),
        ("/v1/chat/completions", {"messages": turn({"type": "image_url", "image_url": url})}),
        ("/v1/messages", {"messages": turn(block)}),
        ("/v1/messages", {"messages": turn({"type": "image", "source": {"url": url}})}),
        ("/v1/messages", {"messages": turn({"type": "tool_result", "content": [block]})}),
        ("/v1/responses", {"input": turn(part)}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [part]}]}),
        ("/v1/responses", {"input": [{"type": "computer_call_output", "output": screenshot}]}),
        ("/api/chat", {"messages": [{"role": "tool", "images": [data]}]}),
        ("/api/generate", {"prompt": "Hi", "images": [data]}),
        ("/completion", {"prompt": {"prompt_string": "<__media__>"} | prompt}),
        ("/v1/completions", {"prompt": [{"prompt_string": "<__media__>"} | prompt]}),
    ]


def logged(person):
    return [dialog["request"] for dialog in person._report(reports.logged_dialogs)]


@pytest.mark.parametrize("index", range(len(bodies("", ""))))
def test_an_image_is_passed_on_counted_as_one_and_logged_by_its_digest(new_person, other, index):
    person, fields = new_person(quota=2 * TOKENS_PER_IMAGE), {"model": "seeing", "stream": False}
    route, body = bodies(BASE64, DATA_URL)[index]
    other.answer = lambda call: call.reply(ANY_REPLY)
    assert person.post(route, json=body | fields).status_code == 200
    assert other.calls[0].body.items() >= body.items()
    assert TOKENS_PER_IMAGE <= person.charged()[0] < TOKENS_PER_IMAGE + 10
    assert logged(person) == [bodies(NAME, NAME)[index][1] | fields]


def test_the_log_names_a_file_however_it_is_spelled_and_never_a_url(person, foreign):
    spellings = [base64.encodebytes(FILE).decode(), base64.urlsafe_b64encode(FILE).decode()]
    unknown = ["https://example.com/a,b.png?key=1", "data:image/png,%89PNG", "AAAAA", "é"]
    body = {"model": "foreign", "images": [*spellings, DATA_URL.rstrip("="), *unknown]}
    call = {"type": "tool_use", "input": {"images": ["a word"]}}
    body["messages"] = turn(call)
    person.post("/v1/chat/completions", json=body).raise_for_status()
    assert logged(person) == [body | {"images": [NAME] * 3 + ["[image]"] * 4}]
    assert foreign.calls[0].body == body


def test_a_large_body_is_passed_on_whole(person, foreign):
    images = [f"{number:04}" + BASE64 * 20 for number in range(22)]
    body = {"model": "foreign", "messages": [{"content": "é", "images": images}], "x": float("inf")}
    assert person.post("/v1/chat/completions", content=json.dumps(body)).status_code == 200
    assert foreign.calls[0].body == body


def test_an_image_is_not_lost_in_translation(person, foreign):
    prompt = {"prompt_string": "<__media__>", "multimodal_data": [BASE64]}
    response = person.post("/completion", json={"model": "foreign", "prompt": prompt})
    assert response.status_code == 400 and "take no images" in response.text
    assert person.charged() == (0, 0)


def test_images_go_to_a_member_that_sees(gateway, person, foreign, other):
    def ask():
        body = {"model": "seer"} | chat(DATA_URL)
        person.post("/v1/chat/completions", json=body).raise_for_status()

    register(gateway, foreign.url, {"name": "seer"})  # as a member of an earlier version
    ask()
    register(gateway, other.url, {"name": "seer", "sees_images": True})
    wait_until(lambda: ask() or other.calls)  # It is up once it has been probed.
    foreign.calls.clear()
    for _ in range(3):
        ask()
    assert not foreign.calls
    for member in foreign, other:
        register(gateway, member.url)


def test_a_model_sees_while_its_members_heartbeat_says_so(foreign):
    members = Members(catalog := Catalog(True), Settings())
    for sees in (False, True, False):
        offers = (Offer("seer", sees_images=sees),)
        members.take_heartbeat(foreign.url, Heartbeat(models=offers, port=1))
        assert catalog.get("seer").sees_images == sees
    members.take_heartbeat(foreign.url, Heartbeat(models=(), port=1))
