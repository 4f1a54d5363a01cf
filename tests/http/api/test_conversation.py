"""What the model gets of a conversation, which must be the same in every dialect."""

import re
from typing import NamedTuple

import pytest

from tests.http.api.dialects import TOKENIZER, next_prompt
from tests.support.scripted_server import END, Server

HEADER = "x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch=1a2b3;"


class Call(NamedTuple):
    name: str
    id: str = ""


class Result(NamedTuple):
    text: str
    id: str = ""
    name: str = ""


class Says(NamedTuple):
    role: str
    text: str


RYE, OAT, GO_ON = Call("rye", "r"), Call("oat", "o"), Says("user", "Go on.")


def openai_message(step):
    if isinstance(step, Says):
        return {"role": step.role, "content": step.text}
    if isinstance(step, Result):
        return {"role": "tool", "content": step.text, "tool_call_id": step.id, "name": step.name}
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": {}}} for call in step]
    return {"role": "assistant", "tool_calls": calls}


def ollama_message(step):
    return openai_message(step) | ({"tool_name": step.name} if isinstance(step, Result) else {})


def anthropic_message(step):
    if isinstance(step, Says):
        return openai_message(step)
    if isinstance(step, Result):
        result = {"type": "tool_result", "tool_use_id": step.id, "content": step.text}
        return {"role": "user", "content": [result]}
    return {"role": "assistant", "content": [{"type": "tool_use", **c._asdict()} for c in step]}


def responses_items(step):
    if isinstance(step, Says):
        return [openai_message(step)]
    if isinstance(step, Result):
        return [{"type": "function_call_output", "call_id": step.id, "output": step.text}]
    return [{"type": "function_call", "call_id": call.id, "name": call.name} for call in step]


BODIES = {
    "/v1/chat/completions": lambda steps: {"messages": [*map(openai_message, steps)]},
    "/api/chat": lambda steps: {"messages": [*map(ollama_message, steps)]},
    "/v1/messages": lambda steps: {"messages": [*map(anthropic_message, steps)]},
    "/v1/responses": lambda steps: {"input": [i for s in steps for i in responses_items(s)]},
}
every_dialect = pytest.mark.parametrize("route", BODIES)


@pytest.fixture(scope="module")
def roomy():
    server = Server(max_seq_len=2048)
    server.script = [END]
    try:
        yield server.start()
    finally:
        server.stop()


def prompt_of(server, route, **body):
    return TOKENIZER.decode(server.job_for(route, **body).prompt, skip_special_tokens=False)


def story(server, route, steps):
    """The prompt's calls, results and user's words, in the order in which the model reads them."""
    prompt = prompt_of(server, route, **BODIES[route]([Says("user", "Hi"), *steps]))
    marks = r'"name": "(\w+)"|<tool_response>\s*(.*?)\s*</tool_response>|(Go on\.|Wait\.)'
    return ["".join(groups) for groups in re.findall(marks, prompt, re.DOTALL)]


BY_ID = {
    "in order": ([[RYE, OAT], Result("111", "r"), Result("999", "o")], "rye|oat|111|999"),
    "reversed": ([[RYE, OAT], Result("999", "o"), Result("111", "r")], "rye|oat|111|999"),
    "around the user's words": (
        [[RYE, OAT], Result("999", "o"), GO_ON, Result("111", "r")],
        "rye|oat|111|999|Go on.",
    ),
    "the first is missing": ([[RYE, OAT], Result("999", "o")], "rye|oat|[no result]|999"),
    "the last is missing": ([[RYE, OAT], Result("111", "r")], "rye|oat|111"),
    "two for one call": (
        [[RYE, OAT], Result("111", "r"), Result("222", "r"), Result("999", "o")],
        "rye|oat|111\n\n222|999",
    ),
    "one too many": (
        [[RYE, OAT], Result("555", "x"), Result("999", "o"), Result("111", "r")],
        "rye|oat|111|999|555",
    ),
    "unknown ids": ([[RYE, OAT], Result("111", "y"), Result("999", "x")], "rye|oat|111|999"),
    "one id is left out": ([[RYE, OAT], Result("999"), Result("111", "r")], "rye|oat|111|999"),
    "no ids": ([[Call("rye"), Call("oat")], Result("111"), Result("999")], "rye|oat|111|999"),
    "calls that share an id": (
        [[RYE, Call("spelt", "r"), OAT], Result("999", "o"), Result("1", "r"), Result("2", "r")],
        "rye|spelt|oat|1|2|999",
    ),
    "ids that come again": (
        [
            [RYE, OAT],
            Result("2", "o"),
            Result("1", "r"),
            [OAT, RYE],
            Result("4", "r"),
            Result("3", "o"),
        ],
        "rye|oat|1|2|oat|rye|3|4",
    ),
    "an unanswered id that comes again": (
        [[RYE], GO_ON, [RYE], Result("111", "r")],
        "rye|Go on.|rye|111",
    ),
    "a message for each call": (
        [[RYE], [OAT], Result("999", "o"), Result("111", "r")],
        "rye|oat|111|999",
    ),
    "after a later call": (
        [
            [RYE, OAT],
            Result("999", "o"),
            [Call("spelt", "s")],
            Result("111", "r"),
            Result("5", "s"),
        ],
        "rye|oat|111|999|spelt|5",
    ),
    "after the model has answered": (
        [[RYE, OAT], Result("999", "o"), Says("assistant", "Wait."), Result("111", "r")],
        "rye|oat|[no result]|999|Wait.|111",
    ),
}


@every_dialect
@pytest.mark.parametrize("case", BY_ID)
def test_results_come_in_their_calls_order(roomy, route, case):
    steps, expected = BY_ID[case]
    assert story(roomy, route, steps) == expected.split("|")


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/api/chat"])
@pytest.mark.parametrize("shared_id", ["", "call_0"])
def test_without_ids_of_their_own_results_pair_by_name(roomy, route, shared_id):
    calls = [Call(name, shared_id) for name in ("rye", "oat", "rye")]
    answers = [("999", "oat"), ("1", "rye"), ("2", "rye")]
    results = [Result(text, shared_id, name) for text, name in answers]
    assert story(roomy, route, [calls, *results]) == ["rye", "oat", "rye", "1", "999", "2"]


def test_results_in_one_message_of_anthropics_are_ordered(roomy):
    results = [anthropic_message(Result(*pair))["content"][0] for pair in ("9o", "1r")]
    blocks = [results[0], {"type": "text", "text": "Go on."}, results[1]]
    opening = BODIES["/v1/messages"]([Says("user", "Hi"), [RYE, OAT]])["messages"]
    in_order = [Says("user", "Hi"), [RYE, OAT], Result("1", "r"), Result("9", "o"), GO_ON]
    assert prompt_of(
        roomy, "/v1/messages", messages=[*opening, {"role": "user", "content": blocks}]
    ) == prompt_of(roomy, "/v1/messages", **BODIES["/v1/messages"](in_order))


def as_blocks(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def with_system(content, role="system"):
    return [{"role": role, "content": content}, {"role": "user", "content": "Hi"}]


SYSTEM_PLACES = {
    "anthropic": lambda text: ("/v1/messages", {"system": text, "messages": with_system("")[1:]}),
    "anthropic blocks": lambda text: (
        "/v1/messages",
        {"system": as_blocks(HEADER, text), "messages": with_system("")[1:]},
    ),
    "anthropic message": lambda text: ("/v1/messages", {"messages": with_system(text)}),
    "openai": lambda text: ("/v1/chat/completions", {"messages": with_system(text)}),
    "openai parts": lambda text: (
        "/v1/chat/completions",
        {"messages": with_system(as_blocks(HEADER, text), "developer")},
    ),
    "responses": lambda text: ("/v1/responses", {"instructions": text, "input": "Hi"}),
    "responses item": lambda text: (
        "/v1/responses",
        {"input": with_system(as_blocks(text, kind="input_text"))},
    ),
    "ollama chat": lambda text: ("/api/chat", {"messages": with_system(text)}),
    "ollama generate": lambda text: ("/api/generate", {"system": text, "prompt": "Hi"}),
}


@pytest.mark.parametrize("place", SYSTEM_PLACES)
def test_the_billing_header_goes_and_nothing_else(server, place):
    for given, kept in [
        ("x-anthropic-billing-header: cc_version=9; cch=1a2b3;Be brief.", "Be brief."),
        (f"{HEADER} Be brief; be kind.\nTruly.", "Be brief; be kind.\nTruly."),
        (f"{HEADER}\r\n\r\n  Be brief.", "  Be brief."),
        (f"{HEADER} tone=dry; be brief.", "tone=dry; be brief."),
        ("x-anthropic-billing-header: cc_version=9; new=1; cch=1a2b3\nBe brief.", "Be brief."),
        ("x-anthropic-billing-header: say what this is.",) * 2,
        (f"Explain this:\n{HEADER}",) * 2,
        (HEADER, "You are a helpful AI assistant named SmolLM, trained by Hugging Face"),
    ]:
        route, body = SYSTEM_PLACES[place](given)
        server.post(route, **body).raise_for_status()
        assert next_prompt(server).startswith(f"<|im_start|>system\n{kept}<|im_end|>")


@every_dialect
def test_a_billing_header_that_the_user_or_a_tool_quotes_stays(roomy, route):
    steps = [Says("user", HEADER), [RYE], Result(HEADER, "r")]
    assert prompt_of(roomy, route, **BODIES[route](steps)).count(HEADER) == 2
