"""Tool calls in each syntax: what a template writes, the parser reads and the grammar allows."""

import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLTokenizer, TokenizerWrapper
from transformers import PreTrainedTokenizerFast

from llama_serve.engine.sampling.grammar import Matcher, _TokenizerAdapter
from llama_serve.engine.sampling.masks import compute_masks
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Message, Tool, ToolCall
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.base import unquote
from llama_serve.text.tools.grammar import reply_grammar
from llama_serve.text.tools.hermes import HERMES
from llama_serve.text.tools.llama3 import LLAMA3
from llama_serve.text.tools.mistral import MISTRAL, MISTRAL_LIST
from llama_serve.text.tools.parser import CallStart, Reasoning, ReplyForm, ReplyParser, Text, merge
from llama_serve.text.tools.qwen_xml import QWEN_XML
from tests.unit.text.tool_models import FAMILIES, write_family

PLACE = {
    "type": "object",
    "properties": {"x": {"type": "integer"}, "near": {"$ref": "#/$defs/Place"}},
    "required": ["x"],
    "additionalProperties": False,
}
SAVE = Tool(
    "save",
    "Save a note.",
    {
        "type": "object",
        "$defs": {"Place": PLACE, "Colour": {"type": "string", "enum": ["red", "12"]}},
        "properties": {
            "text": {"type": "string"},
            "digits": {"type": "string"},
            "count": {"type": "integer", "minimum": 3, "maximum": 40},
            "colour": {"$ref": "#/$defs/Colour"},
            "place": {"$ref": "#/$defs/Place"},
            "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
            "title": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "pin": {"type": "boolean"},
        },
        "required": ["text", "count", "colour", "place"],
    },
    strict=True,
)
SAVE_ALL = Tool("save_all", "", {"type": "object", "properties": {}})
TOOLS = {tool.name: tool for tool in (SAVE, SAVE_ALL)}
ARGUMENTS = {
    "text": '  if a < b:\n\t"}]" \\ 日本語 🦙\n',
    "digits": "007",
    "count": 12,
    "colour": "12",
    "place": {"x": 1, "near": {"x": -2}},
    "tags": ["</parameter>", "{"],
    "title": "true",
}
CALLS = [("save", ARGUMENTS), ("save_all", {})]
USER = Message("user", "Hi")
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


class Model:
    def __init__(self, folder):
        self.text = read_model_text(folder)
        self.reference = PreTrainedTokenizerFast.from_pretrained(folder)
        self.template, self.tokenizer = self.text.prompts.template, self.text.tokenizer
        self.form = ReplyForm(syntax=self.template.tool_syntax, tools=TOOLS)
        self.is_single = self.form.syntax.between is None
        spellings = _TokenizerAdapter(self.text, self.tokenizer.size)
        self._vocabulary = LLTokenizer(TokenizerWrapper(spellings), eos_token=spellings.end_ids)

    def reply(self, calls, content="", reasoning=""):
        """The assistant's turn, as transformers writes it with the model's template."""
        listed = [{"id": "a" * 9, "function": {"name": n, "arguments": a}} for n, a in calls]
        turn = {"role": "assistant", "content": content, "tool_calls": listed}
        messages = [{"role": "user", "content": "Hi"}, turn | {"reasoning_content": reasoning}]
        text = self.reference.apply_chat_template(messages, tokenize=False)
        opener = "[/INST]" if "[/INST]" in text else "assistant\n"
        return text.partition(opener)[2].removesuffix("<|im_end|>")

    def render(self, messages, tools=(SAVE,), **variables):
        return self.template.render(messages, self.tokenizer.quote, tools, variables)

    def matcher(self, form):
        matcher = Matcher(self._vocabulary, reply_grammar(form, self.tokenizer.markers))
        assert not matcher.error
        return matcher

    def allows(self, form, text):
        matcher = self.matcher(form)
        for token in self.tokenizer.encode(text + "<|im_end|>"):
            matcher.accept(token)
        return not matcher.error


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda name: Model(write_family(tmp_path_factory.mktemp(name), name)))


@pytest.fixture(params=FAMILIES)
def model(request, models):
    return models(request.param)


def feed(form, pieces):
    parser = ReplyParser(form)
    for piece in pieces:
        parser.add(piece)
    parser.flush()
    return parser


def parse(form, text):
    """Reasoning, text and calls, which must not depend on how the text is cut."""

    def read(pieces):
        parts = merge(feed(form, pieces).parts)
        starts = [index for index, part in enumerate(parts) if isinstance(part, CallStart)]
        return (
            "".join(part.text for part in parts if isinstance(part, Reasoning)),
            "".join(part.text for part in parts if isinstance(part, Text)),
            [(parts[index].name, json.loads(parts[index + 1].text)) for index in starts],
        )

    whole = read([text])
    assert read(text) == read(text[i : i + 5] for i in range(0, len(text), 5)) == whole
    return whole


def test_what_the_template_writes_is_read_back_and_allowed(model):
    calls = CALLS[:1] if model.is_single else CALLS
    text = model.reply(calls)
    assert parse(model.form, text) == ("", "", calls)
    assert model.allows(model.form, text)
    assert model.allows(replace(model.form, needs_call=True), text)
    assert model.allows(replace(model.form, schema=ANSWER), text)


def test_a_thought_and_text_may_come_before_a_call(model):
    call = ("<|python_tag|>" if model.form.syntax.is_bare else "") + model.reply(CALLS[:1])
    thought = "I could write <function=f> or {."
    text = f"<think>\n{thought}\n</think>\n\nOne <b>moment</b>.\n{call}"
    assert parse(model.form, text) == (thought, "One <b>moment</b>.", CALLS[:1])
    assert model.allows(model.form, text)
    assert model.allows(replace(model.form, reasoning="open"), text.removeprefix("<think>\n"))


@pytest.mark.parametrize("text", ["", " Just [words] <here> {}\n\n", "<thin", "a <think>b"])
def test_a_reply_without_calls_is_left_alone(model, text):
    assert parse(model.form, text) == parse(ReplyForm(), text) == ("", text, [])
    assert model.allows(model.form, model.tokenizer.quote(text))
    assert not model.allows(replace(model.form, needs_call=True), text)


@pytest.mark.parametrize(
    "call",
    [
        ("save", ARGUMENTS | {"count": 41}),
        ("save", ARGUMENTS | {"place": {"x": 1, "near": {}}}),
        ("save", ARGUMENTS | {"colour": "blue"}),
        ("save", {"text": "a"}),
        ("lose", {}),
    ],
)
def test_strict_holds_once_a_call_opens(model, call):
    assert not model.allows(model.form, model.reply([call]))


@pytest.mark.parametrize("pin", [True, False])
def test_a_boolean_is_allowed_as_the_template_spells_it(models, pin):
    model, calls = models("xml"), [("save", ARGUMENTS | {"pin": pin})]
    text = model.reply(calls)
    assert f"\n{pin}\n" in text
    assert parse(model.form, text) == ("", "", calls)
    assert model.allows(model.form, text)
    fixed = Tool("f", "", {"properties": {"a": {"type": "boolean", "const": not pin}}}, strict=True)
    form = replace(model.form, tools={"f": fixed})
    assert not model.allows(form, model.reply([("f", {"a": pin})]))


def test_a_schema_beside_tools_allows_an_answer_but_no_prose(model):
    form = replace(model.form, schema=ANSWER)
    answer = json.dumps({"name": "save <function=f> it", "age": 3})
    assert parse(form, answer) == ("", answer, [])
    assert model.allows(form, answer)
    assert model.allows(form, '{"name": "save", "age": 3}')
    assert not model.allows(form, "Hello")


@pytest.mark.slow
def test_random_walks_through_the_grammar_give_valid_calls(model):
    form = replace(model.form, needs_call=True, reasoning="none")
    size, rng = model.tokenizer.size, random.Random(0)
    closers = [model.tokenizer.encode(closer) for closer in ('"', "\n</parameter>")]

    def is_allowed(matcher):
        bits = compute_masks([matcher.allowed([])])[0].view(np.uint8)
        return np.unpackbits(bits, count=size, bitorder="little")

    for _ in range(8):
        matcher, tokens = model.matcher(form), []
        while not model.text.end_ids.intersection(tokens[-1:]):
            allowed = np.flatnonzero(is_allowed(matcher))
            run = [int(rng.choice(allowed))]
            if len(allowed) > 1000:  # in free text, which chance alone would never end
                run = rng.choice([run, *closers])
            for token in run:
                if is_allowed(matcher)[token]:
                    matcher.accept(token)
                    tokens.append(token)
            assert not matcher.error
        _, text, calls = parse(form, model.tokenizer.decode(tokens[:-1]))
        assert calls
        assert not text
        for name, arguments in calls:
            jsonschema.validate(arguments, TOOLS[name].parameters)


def test_a_call_cut_anywhere_is_never_whole_too_soon(model):
    text = model.reply(CALLS[:1])
    for length in range(text.index("true")):
        parser = feed(model.form, [text[:length]])
        assert parser.num_whole_calls == 0
        if not parser.num_calls:
            assert "".join(part.text for part in parser.parts) == text[:length]


def test_a_required_call_that_is_cut_off_leaves_no_text(model):
    form, text = replace(model.form, needs_call=True), model.reply(CALLS[:1])
    for length in range(len(text)):
        assert not any(isinstance(part, Text) for part in feed(form, [text[:length]]).parts)


def test_arguments_stream_before_the_call_ends(model):
    parser = ReplyParser(model.form)
    parser.add(model.reply(CALLS[:1]).partition("日本語")[0])
    assert "if a < b" in merge(parser.parts)[-1].text


@pytest.mark.parametrize(
    ("syntax", "text", "expected"),
    [
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', {"a": 1}),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        (HERMES, '<tool_call>\n{"name": "f"}\n</tool_call>\n', {}),
        (MISTRAL, '[TOOL_CALLS]f[CALL_ID]abc123456[ARGS]{"a": 1}', {"a": 1}),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "x"}]', {}),
        (LLAMA3, '{"type": "function", "name": "f", "parameters": {"a": 1}}', {"a": 1}),
        (QWEN_XML, "<function=f><parameter=a>True</parameter></function>", {"a": True}),
        (QWEN_XML, "<function=f>\n<parameter=a>\nNaN\n</parameter>\n</tool_call>", {"a": "NaN"}),
    ],
)
def test_other_spellings_are_understood(syntax, text, expected):
    form = ReplyForm(syntax=syntax, tools={"f": SAVE_ALL})
    assert parse(form, text) == ("", "", [("f", expected)])


@pytest.mark.parametrize(
    "text",
    [
        "Write \n<tool_call> tags.",
        '{"name": "Ann", "parameters": {}}',
        "[TOOL_CALLS] is a tag",
        "{",
    ],
)
def test_what_only_begins_like_a_call_is_text(model, text):
    assert parse(model.form, text) == ("", text, [])


def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(model):
    member = {"type": "array", "uniqueItems": True}
    tool = Tool("f", "", {"properties": {"a": member}, "required": ["a"]})
    form = replace(model.form, tools={"f": tool}, needs_call=True)
    assert model.allows(form, model.reply([("f", {"a": [1]})]))
    assert not model.allows(form, model.reply([("f", {})]))
    with pytest.raises(InputError, match=r"tools: f.*uniqueItems"):
        model.matcher(replace(form, tools={"f": replace(tool, strict=True)}))


def test_a_pattern_that_cannot_be_enforced_loosens_no_other_member(model):
    members = {"level": {"enum": ["p1", "p2"]}, "id": {"type": "string", "pattern": "^(?!x)"}}
    form = replace(model.form, tools={"f": Tool("f", "", {"properties": members})}, needs_call=True)
    assert model.allows(form, model.reply([("f", {"level": "p1", "id": "x"})]))
    assert not model.allows(form, model.reply([("f", {"level": "urgent"})]))


@pytest.mark.parametrize("kind", ["str", ["str", "null"]])
def test_a_type_that_json_lacks_is_refused_only_in_a_strict_tool(model, kind):
    tool = Tool("f", "", {"properties": {"a": {"type": kind}, "b": {"type": "integer"}}})
    form = replace(model.form, tools={"f": tool}, needs_call=True)
    calls = [("f", {"a": "one", "b": 2})]
    assert model.allows(form, model.reply(calls))
    assert parse(form, model.reply(calls)) == ("", "", calls)
    assert not model.allows(form, model.reply([("f", {"b": "two"})]))
    with pytest.raises(InputError, match="tools: f"):
        model.matcher(replace(form, tools={"f": replace(tool, strict=True)}))


def test_an_optional_member_that_nothing_fits_does_not_stop_a_call(model):
    tool = Tool("f", "", {"properties": {"a": {"anyOf": []}, "b": {"type": "integer"}}})
    form = replace(model.form, tools={"f": tool}, needs_call=True)
    assert model.allows(form, model.reply([("f", {"b": 2})]))
    assert not model.allows(form, model.reply([("f", {"b": "two"})]))


def test_a_schema_whose_references_go_round_in_circles_says_nothing_of_types():
    """Following each circle from each branch would take minutes for every value."""
    options = [{"$ref": "#/$defs/loop"}] * 250 + [{"$ref": "#/properties/a"}]
    schema = {"$defs": {"loop": options[0]}, "properties": {"a": {"anyOf": options}}}
    form = ReplyForm(syntax=QWEN_XML, tools={"f": Tool("f", "", schema)})
    text = "<function=f><parameter=a>1</parameter></function>" * 30
    assert parse(form, text) == ("", "", [("f", {"a": 1})] * 30)


def history(text):
    calls = tuple(ToolCall(f"call_{i}", "save", json.dumps({text: [text]})) for i in range(2))
    results = [Message("tool", f"{text} {i}", tool_call_id=f"call_{i}") for i in range(2)]
    return [Message("system", "Be brief."), USER, Message("assistant", "", calls), *results]


def test_tools_and_history_equal_transformers(model):
    call = {"id": "a" * 9, "function": {"name": "save", "arguments": ARGUMENTS}}
    function = {"name": "save", "description": SAVE.description, "parameters": SAVE.parameters}
    expected = model.reference.apply_chat_template(
        [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Done", "tool_call_id": "a" * 9},
        ],
        tools=[{"type": "function", "function": function}],
        add_generation_prompt=True,
    )
    turn = Message("assistant", "", (ToolCall("a" * 9, "save", json.dumps(ARGUMENTS)),))
    text = model.render([USER, turn, Message("tool", "Done", tool_call_id="a" * 9)])
    assert model.tokenizer.encode(text) == expected["input_ids"]


@pytest.mark.parametrize("tail", [[], [Message("system", "Late."), Message("user", "Last.")]])
def test_a_fussy_template_loses_nothing_and_keeps_the_order(model, tail):
    text = model.render([*history("result"), *tail])
    assert "Be brief." in text
    places = [text.index(part) for part in ("result 0", "result 1", *(m.content for m in tail))]
    assert places == sorted(places)
    assert "[INST]" in text or "OK." not in text  # a turn is made up only where one is demanded


def assert_quoted_markers_add_no_control_id(text_model):
    tokenizer = text_model.tokenizer

    def control_ids(text):
        tool = Tool("save", text, {"properties": {text: {"enum": [text]}}})
        messages = history(text)
        escaped = messages[2].tool_calls[0].arguments.replace("<", "\\u003c")
        messages += [Message("assistant", "", (ToolCall(text, text, escaped),), reasoning=text)]
        rendered = text_model.prompts.template.render(messages, tokenizer.quote, [tool])
        assert unquote(rendered).count(text) >= 10
        return [token for token in tokenizer.encode(rendered) if token in tokenizer.marker_ids]

    assert control_ids("".join(tokenizer.markers)) == control_ids("nothing")


def test_markers_quoted_to_a_template_with_tools_add_no_control_id(model):
    assert_quoted_markers_add_no_control_id(model.text)


def test_markers_quoted_to_a_template_without_tools_add_no_control_id(any_model):
    assert_quoted_markers_add_no_control_id(any_model)


def test_a_template_without_tools_shows_calls_in_the_syntax_that_is_parsed(smollm):
    template = smollm.prompts.template
    text = template.render(history("x"), smollm.tokenizer.quote, [SAVE])
    system, _, calls, results, _ = (t.partition("\n")[2] for t in text.split("<|im_start|>")[1:])
    assert system.startswith("Be brief.\n\n")
    assert json.dumps(SAVE.parameters) in system
    form = ReplyForm(syntax=template.tool_syntax, tools=TOOLS)
    assert parse(form, calls.removesuffix("<|im_end|>\n"))[2] == [("save", {"x": ["x"]})] * 2
    assert results.count("<tool_response>") == 2


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (Message("assistant", "Sure"), "<think>\n\n</think>\n\nSure"),
        (Message("assistant", "<think>Well"), "<think>Well"),
        (Message("assistant", "", reasoning="Well"), "<think>\nWell"),
        (Message("assistant", "Sure", reasoning="Well"), "<think>\nWell\n</think>\n\nSure"),
    ],
)
@pytest.mark.parametrize("enable_thinking", [False, True])
def test_a_prefill_never_lands_in_the_templates_own_thought(models, last, ending, enable_thinking):
    text = models("xml").render([USER, last], enable_thinking=enable_thinking)
    assert text.endswith("<|im_start|>assistant\n" + ending)
