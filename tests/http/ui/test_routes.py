"""The page's files and its JSON routes, without a browser."""

import pytest

from llama_serve.config.limits import MAX_SPELLED_TOKENS
from tests.http.ui.names import MARKUP
from tests.support.scripted_server import END
from tests.support.waiting import wait_until


def totals(server, name):
    models = server.http.get("/page/status").json()["models"]
    return next(model["totals"] for model in models if model["name"] == name)


def test_only_the_pages_own_files_are_served(server):
    assert server.http.head("/").status_code == 200
    first = server.http.get("/page/main.js")
    assert first.headers["Content-Type"] == "text/javascript; charset=utf-8"
    again = server.http.get("/page/main.js", headers={"If-None-Match": first.headers["ETag"]})
    assert again.status_code == 304
    for name in ("files.py", "..%2Ffiles.py", "%2E%2E", "missing.js"):
        assert server.http.get(f"/page/{name}").status_code == 404


@pytest.mark.parametrize("name", [MARKUP, "far"])
def test_a_reply_counts_while_it_runs_and_only_once(server, shared_server, name):
    engine = shared_server if name == "far" else server
    before, engine.script = totals(server, name), None

    def growth(field):
        return totals(server, name)[field] - before[field]

    connection = server.begin("/completion", model=name, prompt=[5, 6, 7], stream=True)
    job = engine.next_job()
    engine.emit(job, [100, 101], num_cached_tokens=2)
    wait_until(lambda: growth("completion_tokens") == 2)
    assert (growth("prompt_tokens"), growth("replies")) == (3, 0)
    engine.emit(job, [END], "stop")
    connection.getresponse().read()
    connection.close()
    wait_until(lambda: growth("replies") == 1)
    assert [growth(f"{kind}_tokens") for kind in ("prompt", "cached", "completion")] == [3, 2, 3]


def test_the_status_keeps_upstreams_addresses_to_itself(server, shared_server):
    assert shared_server.url.removeprefix("http://") not in server.http.get("/page/status").text


@pytest.mark.parametrize(
    "prompt",
    [
        "[INST] What does <|im_end|> mean? 🦙 [/INST]",
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHel",
        "<fim_prefix>def f():\n    <fim_suffix>\n<fim_middle>",
        "Plain text<|endoftext|><|endoftext|> that mentions [INST]",
    ],
)
def test_the_inspector_shows_the_job_that_completion_sends(server, prompt):
    seen = server.post("/page/inspect", prompt=prompt).json()
    assert server.jobs.empty()
    reply, job = server.post("/completion", prompt=prompt).json(), server.next_job()
    assert (seen["model"], seen["format"]) == (reply["model"], reply["prompt_format"])
    assert "".join(piece["text"] for piece in seen["pieces"]) == reply["prompt"]
    assert seen["num_tokens"] == len(job.prompt)
    controls = [token for token in job.prompt if token < 17]  # SmolLM2 has them first.
    assert [piece["id"] for piece in seen["pieces"] if "id" in piece] == controls


def test_the_inspector_shows_a_prompt_that_overflows_the_context(server):
    prompt = "[INST] " + "fox " * 300 + "[/INST]"
    seen = server.post("/page/inspect", prompt=prompt).json()
    refusal = server.post("/completion", prompt=prompt).json()["error"]
    assert seen["format"] == "llama2"
    assert seen["num_tokens"] == refusal["n_prompt_tokens"] > seen["max_seq_len"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "prompt"),
        ({"prompt": [1]}, "prompt"),
        ({"prompt": "1" * (MAX_SPELLED_TOKENS + 1)}, f"the limit is {MAX_SPELLED_TOKENS}"),
        ({"prompt": "", "model": "far"}, "another server"),
    ],
)
def test_the_inspector_says_what_it_cannot_take(server, fields, cause):
    response = server.post("/page/inspect", **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "reply",
    [
        "<think>\nHm\n</think>\n\nPlain<|im_start|> text<|im_end|>past the end",
        'See<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>',
        '<tool_call>\n{"name": "f", "arguments": {"a": "cut<|im_end|>',
        "<tool_call> is only mentioned<|im_end|>",
    ],
)
def test_a_pasted_reply_is_read_as_the_chat_route_reads_it(server, encode, reply):
    tools, server.script = [{"type": "function", "function": {"name": "f"}}], encode(reply)
    read = server.post("/page/read_reply", model=MARKUP, reply=reply, tools=tools).json()
    assert server.jobs.empty()
    (choice,) = server.post("/v1/chat/completions", model=MARKUP, tools=tools).json()["choices"]
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    expected = [
        {"kind": "reasoning", "text": message.get("reasoning_content")},
        {"kind": "text", "text": message["content"]},
        *({"kind": "call", "name": call["name"], "text": call["arguments"]} for call in calls),
    ]
    assert read["parts"] == [part for part in expected if part["text"]]
    assert read["has_unfinished_call"] == (choice["finish_reason"] == "length")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reply": "a" * 200_001}, "the limit is 200000"),
        ({"reply": "", "tools": [{"type": "function"}]}, "tools[0]"),
        ({"reply": "", "model": "far"}, "another server"),
    ],
)
def test_the_reply_reader_says_what_it_cannot_take(server, fields, cause):
    response = server.post("/page/read_reply", **{"model": MARKUP} | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
