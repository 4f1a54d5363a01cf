"""Wide schemas and long lists of tools are served or refused at once, with no work done twice."""

import json
from dataclasses import replace

import pytest

from llama_serve.engine.sampling.grammar import Matcher
from llama_serve.engine.sampling.masks import compute_masks
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Tool
from llama_serve.text.grammar import validate
from llama_serve.text.grammar.compile import from_json_schema
from llama_serve.text.grammar.loosen import enforceable_part
from llama_serve.text.tools.grammar import reply_grammar
from llama_serve.text.tools.hermes import HERMES
from llama_serve.text.tools.parser import ReplyForm
from llama_serve.text.tools.schemas import enforceable_schema
from tests.unit.text.test_gbnf import BYTES
from tests.unit.text.test_tools import Model
from tests.unit.text.tool_models import write_family


def wide_schema(num_members):
    members = {f"p{index}": {"type": "integer"} for index in range(num_members)}
    return {"type": "object", "properties": members}


def find_error(grammar, reply):
    """Follow a reply as the engine does, with a mask before each token."""
    matcher = Matcher(BYTES, grammar)
    for token in [*reply.encode(), BYTES.eos_token]:
        compute_masks([matcher.allowed([])])
        matcher.accept(token)
    return matcher.error


def test_a_thousand_optional_properties_are_served():
    grammar = from_json_schema(wide_schema(1000), "f")
    assert not find_error(grammar, json.dumps({"p0": 1, "p1": 2, "p999": 3}))
    assert find_error(grammar, json.dumps({"p0": 1, "p999": "x"}))


def test_three_thousand_choices_are_served():
    choices = [{"type": "object", "required": [f"p{index}"]} for index in range(3000)]
    schema = {"anyOf": [choice | {"additionalProperties": {"const": 1}} for choice in choices]}
    assert not find_error(from_json_schema(schema, "f"), '{"p2999": 1}')


@pytest.mark.parametrize("family", ["hermes", "xml"])
def test_a_tool_with_a_thousand_optional_parameters_is_served(tmp_path, family):
    model = Model(write_family(tmp_path, family))
    form = replace(model.form, tools={"f": Tool("f", "", wide_schema(1000))}, needs_call=True)
    assert model.allows(form, model.reply([("f", {"p0": 1, "p999": 2})]))


def test_too_many_optional_properties_in_a_row_are_refused_before_they_are_compiled(checked):
    schema = wide_schema(2001)
    with pytest.raises(InputError, match="f: 2001 optional properties in a row, but the limit is"):
        enforceable_part({"items": schema}, "f")
    assert not checked
    assert from_json_schema(schema | {"required": ["p1000"]}, "f")


def test_a_grammar_with_too_many_symbols_fails_before_its_first_token():
    rules = "".join(f'\nr{index}: ("a"+ | "b")*' for index in range(22_000))
    start = "start: " + " ".join(f"r{index}" for index in range(22_000))
    assert "too large" in Matcher(BYTES, start + rules).error


@pytest.fixture
def checked(monkeypatch):
    """The grammars that reach the checker, which here refuses only `uniqueItems`."""
    grammars = []

    def check(grammar):
        grammars.append(grammar)
        return "unimplemented" if "uniqueItems" in grammar else ""

    monkeypatch.setattr(validate, "_check", check)
    validate._find_verdict.cache_clear()
    yield grammars
    validate._find_verdict.cache_clear()


@pytest.mark.parametrize("num_tools", [126, 130, 1024])
def test_a_repeated_request_compiles_none_of_its_tools_again(checked, num_tools):
    tools = {}
    for index in range(num_tools):
        members = {key: {"pattern": f"{key}{index}"} for key in "abc"}
        schema = {"properties": members | {"d": {"uniqueItems": True}}}
        tools[f"f{index}"] = Tool(f"f{index}", "", schema)
    form = ReplyForm(syntax=HERMES, tools=tools, needs_call=True)
    grammar = reply_grammar(form, {})
    assert len(checked) == len(set(checked)) > num_tools
    checked.clear()
    assert reply_grammar(form, {}) == grammar
    assert not checked


def test_a_schema_that_needs_no_loosening_is_compiled_once(checked):
    from_json_schema(enforceable_part(wide_schema(3), "f"), "f")
    assert len(checked) == 1


@pytest.mark.parametrize("num_checks_before", [0, 1])
def test_a_killed_checker_loosens_no_tool(monkeypatch, checked, num_checks_before):
    check = validate._check

    def die_once(grammar):
        if len(checked) == num_checks_before:
            checked.append(grammar)
            raise validate.CheckInterruptedError(-9)
        return check(grammar)

    monkeypatch.setattr(validate, "_check", die_once)
    members = {"level": {"enum": ["p1"]}, "id": {"pattern": "x1"}, "tags": {"uniqueItems": True}}
    with pytest.raises(InputError, match="try again"):
        enforceable_schema(Tool("f", "", {"properties": members}))
