"""Limits on a request's bytes and time, and clients that misbehave, against the real API server."""

import contextlib
import http.client
import itertools
import json
import resource
import select
import socket

import pytest

from llama_serve.ipc.messages import Output, Outputs
from tests.http.accounts.team import UNSCRIPTED, Person, TeamServer
from tests.support.waiting import PATIENCE_S, wait_until

MAX_TEXT_BYTES, MAX_BODY_BYTES = 16 * 2**20, 160 * 2**20
MAX_CONNECTIONS = 1024  # with so low a --max_queue
HEAD = b"POST /completion HTTP/1.1\r\nHost: localhost\r\n"
FLOOD_TOKENS = 100_000  # of 64 characters: more than the kernel's buffers and ours hold


@contextlib.contextmanager
def small_server(folder, **settings):
    database = f"sqlite:///{folder}/team.db"
    server = TeamServer(database=database, max_batch_size=1, max_queue=1, **settings)
    server.http.headers["Connection"] = "close"  # The tests count connections.
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    with small_server(tmp_path_factory.mktemp("patient")) as server:
        yield server


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    with small_server(tmp_path_factory.mktemp("hasty"), read_timeout=1) as server:
        yield server


def connect(server, data=b""):
    client = socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)
    client.sendall(data)
    return client


def error_from(client):
    """The status and the message. The server must then hang up."""
    with client:
        response = http.client.HTTPResponse(client)
        response.begin()
        error = json.load(response)["error"]
        assert client.recv(1) == b""
    assert error["code"] == response.status
    assert ("Retry-After" in response.headers) == (response.status == 503)
    return response.status, error["message"]


def is_healthy(server):
    return server.http.get("/health").json() == {"status": "ok"}


def padded(num_bytes):
    return b'{"prompt": "Hi"}'.ljust(num_bytes)


def test_text_may_fill_its_limit_and_no_more(server):
    assert server.http.post("/completion", content=padded(MAX_TEXT_BYTES)).status_code == 200
    response = server.http.post("/completion", content=padded(MAX_TEXT_BYTES + 1))
    assert (response.status_code, "16 MiB" in response.text) == (413, True)


def test_a_client_that_reads_nothing_while_it_sends_still_gets_the_refusal(server):
    head = HEAD + b"Content-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)
    status, message = error_from(connect(server, head + padded(MAX_TEXT_BYTES)))
    assert (status, "160 MiB" in message) == (413, True)


@pytest.mark.parametrize("expect", [b"", b"Expect: 100-continue\r\n"])
def test_a_large_body_is_refused_before_it_is_sent(server, expect):
    client = connect(server, HEAD + expect + b"Content-Length: 500000000\r\n\r\n")
    assert error_from(client)[0] == 413


def test_chunks_are_taken_up_to_the_limit(server):
    assert server.http.post("/completion", content=iter([b'{"prompt"', b':"Hi"}'])).is_success
    client = connect(server, HEAD + b"Transfer-Encoding: chunked\r\n\r\n")
    for _ in range(MAX_BODY_BYTES // 2**20):
        client.sendall(b"100000\r\n%b\r\n" % (b" " * 2**20))
    assert error_from(client)[0] == 413


def test_what_lies_between_chunks_has_the_limit_of_text(server):
    chunk = b"1;%b\r\n \r\n" % (b"a" * 2**12)
    client = connect(server, HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + chunk * 2**12)
    assert "between the chunks" in error_from(client)[1]


def test_http_level_errors_are_in_the_paths_dialect_too(server):
    with connect(server, b"POST /api/chat HTTP/1.1\r\nContent-Length: 500000000\r\n\r\n") as client:
        (response := http.client.HTTPResponse(client)).begin()
        assert json.load(response) == {"error": "The body is too large; the limit is 160 MiB"}


def test_headers_have_a_limit(server):
    assert server.http.get("/props", headers={"Cookie": "a" * 60_000}).status_code == 200
    status, message = error_from(connect(server, HEAD + b"Cookie: " + b"a" * 70_000))
    assert (status, "64 KiB" in message) == (431, True)


@pytest.mark.parametrize("depth", [128, 100_000])
def test_json_has_a_limit_on_its_depth(server, depth):
    def nested(levels):
        body = b'{"prompt": "Hi", "x": %b}' % (b"[" * levels + b"]" * levels)
        return server.http.post("/completion", content=body)

    assert nested(127).status_code == 200
    assert "the limit is 128 levels" in nested(depth).json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_brackets_in_strings_are_no_part_of_the_depth(server, encoding):
    def post(text, levels):
        nested = json.loads("[" * levels + "]" * levels)
        body = json.dumps({"prompt": "Hi", "x": text, "y": nested}, ensure_ascii=False)
        return server.http.post("/completion", content=body.encode(encoding))

    assert post('"' + "[{" * 200 + "\\", 127).status_code == 200
    assert "the limit is 128 levels" in post('"' + "]}" * 200 + "\\", 128).text


def test_a_stray_quote_that_looks_like_depth_is_named(server):
    response = server.http.post("/completion", content=b'{"prompt": "a " %b"}' % (b"[" * 200))
    assert (response.status_code, "a quote that is not escaped" in response.text) == (400, True)


def test_json_has_a_limit_on_its_arrays_objects_and_keys(server):
    # The body itself, `prompt`, `x` and its array make four.
    full = ["\\", '"' + "[{:" * 500_000, "", *[[], {"a": 0}] * 166_665, []]
    assert server.post("/completion", x=full).status_code == 200
    response = server.post("/completion", x=full, one_more=0)
    assert "the limit is 500000" in response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_a_body_with_few_values_is_read_leniently(server, encoding):
    def with_commas(count, last):
        body = b'{"prompt": "Hi", "x": [%b%b]}' % (b"1," * (count - 1), last)
        return server.http.post("/completion", content=body.decode().encode(encoding))

    assert with_commas(100_001, b"1").status_code == 200
    for last in (b"NaN", rb'"\ud83e"'):
        assert with_commas(100_000, last).status_code == 200
        assert "past 100000 commas" in with_commas(100_001, last).json()["error"]["message"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01 as in TLS\r\n\r\n",
        b"GET http://[/ HTTP/1.1\r\n\r\n",
        HEAD + b"No colon\r\n\r\n",
        HEAD + b"Content-Length: -1\r\n\r\n",
        HEAD + b"Content-Length: %b\r\n\r\n" % (b"9" * 5000),
        HEAD + b"Transfer-Encoding: gzip\r\n\r\n",
        HEAD + b"Transfer-Encoding: chunked\r\n\r\nxyz\r\n",
    ],
    ids=itertools.count(),
)
def test_what_is_not_http_gets_400(server, request_bytes):
    status, message = error_from(connect(server, request_bytes))
    assert (status, "not valid HTTP" in message) == (400, True)


@pytest.mark.parametrize("opening", [b"POST /", HEAD + b"Content-Length: 9999\r\n\r\n"])
def test_a_client_that_trickles_gets_408(hasty, opening):
    client = connect(hasty, opening)

    def is_answered():
        assert is_healthy(hasty)
        client.sendall(b"a")
        return select.select([client], [], [], 0.1)[0]

    wait_until(is_answered)
    status, message = error_from(client)
    assert (status, "--read_timeout" in message) == (408, True)


def test_a_wait_for_the_engine_or_for_the_next_request_is_no_trickle(hasty):
    with hasty.waiting(Person(hasty.settings.database), stream=False) as (waiting, job):
        idle = http.client.HTTPConnection("127.0.0.1", hasty.port, timeout=PATIENCE_S)
        idle.request("GET", "/health")
        idle.getresponse().read()
        assert error_from(connect(hasty, b"P"))[0] == 408  # So the time limit has passed.
        hasty.emit(job, [100], "length")
        idle.request("GET", "/health")
        assert (waiting.getresponse().status, idle.getresponse().status) == (200, 200)


def flood(server, job, encode):
    steps = [Output(job.id, encode("=" * 64) * 100, 0, 0.1)] * (FLOOD_TOKENS // 100)
    server.pipe.send(Outputs(steps))


def await_cancel(server, job):
    while server.next_cancel().id != job.id:
        pass


def test_a_client_that_never_reads_is_dropped_and_charged(hasty, encode):
    ann = Person(hasty.settings.database)
    with hasty.waiting(ann) as (connection, job):
        flood(hasty, job, encode)
        select.select([connection.sock], [], [], PATIENCE_S)
        for _ in range(10):
            hasty.emit(job, [100])
            assert is_healthy(hasty)
        await_cancel(hasty, job)
        wait_until(lambda: ann.charged() == (len(job.prompt), FLOOD_TOKENS + 10))
        with hasty.waiting(ann):  # One request runs, so this needs the dropped one released.
            wait_until(lambda: hasty.ask(ann).status_code == 200)
        with pytest.raises(http.client.IncompleteRead):
            connection.getresponse().read()


def test_a_client_that_never_reads_is_kept_to_its_quota(patient, encode):
    ann = Person(patient.settings.database, "--quota", FLOOD_TOKENS + 50)
    with patient.waiting(ann) as (connection, job):
        flood(patient, job, encode)
        select.select([connection.sock], [], [], PATIENCE_S)
        wait_until(lambda: patient.emit(job, [100]) or not patient.cancels.empty())
        assert patient.next_cancel().id == job.id
        wait_until(lambda: sum(ann.charged()) >= FLOOD_TOKENS + 50)
        assert b"insufficient_quota" in connection.getresponse().read()[-200:]


def test_the_queue_has_a_limit(patient):
    ann = Person(patient.settings.database)
    with patient.waiting(ann), patient.waiting(ann):
        for route in ("/completion", "/v1/messages", "/api/chat"):
            response = patient.ask(ann, route, seed=UNSCRIPTED)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            assert "--max_queue" in response.text
        assert is_healthy(patient)
    wait_until(lambda: patient.ask(ann).status_code == 200)


@contextlib.contextmanager
def crowd(server, num_clients, data):
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, 2 * num_clients), ceiling))
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(server, data)) for _ in range(num_clients)]


def test_past_the_limit_a_connection_gets_503_while_health_passes(patient):
    with crowd(patient, MAX_CONNECTIONS + 1, HEAD) as clients:
        assert is_healthy(patient)
        whole = connect(patient, HEAD + b"Content-Length: 2\r\n\r\n{}")
        for client in (whole, clients[-1]):
            status, message = error_from(client)
            assert (status, f"{MAX_CONNECTIONS} connections" in message) == (503, True)
        assert patient.http.post("/admin/requests/0/cancel").status_code == 401  # It is heard.


def test_idle_connections_give_way(patient):
    ann = Person(patient.settings.database)
    with crowd(patient, MAX_CONNECTIONS + 100, b"") as clients:
        wait_until(lambda: is_healthy(patient) and patient.ask(ann).status_code == 200)
        assert clients[0].recv(1) == b""
        clients[500].sendall(b"GET /health HTTP/1.1\r\n\r\n")  # No more went than had to.
        assert clients[500].recv(1000).startswith(b"HTTP/1.1 200")
