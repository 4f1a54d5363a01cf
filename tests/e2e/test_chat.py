"""OpenAI's client against the real SmolLM2-135M, which only a grammar can make call a tool."""

import json
from typing import Literal

import openai
import pydantic
import pytest

ASK = {"model": "any", "temperature": 0, "max_tokens": 100}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]


class Weather(pydantic.BaseModel):
    place: Place
    num_days: int = pydantic.Field(ge=1, le=7)


class Clock(pydantic.BaseModel):
    is_utc: bool


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]


@pytest.fixture(scope="module")
def chat(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.chat.completions


def test_parse_gives_the_asked_type_streamed_or_not(chat):
    [choice] = chat.parse(**ASK, messages=QUESTION, response_format=Weather).choices
    assert isinstance(choice.message.parsed, Weather)
    with chat.stream(**ASK, messages=QUESTION, response_format=Weather) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choice.message.parsed


def test_a_required_call_is_valid_and_its_result_is_taken(chat):
    request = ASK | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = chat.parse(**request, messages=QUESTION).choices
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather | Clock)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    history = [*QUESTION, choice.message, result]
    request = ASK | {"tools": TOOLS, "tool_choice": "none", "max_tokens": 4}
    assert chat.create(**request, messages=history).choices[0].message.content


def test_sampled_calls_of_a_named_tool_stream_side_by_side(chat):
    named = {"type": "function", "function": {"name": "Weather"}}
    request = ASK | {"tools": TOOLS, "tool_choice": named, "temperature": 1.5, "seed": 1, "n": 3}
    with chat.stream(**request, messages=QUESTION) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.finish_reason for choice in choices] == ["tool_calls"] * 3
    for choice in choices:
        [call] = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Weather)


def test_a_named_function(chat):
    functions = [{"name": "Clock", "parameters": Clock.model_json_schema()}]
    reply = chat.create(
        **ASK, messages=QUESTION, functions=functions, function_call={"name": "Clock"}
    )
    Clock.model_validate_json(reply.choices[0].message.function_call.arguments)


def test_strict_tools_leave_plain_text_free(chat):
    request = ASK | {"messages": QUESTION, "max_tokens": 8}
    loose = [tool | {"function": {**tool["function"], "strict": False}} for tool in TOOLS]
    free, held = (chat.create(**request, tools=tools).choices[0] for tools in (loose, TOOLS))
    assert held.message.content == free.message.content != ""


def test_llama_servers_constraints(chat):
    def answer(**fields):
        return chat.create(**ASK, messages=QUESTION, extra_body=fields).choices[0].message.content

    assert answer(grammar='root ::= "wet" | "dry"') in ("wet", "dry")
    assert json.loads(answer(json_schema={"enum": [[1], [2]]})) in ([1], [2])


def test_logprobs_spell_the_reply_and_agree_with_the_stream(chat):
    request = ASK | {"messages": QUESTION, "max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    [choice] = chat.create(**request).choices
    entries = choice.logprobs.content
    assert "".join(entry.token for entry in entries) == choice.message.content
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].token == e.token for e in entries)
    with chat.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    expected = pytest.approx([entry.logprob for entry in entries], abs=1e-3)
    assert [entry.logprob for entry in streamed] == expected


def test_a_prefill_is_continued_as_the_model_would_have_gone_on(chat):
    def answer(messages, max_tokens):
        reply = chat.create(**ASK | {"max_tokens": max_tokens}, messages=messages)
        return reply.choices[0].message.content

    start = answer(QUESTION, 3)
    rest = answer([*QUESTION, {"role": "assistant", "content": start}], 4)
    assert start + rest == answer(QUESTION, 7)
