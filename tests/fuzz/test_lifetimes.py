"""A body may take 160 MiB, so it must go when its request ends, with no garbage collection."""

import gc
import weakref

import flask
import pytest

from llama_serve.text.chat.messages import Message
from llama_serve.text.load import read_model_text
from tests.fuzz.bodies import USER
from tests.support.text_folders import smollm_folder

ODD = {"role": "user", "content": [{"type": "odd"}]}


@pytest.fixture(autouse=True)
def _no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/api/chat"])
@pytest.mark.parametrize(("messages", "status"), [([USER], 200), ([ODD], 400), (7, 400)])
def test_nothing_keeps_a_finished_request(rig, route, messages, status):
    holders = []

    def note(_):
        holders.append(weakref.ref(flask.request._get_current_object()))

    with flask.request_started.connected_to(note):
        assert rig.send(route, json={"messages": messages, "max_tokens": 9}).status_code == status
    assert holders[0]() is None


def test_a_template_that_refuses_a_first_form_keeps_nothing():
    template = "{{ raise_exception('no') if messages[0].role == 'system' else messages }}"
    prompts = read_model_text(smollm_folder(), chat_template=template).prompts

    def render():
        messages = [Message("system", "Be brief."), Message("user", "Hi")]
        assert "Be brief." in prompts.render(messages)
        return weakref.ref(messages[0])

    render()  # The first use probes the template.
    assert render()() is None
