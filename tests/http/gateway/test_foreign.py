"""A gateway before servers of other makes, well and ill."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.http.gateway.servers import USAGE, WORDS, Call
from tests.support.scripted_server import MESSAGES, both_ways, events, text_of
from tests.support.waiting import PATIENCE_S, wait_until

TEXT = "".join(WORDS)
COUNTS = USAGE["prompt_tokens"], USAGE["completion_tokens"]


def message(response):
    return response.json()["error"]["message"]


def test_the_upstream_gets_its_own_key_name_and_path_and_nothing_of_the_clients(person, foreign):
    secrets = {"Cookie": "c=1", "X-Api-Key": "k", "Api-Key": "k", "Proxy-Authorization": "Basic k"}
    body = {"model": "tuned", "messages": MESSAGES, "unknown": {"a": None}}
    foreign.answer = lambda call: call.reply(
        {"model": "their/name", "choices": []}, **{"Set-Cookie": "s=1"}
    )
    response = person.post("/v1/chat/completions?key=k", json=body, headers=secrets)
    (call,) = foreign.calls
    assert call.path == "/team/v1/chat/completions"
    assert call.body == body | {
        "model": "their/name",
        "temperature": 0.1,
        "top_k": 7,
        "max_tokens": 50,
    }
    assert call.headers["Authorization"] == "Bearer theirs"
    assert person.key not in str(call.headers) and not any(name in call.headers for name in secrets)
    assert (
        response.json() == {"model": "tuned", "choices": []}
        and "Set-Cookie" not in response.headers
    )

    foreign.probe = lambda call: call.reply({"path": call.path})
    assert person.get("/props?model=tuned&key=k").json() == {
        "path": "/team/props?model=their%2Fname"
    }

    person.chat("foreign")
    assert "Authorization" not in foreign.calls[1].headers
    assert foreign.calls[1].body == {"model": "foreign", "messages": MESSAGES}


def test_a_requests_own_settings_win_but_not_over_the_cap(person, foreign):
    person.chat("tuned", temperature=0, max_completion_tokens=5000)
    person.chat("tuned", max_tokens=5)
    person.post("/api/chat", json={"model": "tuned", "options": {"top_k": 1, "num_predict": -1}})
    capped, short, ollama = (call.body for call in foreign.calls)
    assert (capped["temperature"], capped["max_completion_tokens"]) == (0, 50)
    assert "max_tokens" not in capped and short["max_tokens"] == 5
    assert ollama["options"] == {"temperature": 0.1, "top_k": 1, "num_predict": 50}


@pytest.mark.parametrize("with_usage", [False, True])
def test_a_stream_is_charged_by_its_usage_which_only_shows_if_asked_for(
    person, foreign, with_usage
):
    options = {"stream_options": {"include_usage": True}} if with_usage else {}
    response = person.chat("foreign", "word " * 100, stream=True, **options)
    assert person.charged() == COUNTS
    assert text_of(response) == TEXT and response.text.endswith("data: [DONE]\n\n")
    assert ("usage" in response.text) == with_usage
    assert person.replies() == [[TEXT]]


@pytest.mark.parametrize(
    ("route", "model", "reply", "counts"),
    [
        ("/v1/chat/completions", "foreign", {"choices": [], "usage": USAGE}, COUNTS),
        (
            "/v1/responses",
            "foreign",
            {"output": [], "usage": {"input_tokens": 7, "output_tokens": 3}},
            (7, 3),
        ),
        (
            "/v1/messages",
            "foreign",
            {
                "content": [],
                "usage": {"input_tokens": 2, "cache_read_input_tokens": 5, "output_tokens": 3},
            },
            (7, 3),
        ),
        ("/api/chat", "foreign", {"done": True, "prompt_eval_count": 7, "eval_count": 3}, (7, 3)),
        (
            "/infill",
            "foreign",
            [{"index": i, "tokens_evaluated": 7, "tokens_predicted": 3} for i in range(2)],
            (14, 6),
        ),
        (
            "/v1/embeddings",
            "embed",
            {"data": [], "usage": {"prompt_tokens": 7, "total_tokens": 7}},
            (7, 0),
        ),
        ("/api/embed", "embed", {"embeddings": [], "prompt_eval_count": 7}, (7, 0)),
        ("/v1/rerank", "rerank", {"results": [], "usage": {"total_tokens": 7}}, (7, 0)),
        # With no usage, or nonsense in its place, four bytes count as a token.
        ("/v1/completions", "foreign", {"choices": [{"text": "word" * 6}]}, (10, 6)),
        ("/v1/completions", "foreign", {"choices": 1, "usage": {"prompt_tokens": -5}}, (10, 0)),
    ],
)
def test_each_dialects_usage_is_read(person, foreign, route, model, reply, counts):
    foreign.answer = lambda call: call.reply(reply)
    assert person.post(route, json={"model": model, "prompt": "word" * 10}).json() == reply
    assert person.charged() == counts


def test_llama_vims_choice_of_fields_does_not_hide_the_counts(person, foreign):
    whole = {"content": "x", "tokens_evaluated": 7, "tokens_predicted": 3}
    foreign.answer = lambda call: call.reply({k: whole[k] for k in call.body["response_fields"]})
    response = person.post("/infill", json={"model": "foreign", "response_fields": ["content"]})
    assert (response.text, person.charged()) == ('{"content":"x"}', (7, 3))


def test_a_stream_may_come_byte_by_byte_with_crlf_and_comments(person, foreign):
    chunk = {
        "choices": [{"delta": {"content": "é\u2028"}, "finish_reason": "stop"}],
        "usage": USAGE,
    }
    wire = f": hello\r\n\r\ndata:{json.dumps(chunk, ensure_ascii=False)}\r\n\r\ndata: [DONE]\r\n"

    def answer(call):
        call.open_stream()
        for byte in wire.encode():
            call.send(bytes([byte]))
        call.send(b"")

    foreign.answer = answer
    (only,) = person.openai.chat.completions.create(model="foreign", messages=MESSAGES, stream=True)
    assert (only.choices[0].delta.content, person.charged()) == ("é\u2028", COUNTS)


@both_ways
def test_the_plainest_server_will_do(person, stream):
    assert text_of(person.chat("plain", "word" * 10, stream=stream)) == "One"
    assert person.charged() == (12, 1)  # estimated, with the role


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_stream_ends_at_done_though_the_connection_stays(person, foreign, is_chunked):
    wire = b'data: {"choices":[{"delta":{"content":"One"}}]}\n\ndata: [DONE]\n\n'

    def answer(call):
        if is_chunked:
            call.open_stream(), call.send(wire)
        else:
            call.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + wire)
        call.fall_silent()

    foreign.answer = answer
    assert person.chat("foreign", stream=True).content == wire


def test_a_token_does_not_wait_with_the_ending_that_came_beside_it(person, foreign):
    token = b'data: {"choices":[{"text":"One"}]}'
    ending = b'data: {"choices":[{"finish_reason":"stop"}]}'

    def answer(call):
        call.open_stream(), call.send(b"%b\n\n%b\n\n" % (token, ending)), call.fall_silent()

    foreign.answer = answer
    body = {"model": "foreign", "prompt": "Hi", "stream": True}
    with person.stream("POST", "/v1/completions", json=body) as response:
        assert next(response.iter_bytes()) == token + b"\n\n"


def begin_and(then):
    def answer(call):
        call.open_stream()
        for word in WORDS:
            call.chunk(word)
        then(call)

    return answer


def test_a_dropped_stream_is_cancelled_and_estimated(person, foreign):
    foreign.answer = begin_and(Call.fall_silent)
    body = {"model": "foreign", "prompt": "word" * 10, "stream": True}
    with person.stream("POST", "/v1/completions", json=body) as response:
        next(line for line in response.iter_lines() if "three" in line)
    foreign.hang_ups.get(timeout=PATIENCE_S)
    assert person.settled() == (10, 3)


def test_a_dropped_whole_request_is_cancelled(person, foreign):
    foreign.answer = Call.fall_silent
    connection = person.begin("/v1/completions", {"model": "foreign", "prompt": "Hi"})
    wait_until(lambda: foreign.calls)
    connection.close()
    foreign.hang_ups.get(timeout=PATIENCE_S)


@pytest.mark.parametrize("sends_headers", [False, True])
def test_silence_is_504_and_costs_nothing(person, foreign, sends_headers):
    foreign.answer = lambda call: (sends_headers and call.open_stream(), call.fall_silent())
    response = person.chat("hasty", stream=True)
    assert response.status_code == 504 and "silent for 0.3 s" in message(response)
    foreign.hang_ups.get(timeout=PATIENCE_S)
    assert person.charged() == (0, 0)


def cut_without_chunks(call):
    call.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    call.wfile.write(b'data: {"choices":[{"delta":{"content":"One"}}]}\n\ndata: {"cho')
    call.die()


@pytest.mark.parametrize("answer", [begin_and(Call.die), cut_without_chunks])
def test_a_stream_that_breaks_ends_in_an_error_and_is_not_tried_again(
    person, foreign, other, answer
):
    foreign.answer = other.answer = answer
    first, *_, last = events(person.chat("pair", stream=True).content)
    assert first["choices"][0]["delta"]["content"] == "One" and last["error"]["code"] == 502
    assert len(foreign.calls + other.calls) == 1


FAILURES = {
    "hangs up": Call.die,
    "hangs up after its headers": lambda call: (call.open_stream(), call.die()),
    "cuts a whole reply": lambda call: (
        call.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{}"),
        call.die(),
    ),
    "is no HTTP server": lambda call: (call.wfile.write(b"SSH-2.0\r\n"), call.die()),
    **{code: lambda call, s=code: call.reply({}, s) for code in (401, 404, 429, 500, 502, 503)},
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_before_the_first_byte_goes_to_another_upstream(person, foreign, other, failure):
    def fail_first(call):
        is_first = not victims or victims[0] is call.server
        victims.append(call.server)
        (FAILURES[failure] if is_first else Call.as_openai)(call)

    victims = []
    foreign.answer = other.answer = fail_first
    assert text_of(person.chat("pair", stream=True)) == TEXT
    assert foreign.calls and other.calls
    assert person.charged() == COUNTS


@pytest.mark.parametrize(
    ("status", "body", "expected", "words"),
    [
        (401, {"error": {"message": "Bad key: theirs"}}, 502, "check upstream_api_key"),
        (402, {}, 502, "the gateway's key"),
        (307, {}, 502, "no redirect is followed"),
        (404, {"error": {"message": "No such model"}}, 502, "has no model their/name"),
        (404, {"detail": "Not Found"}, 501, "has no route /v1/chat/completions"),
        (429, {"error": "Slow down"}, 429, "Slow down"),
        (503, {"error": {"message": "Loading model"}}, 503, "Loading model"),
        (400, {"error": {"message": "Bad temperature"}}, 400, "Bad temperature"),
        (500, b"<html>", 500, "status 500"),
        (200, b"<html>", 502, "did not answer with JSON"),
    ],
)
def test_an_upstreams_refusal_names_its_cause(
    person, foreign, other, status, body, expected, words
):
    foreign.answer = lambda call: call.reply(body, status, Location=f"{other.url}/v1/completions")
    response = person.chat("tuned")
    assert response.status_code == expected and words in message(response)
    assert "theirs" not in response.text and not other.calls
    assert person.charged() == (0, 0)


def test_a_missing_route_is_named_in_the_clients_dialect(person, foreign):
    response = person.post("/api/chat", json={"model": "foreign", "messages": MESSAGES})
    assert response.status_code == 501 and "has no route /api/chat" in response.json()["error"]


def test_connections_are_kept_and_a_stale_one_is_no_failure(person, foreign):
    for _ in range(4):
        person.chat("foreign", stream=True).raise_for_status()
    assert len({call.port for call in foreign.calls}) <= 2  # A probe may borrow one.
    foreign.answer = lambda call: (call.as_openai(), call.die())
    assert [text_of(person.chat("foreign")) for _ in range(3)] == [TEXT] * 3


def test_it_is_503_only_when_none_is_up(person, foreign):
    assert [text_of(person.chat("half")) for _ in range(3)] == [TEXT] * 3
    response = person.chat("nowhere")
    assert response.status_code == 503 and "Connection refused" in message(response)


def test_probes_take_an_upstream_out_and_bring_it_back(person, foreign, other):
    def reaches_other():
        other.calls.clear()
        for _ in range(4):
            person.chat("pair").raise_for_status()
        return bool(other.calls)

    wait_until(reaches_other)
    other.probe = lambda call: call.reply({}, 503)
    wait_until(lambda: not reaches_other())
    other.probe = Call.list_models
    wait_until(reaches_other)


def test_a_conversation_stays_on_its_upstream(person, foreign, other):
    wait_until(lambda: person.chat("pair") and foreign.calls and other.calls)
    foreign.reset(), other.reset()
    topics = ["apples ", "boats ", "clouds ", "drums ", "eagles "]
    for turn in range(1, 4):
        for topic in topics:
            person.chat("pair", topic * 20 * turn)
    seen = [
        {c.body["messages"][0]["content"].split()[0] for c in s.calls} for s in (foreign, other)
    ]
    assert sorted(map(len, seen)) == [2, 3]


def test_a_hot_prefix_does_not_pile_onto_one_upstream(person, foreign, other):
    wait_until(lambda: person.chat("pair") and foreign.calls and other.calls)
    foreign.reset(), other.reset()

    def answer_when_all_have_come(call):
        wait_until(lambda: len(foreign.calls + other.calls) == 12)
        call.as_openai()

    foreign.answer = other.answer = answer_when_all_have_come
    with ThreadPoolExecutor(12) as threads:
        replies = threads.map(lambda _: text_of(person.chat("pair", "same " * 99)), range(12))
        assert list(replies) == [TEXT] * 12
    assert len(foreign.calls) in (5, 6, 7)


@both_ways
def test_https_needs_a_trusted_certificate(person, stream):
    assert text_of(person.chat("secure", stream=stream)) == TEXT
    response = person.chat("forged", stream=stream)
    assert response.status_code == 503 and "certificate" in message(response)


@both_ways
def test_completion_is_translated_for_an_upstream_that_lacks_it(person, other, stream):
    asked = {"model": "llama.cpp", "prompt": "Hi", "stream": stream, "stop": ["x"], "top_p": 0.5}
    response = person.post("/completion", json=asked | {"n_predict": 9, "mirostat": 0, "seed": -1})
    assert (text_of(response), person.charged()) == (TEXT, COUNTS)
    *partial, last = events(response.content) if stream else [response.json()]
    assert all(event["stop"] is False for event in partial) and "[DONE]" not in response.text
    assert (last["stop"], last["stop_type"], last["tokens_predicted"]) == (True, "limit", 5)
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    assert other.calls[-1].body == asked | {"max_tokens": 9} | usage

    response = person.post("/completion", json=asked | {"grammar": 'root ::= "a"'})
    assert response.status_code == 400
    assert "grammar" in message(response) and "only OpenAI's API" in message(response)
