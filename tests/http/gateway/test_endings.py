"""A gateway tells a whole reply from one that is cut, empty or of another API, in every dialect."""

import dataclasses
import json
import time

import flask
import pytest

from llama_serve.api.dialects import anthropic
from llama_serve.api.gateway.response import HOLD_COMMENTS_S
from tests.http.api.dialects import say
from tests.http.gateway.servers import Call
from tests.http.gateway.test_ours import BODIES, TEXT, every_route
from tests.support.scripted_server import both_ways, events, text_of


def sending(wire, content_type="text/event-stream"):
    """An answer whose chunked body ends cleanly after these bytes."""

    def answer(call):
        call.open_stream(content_type)
        for data in filter(None, [wire]):
            call.send(data)
        call.send(b"")

    return answer


def real_frames(ours, route, **fields):
    """The frames of a whole stream, as a real server sends them, and their Content-Type."""
    response = ours.http.post(route, json=BODIES[route] | {"stream": True} | fields)
    end = b"\n" if route.startswith("/api/") else b"\n\n"
    frames = [frame + end for frame in response.content.split(end)[:-1]]
    return frames, response.headers["Content-Type"]


def ask(person, route, model="foreign", **fields):
    return person.post(route, json=BODIES[route] | {"model": model, "stream": True} | fields)


def error_of(response):
    """The message of the error event that ends a stream, or None."""
    assert response.status_code == 200, response.text
    last = response.text.strip().splitlines()[-1].removeprefix("data: ")
    event = {} if last == "[DONE]" else json.loads(last)
    error = (event["response"] if event.get("type") == "response.failed" else event).get("error")
    return error["message"] if isinstance(error, dict) else error or None


@every_route
def test_a_stream_that_is_closed_cleanly_before_its_end_gets_an_error(person, ours, foreign, route):
    frames, content_type = real_frames(ours, route)
    if b"[DONE]" in frames[-1]:
        frames.pop()  # The finish_reason before it is end enough.
    foreign.answer = sending(b"".join(frames), content_type)
    assert error_of(ask(person, route)) is None
    for count in range(1, len(frames)):
        foreign.answer = sending(
            b"".join(frames[:count]) + frames[count][: count * 2], content_type
        )
        response = ask(person, route)
        assert "before its end" in error_of(response)
        assert response.content.count(b"\n") <= b"".join(frames[: count + 1]).count(b"\n")


@pytest.mark.parametrize("route", ["/completion", "/v1/messages", "/v1/responses"])
def test_openais_done_ends_no_other_dialect(person, ours, foreign, route):
    frames, _ = real_frames(ours, route)
    foreign.answer = sending(frames[0] + b"data: [DONE]\n\n")
    response = ask(person, route)
    assert "before its end" in error_of(response) and "[DONE]" not in response.text


@pytest.mark.parametrize("route", ["/completion", "/v1/completions"])
@pytest.mark.parametrize("several", [{"n": 2}, {"prompt": ["Hi", "Ho"]}], ids=str)
def test_every_reply_of_a_stream_must_end(person, ours, foreign, route, several):
    say(ours, "One")
    frames, _ = real_frames(ours, route, **several)
    frames = [frame for frame in frames if b"[DONE]" not in frame]
    foreign.answer = sending(b"".join(frames))
    assert error_of(ask(person, route, **several)) is None
    foreign.answer = sending(b"".join(frame for frame in frames if b'"index":0' in frame))
    assert "before its end" in error_of(ask(person, route, **several))


def test_a_translated_stream_that_is_cut_does_not_say_stop(person, other):
    def answer(call):
        if call.path != "/v1/completions":
            return call.as_openai()
        return call.open_stream(), call.chunk("One"), call.send(b"")

    other.answer = answer
    response = ask(person, "/completion", "llama.cpp")
    first, last = events(response.content)
    assert (first["content"], first["stop"], last["error"]["code"]) == ("One", False, 502)


def test_a_translated_reply_with_no_choice_does_not_say_stop(person, other):
    def answer(call):
        return call.reply({"choices": []}) if call.path == "/v1/completions" else call.as_openai()

    other.answer = answer
    assert ask(person, "/completion", "llama.cpp", stream=False).status_code == 502


def test_a_choice_of_fields_does_not_hide_a_streams_end(person, ours):
    response = ask(person, "/completion", "ours", response_fields=["content"])
    first, *_, last = events(response.content)
    assert (first["stop"], last, text_of(response)) == (False, {"content": ""}, TEXT)


NO_REPLIES = {
    "plain text": sending(b"Hello there.", "text/plain"),
    "paragraphs": sending(b"Hello\n\nthere.\n\n", "text/plain"),
    "a page": sending(b"<style>\n\np {}\n\n</style>", "text/html"),
    "nothing": sending(b""),
    "no lines": sending(b"", "application/x-ndjson"),
    "no length": lambda call: call.reply(b""),
    "a comment": sending(b": ping\n\n"),
    "only the end": sending(b"data: [DONE]\n\n"),
    "text as data": sending(b"data: Hello\n\n"),
    "other events": sending(b'data: {"status":"ok"}\n\n'),
    "other JSON": lambda call: call.reply({"status": "ok"}),
    "an empty list": lambda call: call.reply([]),
    "no choice in any event": sending(b'data: {"choices":[]}\n\ndata: [DONE]\n\n'),
}


@every_route
@both_ways
def test_an_answer_that_is_not_the_dialects_is_502_and_free(person, foreign, route, stream):
    for name, foreign.answer in NO_REPLIES.items():
        response = ask(person, route, stream=stream)
        assert response.status_code == 502 and "check its URL" in response.text, name
    assert person.charged() == (0, 0)


@pytest.mark.parametrize(
    ("route", "model"),
    [("/v1/embeddings", "embed"), ("/api/embed", "embed"), ("/rerank", "rerank")],
)
def test_a_foreign_answer_is_502_on_routes_that_never_stream(person, foreign, route, model):
    for name in ("plain text", "nothing", "other events", "other JSON"):
        foreign.answer = NO_REPLIES[name]
        assert person.post(route, json={"model": model}).status_code == 502, name


@both_ways
def test_a_reply_in_the_form_that_was_not_asked_for_is_502(person, foreign, stream):
    def answer(call):
        call.body["stream"] = not stream
        call.as_openai()

    foreign.answer = answer
    assert person.chat("foreign", stream=stream).status_code == 502


def test_an_error_with_status_200_is_502(person, foreign):
    foreign.answer = lambda call: call.reply({"error": {"message": "Out of memory"}})
    response = person.chat("foreign")
    assert response.status_code == 502 and "Out of memory" in response.text


def test_after_an_empty_stream_another_upstream_is_tried(person, foreign, other):
    foreign.answer, other.answer = NO_REPLIES["nothing"], Call.as_openai
    assert [text_of(person.chat("pair", stream=True)) for _ in range(3)] == ["One two three"] * 3


def test_a_comment_that_comes_late_keeps_the_client_waiting(person, foreign):
    def answer(call):
        call.open_stream()
        for _ in range(30):  # until the gateway hangs up
            time.sleep(HOLD_COMMENTS_S / 3)
            call.send(b": ping\n\n")

    foreign.answer = answer
    body = {"model": "foreign", "stream": True}
    with person.stream("POST", "/v1/completions", json=body) as response:
        assert next(response.iter_lines()) == ": ping"


def test_a_dialect_that_omits_a_routes_spec_cannot_start():
    forgetful = dataclasses.replace(anthropic.DIALECT, specs={"/v1/messages": None})
    with pytest.raises(TypeError, match="/v1/messages/count_tokens"):
        forgetful.register(flask.Flask(__name__))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, for text completions
@pytest.mark.parametrize(
    "wire",
    [
        b'data: {"choices":[{"finish_reason":"stop",\ndata: "text":"One"}]}\nid: 1\n\n',
        b'data: {"choices":[{"finish_reason":"stop","text":"One","logprobs":-Infinity}]}\n\n',
    ],
)
def test_an_end_is_seen_in_any_event_that_a_client_can_read(person, foreign, wire):
    foreign.answer = sending(wire)
    (chunk,) = person.openai.completions.create(model="foreign", prompt="Hi", stream=True)
    assert chunk.choices[0].text == "One"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_whole_reply_may_have_a_byte_order_mark(person, foreign, encoding):
    reply = '{"choices":[{"message":{"content":"é"}}]}'.encode(encoding)
    foreign.answer = lambda call: call.reply(reply)
    assert text_of(person.chat("foreign")) == "é"
