"""The log gives the cause of an error, and none of the text that the reply quotes."""

import json
import logging

import pytest

from llama_serve.api.http.errors import cause_of
from llama_serve.config.settings import Settings
from llama_serve.errors import InputError
from tests.fuzz.bodies import BODIES, USER

MARK = "zqzq"  # It could pass for a field's name, or a word of a message.
CHAT = "/v1/chat/completions"


@pytest.fixture
def facts_of(rig, monkeypatch, caplog):
    """Sends a request, and returns the response and the facts of its line in the log."""
    monkeypatch.setitem(rig.app.extensions, "settings", Settings())
    caplog.set_level(logging.INFO, "llama_serve")

    def send(path, **request):
        caplog.clear()
        response = rig.send(path, **request)
        lines = [record.facts for record in caplog.records if hasattr(record, "facts")]
        is_unlogged = (path, response.status_code) == ("/page/markdown", 200)
        assert len(lines) == (0 if is_unlogged else 1)
        facts = lines[0] if lines else {}
        assert "zq" not in caplog.text + json.dumps(facts)
        return response, facts

    return send


def marked(value):
    """Copies of `value` that each have the mark in one place: as a value, or as a key."""
    yield MARK
    if isinstance(value, dict):
        yield value | {MARK: MARK}
        for key, item in value.items():
            yield from (value | {key: each} for each in marked(item))
    elif isinstance(value, list) and value:
        yield from ([*value[:-1], each] for each in marked(value[-1]))


def test_a_mark_anywhere_in_a_body_stays_out_of_the_log(facts_of):
    one_path_each = {json.dumps(body): path for path in BODIES for body in BODIES[path]}
    num_quoted = 0
    for text, path in one_path_each.items():
        model = "embedding" if "embed" in path else "rerank" if "rerank" in path else "hermes"
        for body in marked({"model": model} | json.loads(text)):
            response, facts = facts_of(path, json=body)
            if response.status_code >= 400:
                assert facts["error"].strip("."), response.text
                num_quoted += MARK in response.text
    assert num_quoted > 50


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"seed": MARK}, "seed: Expected `int`, got `str`"),
        ({"messages": None}, "Object missing required field `messages`"),
        ({"messages": [USER, {"role": 5}]}, "messages[1].role: Expected `str`, got `int`"),
        ({"model": MARK}, "model ... not found; name one of: ..."),
        (
            {"grammar": f"root ::= {MARK}"},
            "grammar: it is not valid GBNF: the rule ... is not defined",
        ),
        ({"n": 0}, "n: Expected `int` >= 1"),
        ({"mirostat": 2}, "mirostat: this route does not support it; leave it out"),
        ({"logit_bias": [[123456, 1]]}, "logit_bias: token id ... is not in the vocabulary of ..."),
    ],
    ids=str,
)
def test_the_cause_names_the_field(facts_of, fields, cause):
    _, facts = facts_of(CHAT, json={"model": "hermes", "messages": [USER]} | fields)
    assert facts["error"] == cause


def test_broken_json_and_headers_are_not_quoted(facts_of):
    assert facts_of(CHAT, data=f'{{"a": {MARK}')[1]["error"] == "the body is not valid JSON: ..."
    for name in ("Origin", "Host", "Content-Encoding"):
        response, facts = facts_of(CHAT, json={}, headers={name: MARK})
        assert response.status_code in (403, 415)
        assert facts["error"].strip(".")


@pytest.mark.parametrize(
    "message",
    [
        f"{MARK}: x",
        f"messages.{MARK}: x",
        f"messages[0].{MARK}, seed: x",
        f"Object missing required field `{MARK}`",
        f"Expected `{MARK}`, got `{MARK}`",
        f"'{MARK} Expected `int` >= 4111111111111111'",
    ],
)
def test_text_that_poses_as_a_field_or_a_type_is_hidden(message):
    assert cause_of(InputError(message)) == "..."
