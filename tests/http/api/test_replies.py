"""What every generating route does with the engine's tokens."""

import json

import pytest

from tests.support import text_folders
from tests.support.scripted_server import END, ROUTES, both_ways, events, text_of

every_route = pytest.mark.parametrize("route", ROUTES)


@every_route
@both_ways
def test_characters_split_over_tokens_arrive_whole(server, encode, route, stream):
    text = "".join(text_folders.TEXTS)
    server.script = [*encode(text), END]
    assert text_of(server.post(route, stream=stream)) == text


@every_route
def test_events_are_compact_ascii_in_declared_utf8(server, encode, route):
    server.script = [*encode("é\u2028🦙"), END]
    response = server.post(route, stream=True)
    assert response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    assert response.content.isascii()
    assert b'": ' not in response.content
    assert response.text.endswith("data: [DONE]\n\n") == route.startswith("/v1")


@every_route
@both_ways
def test_no_part_of_a_stop_string_leaks_and_held_text_is_not_lost(server, route, stream):
    fields = {"stream": stream, "stop": ["own fox"]}
    assert text_of(server.post(route, **fields)) == "The quick br"
    assert text_of(server.post(route, **fields, max_tokens=3)) == "The quick brown"
    assert text_of(server.post(route, stream=stream, stop="fox!")) == "The quick brown fox"


def test_a_stop_string_cancels_the_job_and_ends_the_count(server, encode):
    server.script = None
    connection = server.begin("/completion", stop=["ck br"], return_tokens=True)
    job = server.next_job()
    server.emit(job, encode("The quick brown fox jumps"))
    reply = json.load(connection.getresponse())
    assert server.next_cancel().id == job.id
    assert (reply["stop_type"], reply["stopping_word"]) == ("word", "ck br")
    assert (reply["tokens"], reply["tokens_predicted"]) == (encode("The quick brown"), 3)


def test_a_stop_string_may_name_a_control_token(server, encode):
    server.script = [*encode("One<|im_start|>user"), END]
    reply = server.post("/completion", stop=["<|im_start|>"]).json()
    assert (reply["content"], reply["stopping_word"]) == ("One", "<|im_start|>")


@every_route
@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_every_end_id_stops_the_reply_unseen(server, encode, route, end):
    server.script = encode(f"Done.{end} More")
    assert text_of(server.post(route, stop=["never"])) == "Done."


def test_ids_beyond_the_tokenizer_show_nothing(server, encode):
    server.script = [*encode("a"), 49_199, *encode("b"), END]
    assert text_of(server.post("/completion")) == "ab"


@every_route
def test_each_token_is_sent_without_waiting_for_the_next(server, encode, route):
    server.script = None
    connection = server.begin(route, stream=True)
    job = server.next_job()
    server.emit(job, encode("One"))
    response = connection.getresponse()
    assert any(b'"One"' in line for line in response)
    server.emit(job, [END], "stop")
    assert b'"timings"' in response.read()


@every_route
@both_ways
def test_an_engine_error_reaches_the_client(server, encode, route, stream):
    server.script = None
    connection = server.begin(route, stream=stream)
    job = server.next_job()
    server.emit(job, encode("One"))
    server.emit(job, [], "error", error="the logits are not finite")
    response = connection.getresponse()
    body = response.read()
    reply = events(body)[-1] if stream else json.loads(body)
    assert response.status == (200 if stream else 500)
    assert reply["error"]["message"] == "the logits are not finite"
    assert b"[DONE]" not in body


def test_sentencepiece_spaces(new_server, tmp_path):
    server = new_server().start(
        text_folders.meta_folder(tmp_path, text_folders.sentencepiece_model())
    )
    server.script = [*server.post("/tokenize", content="the value").json()["tokens"], END]
    assert text_of(server.post("/completion", prompt="return")) == " the value"
    assert text_of(server.post("/completion", prompt="[INST] Hi [/INST]")) == "the value"
    assert text_of(server.post("/v1/chat/completions")) == "the value"
    prefill = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "return"}]
    assert text_of(server.post("/v1/chat/completions", messages=prefill)) == " the value"
    assert server.job_for("/completion").prompt[0] == 1  # BOS
