"""Each limit on a request's fields, in every dialect: past it comes a 400 with its number."""

from pathlib import Path

import msgspec
import pytest

from llama_serve.config import limits
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Message
from llama_serve.text.chat.template import ChatTemplate
from tests.fuzz.bodies import CALL, USER

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SMALLEST = {
    "/completion": {"prompt": "Hi"},
    TEXT: {"prompt": "Hi"},
    "/infill": {"input_prefix": "", "input_suffix": ""},
    CHAT: {"messages": [USER]},
    "/v1/messages": {"messages": [USER]},
    "/v1/responses": {"input": "Hi"},
    "/api/chat": {"messages": [USER]},
}


def tools(count, name="a", schema=None):
    """In the words of all dialects at once."""
    schema = schema or {"type": "object"}
    functions = ({"name": f"{name}{i}", "parameters": schema} for i in range(count))
    return [{"type": "function", "function": f, "input_schema": schema, **f} for f in functions]


def saying(messages):
    return {"messages": messages, "input": messages}


def ask(rig, path, fields):
    rig.reply = ""
    return rig.send(
        path, data=msgspec.json.encode(SMALLEST.get(path, {}) | {"model": "hermes"} | fields)
    )


def assert_refused(rig, path, fields, limit):
    response = ask(rig, path, fields)
    assert (response.status_code, rig.jobs) == (400, []), path
    assert str(limit) in response.text, path


@pytest.mark.parametrize(
    ("limit", "options"),
    [
        (limits.MAX_STOPS, lambda n: {"stop": ["a"] * n}),
        (limits.MAX_STOP_CHARS, lambda n: {"stop": ["a" * n]}),
        (limits.MAX_BIASES, lambda n: {"logit_bias": [[1, 1]] * n}),
        (limits.MAX_BIAS_TEXTS, lambda n: {"logit_bias": [["a", 1]] * n}),
        (limits.MAX_BIAS_TEXT_CHARS, lambda n: {"logit_bias": {"a" * n: 1}}),
        (limits.MAX_NAMES, lambda n: {"samplers": ["top_k"] * n}),
        (limits.MAX_NAME_CHARS, lambda n: {"samplers": "k" * n}),
    ],
)
def test_an_option_passes_at_its_limit_and_not_past_it(rig, limit, options):
    assert ask(rig, TEXT, options(limit)).status_code == 200
    past = options(limit + 1)
    for path in SMALLEST:
        assert_refused(rig, path, {"options": past} if path == "/api/chat" else past, limit)


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        (limits.MAX_MESSAGES, lambda n: saying([USER] * n)),
        (limits.MAX_TEXT_CHARS, lambda n: saying([USER | {"content": "a" * n}])),
        (limits.MAX_TOOLS, lambda n: {"tools": tools(n)}),
        (limits.MAX_NAME_CHARS, lambda n: {"tools": tools(1, "a" * n)}),
        (limits.MAX_JSON_BYTES, lambda n: {"tools": tools(1, schema={"title": "a" * n})}),
    ],
)
def test_a_conversation_past_a_limit(rig, limit, fields):
    for path in (CHAT, "/v1/messages", "/v1/responses", "/api/chat"):
        assert_refused(rig, path, fields(limit + 1), limit)


def test_a_schema_past_its_limit(rig):
    schema = {"title": "a" * limits.MAX_GRAMMAR_CHARS}
    form = {"format": {"type": "json_schema", "schema": schema}}
    for path, fields in {
        "/completion": {"json_schema": schema},
        CHAT: {"response_format": form["format"]},
        "/v1/messages": {"output_config": form},
        "/v1/responses": {"text": form},
        "/api/chat": {"format": schema},
    }.items():
        assert_refused(rig, path, fields, limits.MAX_GRAMMAR_CHARS)


def namespaces(num_tools):
    halves = tools(num_tools // 2), tools(num_tools - num_tools // 2, "b")
    return {"tools": [{"type": "namespace", "name": "n", "tools": half} for half in halves]}


def calls(count):
    return {"messages": [{"role": "assistant", "tool_calls": [CALL] * (count - 1)}]}


def files(count):
    return {"prompt": "<file_sep>" * (count + 1) + "<fim_prefix><fim_suffix><fim_middle>"}


@pytest.mark.parametrize(
    ("path", "limit", "fields"),
    [
        (TEXT, limits.MAX_TEXT_CHARS, lambda n: {"prompt": "a" * n}),
        (TEXT, limits.MAX_TEXT_CHARS, lambda n: {"prompt": [1, "a" * (n - 1), "a"]}),
        (TEXT, limits.MAX_TEXT_CHARS, lambda n: {"prompt": "a" * (n - 1), "suffix": "a"}),
        (TEXT, limits.MAX_TOKEN_IDS, lambda n: {"prompt": [1] * n}),
        (TEXT, limits.MAX_TEXT_PARTS, lambda n: {"prompt": [["a"] * (n - 1), ["a"]]}),
        (TEXT, limits.MAX_TEXT_PARTS, files),
        (TEXT, limits.MAX_MESSAGES, lambda n: {"prompt": "\n\nHuman: a\n\nAssistant: b" * n}),
        (TEXT, limits.MAX_REPLIES, lambda n: {"prompt": ["a"] * n}),
        (TEXT, limits.MAX_REPLIES, lambda n: {"prompt": ["a"] * (n // 2 + 1), "n": 2}),
        (TEXT, limits.MAX_CHOICES, lambda n: {"n": n}),
        (TEXT, limits.MAX_TOP_LOGPROBS, lambda n: {"logprobs": n}),
        (
            TEXT,
            limits.MAX_COPIED_ITEMS,
            lambda n: {"n": 100, "grammar": "root ::= .#".ljust(n // 100)},
        ),
        (CHAT, limits.MAX_COPIED_ITEMS, lambda n: {"n": 100, "stop": ["a" * 1000] * (n // 10**5)}),
        (CHAT, limits.MAX_MESSAGES, calls),
        (CHAT, limits.MAX_JSON_BYTES, lambda n: {"chat_template_kwargs": {"a": "a" * n}}),
        ("/v1/responses", limits.MAX_JSON_BYTES, lambda n: {"metadata": {"a": "a" * n}}),
        ("/completion", limits.MAX_NAME_CHARS, lambda n: {"response_fields": ["/" * n]}),
        ("/infill", limits.MAX_TEXT_PARTS, lambda n: {"input_extra": [{"text": ""}] * n}),
        ("/v1/responses", limits.MAX_TOOLS, namespaces),
        ("/detokenize", limits.MAX_SPELLED_TOKENS, lambda n: {"tokens": [1] * n}),
        (
            "/tokenize",
            limits.MAX_SPELLED_TOKENS,
            lambda n: {"content": [1] * n, "with_pieces": True},
        ),
        ("/v1/embeddings", limits.MAX_INPUTS, lambda n: {"model": "embedding", "input": ["a"] * n}),
        ("/api/embed", limits.MAX_INPUTS, lambda n: {"model": "embedding", "input": ["a"] * n}),
        (
            "/rerank",
            limits.MAX_DOCUMENTS,
            lambda n: {"model": "rerank", "query": "a", "texts": ["a"] * n},
        ),
    ],
)
def test_one_routes_field_past_its_limit(rig, path, limit, fields):
    assert_refused(rig, path, fields(limit + 1), limit)


def test_the_largest_batch_is_answered_in_order(rig):
    prompts = [[5 + index % 100] for index in range(limits.MAX_REPLIES)]
    choices = ask(rig, TEXT, {"prompt": prompts}).json["choices"]
    assert [choice["index"] for choice in choices] == list(range(limits.MAX_REPLIES))
    assert [job.prompt for job in rig.jobs] == prompts


def test_a_variable_that_the_template_repeats_cannot_fill_the_memory(rig):
    """It would be a prompt of a gigabyte."""
    turns, variables = [USER, USER | {"role": "assistant"}] * 500, {"eos_token": "a" * 10**6}
    fields = {"model": "zephyr", "messages": turns, "chat_template_kwargs": variables}
    assert "as a prompt, they are over 4000000 characters" in ask(rig, CHAT, fields).text


def test_nor_can_indenting_a_deep_schema():
    schema = [0] * 100_000
    for _ in range(100):
        schema = [schema]
    template = ChatTemplate("{{ deep | tojson(indent=4) | length }}", {})
    with pytest.raises(InputError, match="over 4000000 characters"):
        template.render([Message("user", "Hi")], str, variables={"deep": schema})


def test_a_call_that_is_nested_deeper_than_a_request_may_be_is_left_out(rig):
    """Some depth near Python's own limit can be parsed, and then not be encoded."""
    for depth, num_calls in [(100, 1), (200, 0)]:
        nested = "[" * depth + "]" * depth
        rig.reply = f'<tool_call>{{"name": "a0", "arguments": {{"a": {nested}}}}}</tool_call>'
        reply = rig.send("/api/chat", json={"messages": [USER], "tools": tools(1), "stream": False})
        assert len(reply.json["message"].get("tool_calls", [])) == num_calls


def test_the_manual_gives_every_number():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    numbers = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert [name for name, value in numbers.items() if f"{value:,}" not in manual] == []
