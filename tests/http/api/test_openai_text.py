"""/v1/completions against a scripted engine. tests/e2e checks its numbers on a real model."""

import json

import pytest

from llama_serve.ipc.messages import Logprobs, Output, Outputs
from tests.support import text_folders
from tests.support.scripted_server import END, events, text_of

ROUTE = "/v1/completions"


def answer(server, tokens, finish, scores, prompt_scores=(), **fields):
    """The Job of one request, and its one choice when the engine answers so."""
    server.script = None
    connection = server.begin(ROUTE, **fields)
    job = server.next_job()
    output = Output(job.id, tokens, 0, 0.1, finish, "", scores, list(prompt_scores))
    server.pipe.send(Outputs([output]))
    [choice] = json.load(connection.getresponse())["choices"]
    return job, choice


def test_echo_has_an_entry_for_every_token_even_an_end_token(server, encode):
    the, fox, dog = encode("The fox dog")
    ended, scored = [Logprobs(-0.5, [(END, -0.5)])], [Logprobs(-3.0, [(dog, -1.0)])]
    job, choice = answer(
        server, [END], "stop", ended, scored, prompt=[[the, fox]], echo=True, logprobs=1
    )
    assert (job.prompt, job.score_prompt, job.num_top_logprobs) == ([the, fox], True, 1)
    assert choice["text"] == "The fox"
    assert choice["logprobs"] == {
        "tokens": ["The", " fox", "<|im_end|>"],
        "token_logprobs": [None, -3, -0.5],
        "top_logprobs": [None, {" dog": -1, " fox": -3}, {"<|im_end|>": -0.5}],
        "text_offset": [0, 3, 7],
    }


def test_logprobs_0_gives_only_the_tokens_own(server, encode):
    scores = [Logprobs(0.0, []), Logprobs(-1.0, [])]
    job, choice = answer(server, encode(" fox dog"), "length", scores, logprobs=0)
    assert (job.score_prompt, job.num_top_logprobs) == (False, 0)
    assert choice["logprobs"]["token_logprobs"] == [0, -1]
    assert choice["logprobs"]["top_logprobs"] == [{" fox": 0}, {" dog": -1}]
    assert choice["logprobs"]["text_offset"] == [0, 4]


def test_offsets_pass_over_the_bos_and_space_that_encoding_adds(new_server, tmp_path):
    files = {"tokenizer.model": text_folders.sentencepiece_model()}
    server = new_server().start(text_folders.write_folder(tmp_path, files))
    text = "the quick fox"
    scores = [Logprobs(-1.0, [])] * (len(server.job_for(ROUTE, prompt=text).prompt) - 1)
    _, choice = answer(server, [], "length", [], scores, prompt=text, echo=True, logprobs=0)
    (bos, *tokens), offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], bos, offsets[:2]) == (text, "<s>", [0, 0])
    assert [text[offset:] for offset in offsets[2:]] == [
        "".join(tokens[index:]) for index in range(1, len(tokens))
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("max_tokens", "reply"), [(0, ""), (2, "The quick")])
def test_echo_runs_the_prompt_as_written(server, encode, stream, max_tokens, reply):
    text = "[INST] Hi [/INST]"
    response = server.post(ROUTE, prompt=text, echo=True, stream=stream, max_tokens=max_tokens)
    job = server.next_job()
    assert (text_of(response), job.prompt, job.score_prompt) == (text + reply, encode(text), False)


def test_usage_counts_each_prompt_once(server):
    fields = {"prompt": [[7, 8], [9]], "n": 3, "best_of": 3}
    whole = server.post(ROUTE, **fields).json()
    assert [choice["index"] for choice in whole["choices"]] == list(range(6))
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (3, 30)
    response = server.post(ROUTE, **fields, stream=True, stream_options={"include_usage": True})
    last = events(response.content)[-1]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert response.content.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("fields", [{}, {"echo": True}, {"prompt": [7]}])
def test_a_suffix_that_cannot_be_used_is_refused(server, fields):
    response = server.post(ROUTE, suffix="}", **fields)
    assert response.status_code == 400
    assert server.jobs.empty()
