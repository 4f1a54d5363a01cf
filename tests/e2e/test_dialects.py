"""The Anthropic, Ollama and Responses clients against the real model on two ranks."""

from typing import Literal

import anthropic
import ollama
import openai
import pydantic
import pytest

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Place(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]
    is_capital: bool


SCHEMA = Place.model_json_schema()


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


@pytest.fixture
def llama(server):
    return ollama.Client(server.url, trust_env=False)


@pytest.fixture
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_every_dialect_streams_the_same_greedy_reply(claude, llama, gpt):
    ask = {"model": "any", "messages": MESSAGES, "max_tokens": 10, "extra_body": {"temperature": 0}}
    expected = gpt.chat.completions.create(**ask).choices[0].message.content
    assert "Paris" in expected
    with claude.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == expected
    lines = llama.chat("any", MESSAGES, stream=True, options={"temperature": 0, "num_predict": 10})
    assert "".join(line.message.content for line in lines) == expected
    with gpt.responses.stream(model="any", input=QUESTION, temperature=0) as stream:
        assert stream.get_final_response().output_text.startswith(expected)


def test_anthropic_gets_a_forced_call_and_answers_it(claude):
    ask = {"model": "any", "tools": [{"name": "locate", "input_schema": SCHEMA}]}
    choice = {"type": "tool", "name": "locate", "disable_parallel_tool_use": True}
    with claude.messages.stream(
        **ask, messages=MESSAGES, max_tokens=80, tool_choice=choice
    ) as stream:
        message = stream.get_final_message()
    (use,) = message.content
    assert (message.stop_reason, use.name) == ("tool_use", "locate")
    Place.model_validate(use.input)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Paris"}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    assert claude.messages.create(
        **ask, messages=history, max_tokens=2
    ).usage.cache_read_input_tokens


def test_responses_gets_a_required_call(gpt):
    tools = [{"type": "function", "name": "locate", "parameters": SCHEMA, "strict": True}]
    ask = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = gpt.responses.create(model="any", input=QUESTION, max_output_tokens=80, **ask).output
    assert (call.name, call.status) == ("locate", "completed")
    Place.model_validate_json(call.arguments)


def test_every_dialect_keeps_to_a_schema(claude, llama, gpt):
    message = claude.messages.parse(
        model="any", messages=MESSAGES, max_tokens=60, output_format=Place
    )
    assert isinstance(message.parsed_output, Place)
    response = gpt.responses.parse(model="any", input=QUESTION, text_format=Place)
    assert isinstance(response.output_parsed, Place)
    Place.model_validate_json(llama.chat("any", MESSAGES, format=SCHEMA).message.content)
    Place.model_validate_json(llama.generate("any", QUESTION, raw=True, format=SCHEMA).response)


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_reports_each_tokens_logprob(llama, stream):
    options = {"temperature": 0, "num_predict": 4}
    reply = llama.generate("any", QUESTION, stream=stream, options=options, top_logprobs=2)
    lines = list(reply) if stream else [reply]
    entries = [entry for line in lines for entry in line.logprobs or ()]
    assert "".join(entry.token for entry in entries) == "".join(line.response for line in lines)
    assert [entry.top_logprobs[0].logprob for entry in entries] == [e.logprob for e in entries]
