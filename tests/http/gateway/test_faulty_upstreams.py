"""Upstreams that send without end, only ping, or answer with unusual headers and numbers."""

import json
import math
import time

import pytest

from llama_serve.api.gateway.http_client import MAX_FETCHED_BYTES, Peer, TooLargeError
from llama_serve.config.limits import (
    MAX_EMBEDDING_NUMBERS,
    MAX_UPSTREAM_EVENT_BYTES,
    MAX_UPSTREAM_REPLY_BYTES,
)
from tests.http.gateway.test_endings import ask, error_of, real_frames, sending
from tests.http.gateway.test_ours import every_route
from tests.support.scripted_server import both_ways, events, text_of
from tests.support.waiting import PATIENCE_S

MIB = 2**20
CHUNKED = b"HTTP/1.1 %d X\r\nTransfer-Encoding: chunked\r\n\r\n"
WORD = b'data: {"choices":[{"text":"One","finish_reason":%b}]}\n\n'


def flooding(opening, piece, limit, status=200):
    """An answer that goes on well past `limit`, unless the gateway hangs up."""

    def answer(call):
        call.wfile.write(CHUNKED % status)
        call.send(opening)
        for _ in range(limit // len(piece) + 32):
            call.send(piece)
        call.send(b"")

    return answer


@pytest.mark.parametrize(
    ("route", "stream", "status", "limit", "words"),
    [
        ("/v1/completions", True, 200, MAX_UPSTREAM_EVENT_BYTES, "an event of more than 64 MiB"),
        ("/api/chat", True, 200, MAX_UPSTREAM_EVENT_BYTES, "an event of more than 64 MiB"),
        ("/v1/messages", True, 400, MAX_UPSTREAM_EVENT_BYTES, "an error of more than 64 MiB"),
        ("/completion", False, 200, MAX_UPSTREAM_REPLY_BYTES, "a reply of more than 256 MiB"),
    ],
)
def test_an_answer_past_the_bound_is_502_and_free(
    person, foreign, route, stream, status, limit, words
):
    foreign.answer = flooding(b"data: ", b"x" * MIB, limit, status)
    response = ask(person, route, stream=stream)
    assert response.status_code == 502 and words in response.text
    assert person.charged() == (0, 0)


@pytest.mark.parametrize(
    ("opening", "piece", "words"),
    [
        (WORD % b"null", b"x" * MIB, "an event of more"),
        (WORD % b"null" + WORD % b'"stop"', b'data: {"a":"%b"}\n\n' % (b"x" * MIB), "an ending"),
    ],
    ids=["no frame end", "events after the last token"],
)
def test_a_stream_that_has_begun_is_bounded_too(person, foreign, opening, piece, words):
    foreign.answer = flooding(opening, piece, MAX_UPSTREAM_EVENT_BYTES)
    assert words in error_of(ask(person, "/v1/completions"))


@pytest.mark.parametrize(
    "headers",
    [b"A: b\r\n" * 200, b"A: " + b"b" * 100_000, b"Content-Length: 600000000\r\n\r\n"],
    ids=["many", "long", "a huge length"],
)
def test_headers_past_the_bound_are_502(person, foreign, headers):
    def answer(call):
        call.wfile.write(b"HTTP/1.1 200 OK\r\n" + headers)
        call.fall_silent()

    foreign.answer = answer
    response = person.chat("foreign")
    assert response.status_code == 502 and "more than" in response.text


def test_a_probes_reply_is_bounded(foreign):
    huge, usual = flooding(b"[", b" " * MIB, MAX_FETCHED_BYTES), foreign.probe
    foreign.probe = lambda call: (huge if call.path == "/huge" else usual)(call)
    with pytest.raises(TooLargeError):
        Peer(foreign.url).fetch("/huge", {}, PATIENCE_S)


def test_the_largest_batch_of_embeddings_passes(person, foreign):
    """Its size, that is: white space stands for most numbers, which take seconds to parse."""
    padding = b" " * len("        -0.012345678901234567,\n") * MAX_EMBEDDING_NUMBERS
    foreign.answer = lambda call: call.reply(b'{"data":[{"embedding":[%b0.5]}]}' % padding)
    response = person.post("/v1/embeddings", json={"model": "embed", "input": "Hi"})
    assert response.json()["data"] == [{"embedding": [0.5]}]


def pinging(ping, opening=b""):
    """An answer that pings for far longer than the upstream_timeout of "hasty", then just ends."""

    def answer(call):
        call.open_stream()
        for data in filter(None, [opening, *(ping.replace(b"#", b"%d" % n) for n in range(250))]):
            call.send(data)
            time.sleep(0.02)
        call.send(b"")

    return answer


COMMENT = b": ping #\n\n"
PINGS = {
    "/completion": b'data: {"content":"","stop":false}\n\n',
    "/v1/completions": b"\n\n",
    "/v1/chat/completions": b'data: {"created":#,"choices":[{"delta":{}}]}\n\n',
    "/v1/responses": b'data: {"type":"response.in_progress","sequence_number":#}\n\n',
    "/v1/messages": b'event: ping\ndata: {"type":"ping"}\n\n',
    "/api/chat": b'{"created_at":"#","message":{"content":""},"done":false}\n',
    "/api/generate": b"\n",
}


@pytest.mark.parametrize(
    ("route", "stream", "ping"),
    [
        ("/v1/chat/completions", True, COMMENT),
        ("/v1/chat/completions", True, b"d"),
        ("/v1/chat/completions", False, b" "),
        ("/v1/messages", True, PINGS["/v1/messages"]),
        ("/api/chat", True, b"\n"),
    ],
)
def test_only_pings_or_a_trickle_are_504_and_free(person, foreign, route, stream, ping):
    foreign.answer = pinging(ping)
    assert ask(person, route, "hasty", stream=stream).status_code == 504
    assert person.charged() == (0, 0)


def test_pings_do_not_cost_a_short_timeout_its_status(person, foreign):
    foreign.answer = pinging(COMMENT)
    assert ask(person, "/v1/completions", "brisk").status_code == 504


@every_route
def test_pings_in_mid_stream_end_in_the_dialects_error(person, ours, foreign, route):
    frames, _ = real_frames(ours, route)
    foreign.answer = pinging(PINGS[route], frames[0])
    assert "silent for 0.3 s" in error_of(ask(person, route, "hasty"))


def test_the_same_token_again_and_again_is_progress(person, foreign):
    def answer(call):
        call.open_stream()
        for _ in range(25):
            call.chunk("a")
            time.sleep(0.02)
        call.chunk("", "stop")
        call.send(b"")

    foreign.answer = answer
    assert text_of(person.chat("hasty", stream=True)) == "a" * 25


def test_pings_after_the_end_do_not_hold_a_reply_back(person, foreign):
    def answer(call):
        try:
            pinging(COMMENT, WORD % b'"stop"' + b"data: [DONE]\n\n")(call)
        except OSError:
            foreign.hang_ups.put(call.path)

    foreign.answer = answer
    assert text_of(ask(person, "/v1/completions")) == "One"
    foreign.hang_ups.get(timeout=PATIENCE_S)


DATE = "Wed, 21 Oct 2099 07:28:00 GMT"


@pytest.mark.parametrize(
    ("status", "sent", "expected"),
    [
        (429, "37", "37"),
        (503, DATE, DATE),
        (529, "37", "37"),  # Anthropic's "overloaded", whose body is passed on as it is
        (401, "37", None),  # That status is about the gateway's key.
        *((429, bad, "1") for bad in ("-5", "soon", "²", "9" * 30, "1\r\n X-Folded: 1")),
    ],
)
def test_a_valid_retry_after_is_passed_on(person, foreign, status, sent, expected):
    foreign.answer = lambda call: call.reply({}, status, **{"Retry-After": sent})
    for route in ("/v1/chat/completions", "/v1/messages", "/api/chat"):
        assert ask(person, route).headers.get("Retry-After") == expected


@both_ways
@pytest.mark.parametrize(("text", "num_others"), [("é", 0), ("One", 150_000)])
def test_logprobs_that_are_not_finite_are_passed_on(person, foreign, stream, text, num_others):
    logprobs = [-math.inf, math.inf, math.nan, *[-1.5] * num_others]
    choice = {"text": text, "finish_reason": "stop", "logprobs": {"token_logprobs": logprobs}}
    wire = json.dumps({"choices": [choice]}).encode()
    foreign.answer = sending(b"data: %b\n\n" % wire if stream else wire)
    response = ask(person, "/v1/completions", stream=stream)
    assert response.status_code == 200
    (reply,) = events(response.content) if stream else [response.json()]
    assert json.dumps(reply).encode() == wire
