"""Ollama's routes, through its own client."""

import json

import ollama
import pytest

from llama_serve.api.core.conversation import normalize
from llama_serve.api.dialects.ollama.request import ChatRequest
from llama_serve.api.http.body import validate
from llama_serve.ipc.messages import Logprobs
from tests.http.api.dialects import (
    CITY,
    TOO_LONG,
    WITH_REASONING,
    answered_with,
    broken_off,
    call,
    in_order,
    next_prompt,
    say,
)
from tests.support.scripted_server import END, LIMITS, MESSAGES, both_ways
from tests.support.text_folders import meta_folder, sentencepiece_model

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def connect(server, **settings):
    return ollama.Client(server.url, trust_env=False, **settings)


def lines(method, stream, **fields):
    reply = method(model="any:latest", stream=stream, **fields)
    return list(reply) if stream else [reply]


@both_ways
@pytest.mark.parametrize(
    ("options", "text", "reason", "count"),
    [
        ({"num_ctx": 8192, "mirostat": 0, "seed": None}, "The quick brown fox", "stop", 5),
        ({"num_predict": 2}, "The quick", "length", 2),
        ({"num_predict": -1, "stop": ["own fox"]}, "The quick br", "stop", 4),
    ],
)
def test_chat_and_generate_give_the_same_reply(server, stream, options, text, reason, count):
    client = connect(server)
    chat = lines(client.chat, stream, messages=MESSAGES, options=options)
    generated = lines(client.generate, stream, prompt="Hi", options=options)
    assert "".join(line.message.content for line in chat) == text
    assert "".join(line.response for line in generated) == text
    prompt = server.next_job().prompt
    assert prompt == server.next_job().prompt
    for *others, last in chat, generated:
        assert last.done and not any(line.done for line in others)
        assert (last.done_reason, last.eval_count) == (reason, count)
        assert last.prompt_eval_count == len(prompt)
        assert last.eval_duration == pytest.approx((count - 1) * 1e8)


def test_it_streams_unless_told_not_to_and_ends_every_line(server):
    say(server, "a\u2028b 😀")
    response = server.post("/api/generate", prompt="Hi")
    *found, rest = response.content.decode("ascii").split("\n")
    assert (response.headers["Content-Type"], rest) == ("application/x-ndjson", "")
    assert "".join(json.loads(line)["response"] for line in found) == "a\u2028b 😀"


def test_options_reach_the_engine(server):
    options = {"temperature": 0.5, "top_k": 7, "min_p": 0.25, "repeat_penalty": 1.5, "seed": 3}
    connect(server).chat("any", MESSAGES, options=options)
    sampling = server.next_job().sampling
    assert {name: getattr(sampling, name) for name in options} == options


@both_ways
def test_calls_come_whole_and_can_be_sent_back(server, stream):
    say(server, call("weather", city="Oslo") + call("weather", city="Rome"))
    found = lines(connect(server).chat, stream, messages=MESSAGES, tools=TOOLS)
    calls = [item for line in found for item in line.message.tool_calls or ()]
    assert [item.function.arguments for item in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    server.next_job()
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("ice", "sun")]
    connect(server).chat("any", [*MESSAGES, {"role": "assistant", "tool_calls": calls}, *results])
    assert in_order(next_prompt(server), "Oslo", "Rome", "ice", "sun")


@both_ways
def test_a_call_that_is_cut_off_is_left_out(server, stream):
    say(server, call("weather", city="a b c d e f g h i j k l m n o p"))
    fields = {"messages": MESSAGES, "tools": TOOLS, "options": {"num_predict": 28}}
    found = lines(connect(server).chat, stream, **fields)
    assert found[-1].done_reason == "length"
    assert not any(line.message.tool_calls or line.message.content for line in found)


@both_ways
def test_thinking_comes_apart(server, stream):
    say(server, WITH_REASONING)
    chat = lines(connect(server).chat, stream, messages=MESSAGES, think=True)
    generated = lines(connect(server).generate, stream, prompt="Hi", think="high")
    for found, key in ([line.message for line in chat], "content"), (generated, "response"):
        assert "".join(item.thinking or "" for item in found) == "Let me see."
        assert "".join(item[key] for item in found) == "It is four."


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"prompt": "Once upon", "raw": True}, "Once upon"),
        ({"prompt": "<PRE> def f( <SUF>): pass <MID>", "raw": True}, "def f("),
        (
            {"prompt": "Hi", "system": "Be brief."},
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
    ],
)
def test_generate_builds_the_prompt(server, fields, prompt):
    connect(server).generate("any", **fields)
    assert next_prompt(server) == prompt


def test_a_model_with_infill_markers_offers_and_takes_a_suffix(new_server, tmp_path):
    tokenizer = sentencepiece_model("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>")
    server = new_server().start(meta_folder(tmp_path, tokenizer))
    shown = connect(server).show("any")
    assert ".Suffix" in shown.template and "insert" in shown.capabilities
    connect(server).generate("any", "def f(", suffix="): pass")
    prompt = server.next_job().prompt
    assert prompt == server.job_for("/infill", input_prefix="def f(", input_suffix="): pass").prompt


def test_an_image_in_the_history_becomes_a_placeholder(server):
    connect(server).chat("any", [{"role": "user", "images": [b"png"]}, *MESSAGES])
    assert "[image omitted]" in next_prompt(server)


@both_ways
def test_an_empty_request_loads_the_model(server, stream):
    for method in connect(server).chat, connect(server).generate:
        assert [(line.done, line.done_reason) for line in lines(method, stream)] == [(True, "load")]
    assert server.jobs.empty()


def test_the_listing_does_not_depend_on_the_files_after_loading(new_server, tmp_path):
    folder = meta_folder(tmp_path / "model", sentencepiece_model())
    (blob := tmp_path / "blob").write_bytes(bytes(123))
    (folder / "consolidated.00.pth").symlink_to(blob)  # as in Hugging Face's cache
    client = connect(new_server().start(folder))
    blob.unlink()
    (listed,) = client.list().models
    assert (listed.size, listed.details.format) == (123, "pth")


def test_the_model_is_listed_and_shown(server):
    client = connect(server)
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert (listed.model, running.name, listed.details.quantization_level) == (
        "smol",
        "smol",
        "BF16",
    )
    assert running.context_length == shown.modelinfo["llama.context_length"] == LIMITS.max_seq_len
    assert shown.parameters.split() == ["num_ctx", str(LIMITS.max_seq_len)]
    assert ".Suffix" not in shown.template and shown.capabilities == ["completion", "tools"]
    assert all(map(str.isdigit, server.http.get("/api/version").json()["version"].split(".")))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"top_p": 2}}, "options.top_p"),
        ({"format": "yaml"}, "format"),
        ({"format": {"type": "nonsense"}, "raw": True}, "format"),
        ({"images": ["AA=="]}, "images"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2], "raw": True}, "context"),
        ({"context": [-1]}, "context: token id -1"),
        ({"context": [5] * 250}, "exceeds the context length"),
        ({"system": "Be brief.", "raw": True}, "system"),
        ({"suffix": "the end"}, "Infill is not supported"),
        ({"prompt": "", "keep_alive": 0}, "keep_alive"),
        ({"prompt": TOO_LONG}, "input length exceeds the context length"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, named):
    response = server.post("/api/generate", **{"prompt": "Hi"} | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]


def test_a_failure_in_mid_stream_raises(server):
    with pytest.raises(ollama.ResponseError) as caught:
        broken_off(server, lambda: lines(connect(server).chat, True, messages=MESSAGES))
    assert caught.value.error == "a rank died"


def test_keys_and_loading_have_ollamas_errors(new_server):
    server = new_server(api_key=("secret",))
    for key, expected in ("wrong", (401, "Invalid API Key")), ("secret", (503, "Loading model")):
        with pytest.raises(ollama.ResponseError) as caught:
            connect(server, headers={"Authorization": f"Bearer {key}"}).list()
        assert (caught.value.status_code, caught.value.error) == expected


def test_results_without_ids_find_their_calls_and_reasoning_its_turn():
    calls = [{"function": {"name": name}} for name in ("first", "second")]
    messages = [
        {"role": "thinking", "content": "Both."},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_name": "second", "content": "2"},
        {"role": "tool", "tool_name": "first", "content": "1"},
    ]
    turn, *results = normalize(validate({"messages": messages}, ChatRequest).to_chat().turns)
    names = {item.id: item.name for item in turn.tool_calls}
    assert [(names[r.tool_call_id], r.content) for r in results] == [
        ("first", "1"),
        ("second", "2"),
    ]
    assert turn.reasoning == "Both."


@both_ways
def test_logprobs_cover_every_token_but_the_end(server, encode, stream):
    fox, dog = encode(" fox dog")
    scores = [Logprobs(-2.0, [(dog, -1.0)]), Logprobs(-0.5, [(END, -0.5)])]
    chat, fields = connect(server).chat, {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}
    output = {"tokens": [fox, END], "finish": "stop", "logprobs": scores}
    reply = answered_with(server, lambda: lines(chat, stream, **fields), output)
    [entry] = [entry for line in reply for entry in line.logprobs or ()]
    assert (entry.token, entry.logprob, entry.top_logprobs[0].token) == (" fox", -2, " dog")


def test_a_role_may_be_in_any_case(server):
    connect(server).chat(
        "any", [{"role": "SYSTEM", "content": "A"}, {"role": "User", "content": "B"}]
    )
    assert in_order(next_prompt(server), "<|im_start|>system\nA", "<|im_start|>user\nB")
    with pytest.raises(ollama.ResponseError, match=r"messages\[0\].*role"):
        connect(server).chat("any", [{"role": "Robot"}])


@both_ways
@pytest.mark.parametrize("options", [{}, {"num_predict": 2}, {"stop": ["own fox"]}])
def test_a_context_continues_the_dialog_as_a_chat_would(server, stream, options):
    client, fields = connect(server), {"system": "Be brief.", "options": options}
    first = lines(client.generate, stream, prompt="Hi", **fields)
    server.next_job()
    lines(client.generate, stream, prompt="Go on.", context=first[-1].context, **fields)
    said = "Be brief.", "Hi", "".join(line.response for line in first), "Go on."
    roles = "system", "user", "assistant", "user"
    client.chat("any", [{"role": r, "content": c} for r, c in zip(roles, said, strict=True)])
    assert server.next_job().prompt == server.next_job().prompt


def test_a_new_system_message_after_a_context_reaches_the_model(server):
    context = connect(server).generate("any", "Hi").context
    server.next_job()
    connect(server).generate("any", "Go on.", system="In French.", context=context)
    assert in_order(next_prompt(server), "Hi", "brown fox", "In French.", "Go on.")
