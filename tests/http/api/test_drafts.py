"""Steps that bring several tokens at once: no client should see more than the speed."""

import functools
import json
import re

import pytest

from llama_serve.ipc.messages import Logprobs
from tests.http.api.dialects import CITY, answered_with, call
from tests.support.scripted_server import END, MESSAGES, ROUTES, both_ways, events

TOOL = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": TOOL}]
STOP = ["own fo"]
REQUESTS = {
    "/completion": {"stop": STOP, "n_probs": 1},
    "/v1/completions": {"stop": STOP, "logprobs": 1},
    "/v1/chat/completions": {"stop": STOP, "logprobs": True, "tools": TOOLS},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function", **TOOL}]},
    "/v1/messages": {
        "messages": MESSAGES,
        "max_tokens": 99,
        "stop_sequences": STOP,
        "tools": [{"name": "weather", "input_schema": CITY}],
    },
    "/api/chat": {"messages": MESSAGES, "options": {"stop": STOP}, "tools": TOOLS},
    "/api/generate": {"prompt": "Hi", "options": {"stop": STOP}, "logprobs": True},
}
VARYING = re.compile(
    r'"(\w*id|created\w*|completed_at|\w+_duration)":("[^"]*"|\d+)|"timings":{.*?}'
)


def step(tokens, **more):
    logprobs = [Logprobs(-token / 8, [(token, -token / 8)]) for token in tokens]
    return {"tokens": tokens, "logprobs": logprobs, **more}


@pytest.fixture
def server(server, monkeypatch):
    """Like the engine, it sends logprobs only to a job that asks for them."""
    emit = server.emit

    def emit_as_asked(job, *rest, logprobs=(), **more):
        emit(job, *rest, logprobs=[] if job.num_top_logprobs is None else list(logprobs), **more)

    monkeypatch.setattr(server, "emit", emit_as_asked)
    return server


@pytest.mark.parametrize("route", REQUESTS)
def test_every_route_lets_the_engine_draft_tokens(server, route):
    body = {name: value for name, value in REQUESTS[route].items() if name != "logprobs"}
    assert server.job_for(route, **body).max_draft_tokens == 47


@pytest.mark.parametrize(("asked", "given"), [(0, 0), (-1, 0), (5, 5), (999, 47), (None, 47)])
def test_a_request_can_only_lower_the_draft(server, asked, given):
    assert server.job_for("/completion", **{"speculative.n_max": asked}).max_draft_tokens == given


def test_the_flag_turns_speculation_off(server, new_server):
    assert server.http.get("/slots").json()[0]["speculative"] is True
    plain = new_server(draft_tokens=0).start()
    assert plain.job_for("/completion", **{"speculative.n_max": 5}).max_draft_tokens == 0
    assert plain.http.get("/slots").json()[0]["speculative"] is False


@pytest.mark.parametrize("route", REQUESTS)
@pytest.mark.parametrize(
    "text", ["The quick brown fox jumps", "🦙 " + call("weather", city="Oslo")]
)
def test_one_step_gives_the_reply_of_many(server, encode, route, text):
    tokens = [*encode(text), END]
    request = functools.partial(server.post, route, **REQUESTS[route], stream=False)
    one = answered_with(server, request, step(tokens, finish="stop", num_drafted=len(tokens)))
    steps = [step([token], finish="stop" if token == END else None) for token in tokens]
    many = answered_with(server, request, *steps)
    assert one.status_code == 200, one.text
    assert VARYING.sub("", one.text) == VARYING.sub("", many.text)


@pytest.mark.parametrize("route", ROUTES)
def test_each_token_of_a_step_has_its_own_event(server, encode, route):
    request = functools.partial(server.post, route, stream=True, return_tokens=True, stop="four")
    tokens = encode("One two three four five")
    response = answered_with(server, request, step(tokens, num_drafted=4))
    sent = [event["tokens"] for event in events(response.content) if event.get("tokens")]
    assert sent == [[token] for token in tokens[:4]]


@both_ways
def test_timings_count_the_draft_tokens(server, stream):
    steps = [
        step([10]),
        step([11, 12, 13], num_drafted=5),
        step([END], num_drafted=2, finish="stop"),
    ]
    response = answered_with(server, lambda: server.post("/completion", stream=stream), *steps)
    timings = (events(response.content)[-1] if stream else json.loads(response.text))["timings"]
    assert (timings["predicted_n"], timings["draft_n"], timings["draft_n_accepted"]) == (5, 7, 2)
