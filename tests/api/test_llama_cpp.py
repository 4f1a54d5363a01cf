"""llama-server's dialect."""

import json

import pytest

from tests.api.harness import END, MESSAGES, events


def test_a_stream_adds_up_to_the_whole_reply(server):
    whole = server.post("/completions", prompt="Hi", return_tokens=True).json()
    *partial, final = events(server.post("/completion", stream=True).content)
    assert "".join(event["content"] for event in partial) == whole["content"]
    assert [token for event in partial for token in event["tokens"]] == whole["tokens"]
    assert whole["tokens"] == server.script
    assert all(event["tokens"] and event["stop"] is False for event in partial)
    assert (final["content"], final["stop"], final["stop_type"]) == ("", True, "eos")
    assert final.keys() == whole.keys()


def test_timings_are_the_engines(server):
    server.script = None
    connection = server.begin("/completion", prompt=list(range(100, 130)), n_predict=3)
    job = server.next_job()
    server.emit(job, [200], elapsed_s=2.0, num_cached_tokens=16)
    server.emit(job, [201, 202], "length", elapsed_s=2.5, num_cached_tokens=16)
    reply = json.load(connection.getresponse())
    assert reply["timings"] == pytest.approx(
        {
            "cache_n": 16,
            "prompt_n": 14,
            "prompt_ms": 2000,
            "prompt_per_token_ms": 2000 / 14,
            "prompt_per_second": 7,
            "predicted_n": 3,
            "predicted_ms": 500,
            "predicted_per_token_ms": 250,
            "predicted_per_second": 4,
        }
    )
    assert (reply["tokens_evaluated"], reply["tokens_predicted"]) == (30, 3)
    assert (reply["stop_type"], reply["truncated"], reply["tokens"]) == ("limit", False, [])


@pytest.mark.parametrize("stream", [False, True])
def test_a_warm_up_predicts_nothing(server, stream):
    response = server.post("/completion", n_predict=0, stream=stream)
    [reply] = events(response.content) if stream else [response.json()]
    assert (reply["content"], reply["tokens_predicted"], reply["stop_type"]) == ("", 0, "limit")
    assert server.next_job().max_tokens == 0


def test_continues_prompt_is_put_into_the_models_format(server):
    fields = {"model": "codellama-7b", "n_predict": 4096, "stop": None, "mirostat": 0}
    reply = server.post("/completion", prompt="[INST] Hi [/INST]", **fields).json()
    assert server.next_job().prompt == server.job_for("/v1/chat/completions").prompt
    assert reply["prompt_format"] == "llama2"
    assert reply["prompt"] == server.post("/apply-template", messages=MESSAGES).json()["prompt"]


@pytest.mark.parametrize("route", ["/completion", "/v1/completions"])
def test_raw_text_and_ids_run_as_written(server, encode, route):
    text = "[INST] Hi<|im_end|> [/INST]"
    ids = encode(text)
    assert END in ids
    for fields in [{"prompt": text, "raw": True}, {"prompt": ids}, {"prompt": [ids]}]:
        assert server.job_for(route, **fields).prompt == ids
    assert server.job_for(route, prompt=["A<|im_end|>"]).prompt == encode("A<|im_end|>")


def test_props(server):
    props = server.http.get("/props").json()
    assert (props["backend"], props["ranks"], props["dtype"]) == ("cpu", 2, "bfloat16")
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (64, 256)
    assert "<|im_start|>" in props["chat_template"]


def test_tokenize_and_detokenize(server, encode):
    text = "A 🦙<|im_end|>"
    tokens = server.post("/tokenize", content=text).json()["tokens"]
    assert tokens == encode(text)
    assert server.post("/detokenize", tokens=tokens).json() == {"content": text}
    assert END not in server.post("/tokenize", content=text, parse_special=False).json()["tokens"]

    described = server.post("/tokenize", content=text, with_pieces=True).json()["tokens"]
    pieces = [entry["piece"] for entry in described]
    assert [entry["id"] for entry in described] == tokens
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()
