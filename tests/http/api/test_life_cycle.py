"""The API server as a process: loading, keys, overload, disconnects and the end."""

import json
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from llama_serve.ipc.messages import Failed, Loaded
from tests.support import text_folders
from tests.support.scripted_server import END, ROUTES, events, text_of
from tests.support.waiting import PATIENCE_S, wait_until


def test_everything_is_503_until_the_ranks_are_ready(new_server):
    server = new_server()
    loading = {"code": 503, "message": "Loading model", "type": "unavailable_error"}
    assert server.http.get("/health").json() == {"error": loading}
    assert server.load() == Loaded()
    for response in (server.http.get("/health"), server.post("/completion")):
        assert (response.status_code, response.json()) == (503, {"error": loading})
        assert response.headers["Retry-After"] == "1"


def test_a_bad_tokenizer_is_reported_to_the_engine(new_server, tmp_path):
    text_folders.write_folder(tmp_path, {"broken.model": b"\x0a\x05ab"})
    answer = new_server(tokenizer_path=str(tmp_path / "broken.model")).load()
    assert isinstance(answer, Failed)
    assert "broken.model" in answer.reason


def test_the_api_server_imports_neither_torch_nor_transformers():
    code = "import sys, llama_serve.api.__main__; print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_threads_do_not_each_keep_what_a_long_prompt_needed(new_server):
    server = new_server().start()
    sizes = []
    for _ in range(16):  # waitress's threads take requests in turn.
        assert server.post("/completion", prompt="far too long " * 8000).status_code == 400
        sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert max(sizes) - max(sizes[:3]) < 20 * 2**20, sizes


def test_signals_are_left_to_rank_0(server):
    for number in (signal.SIGINT, signal.SIGTERM):
        server.process.send_signal(number)
    assert text_of(server.post("/completion")) == "The quick brown fox"


def test_when_the_pipe_closes_waiting_clients_are_told_and_the_process_ends(new_server):
    server = new_server().start()
    server.script = None
    streams = [server.begin(route, stream=True) for route in ROUTES]
    plain = server.begin("/completion")
    for _ in range(len(streams) + 1):
        server.emit(server.next_job(), [100])
    server.close_pipe()

    for connection in streams:
        *delivered, last = events(connection.getresponse().read())
        assert delivered
        assert last["error"]["code"] == 503
    assert plain.getresponse().status == 503
    server.process.wait(PATIENCE_S)
    with pytest.raises(httpx.TransportError):
        server.http.get("/health")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_decoding", [False, True])
def test_a_disconnect_cancels_the_job(server, route, stream, is_decoding):
    server.script = None
    connection = server.begin(route, stream=stream)
    job = server.next_job()
    if is_decoding:
        server.emit(job, [100])
    connection.close()
    assert server.next_cancel().id == job.id
    server.emit(job, [101])  # one that was already on its way


def test_a_client_that_does_not_read_holds_up_nobody(server, encode):
    script, server.script = server.script, None
    connection = server.begin("/completion", stream=True)
    job = server.next_job()
    # Far more than the socket's and waitress's buffers hold.
    [token], num_steps = encode("=" * 64), 2000
    for _ in range(num_steps):
        server.emit(job, [token] * 100)
    server.script = script
    assert text_of(server.post("/completion")) == "The quick brown fox"

    server.emit(job, [END], "stop")
    received = events(connection.getresponse().read())
    assert "".join(event["content"] for event in received) == "=" * 64 * 100 * num_steps
    assert len(received) < num_steps


def test_the_excess_gets_503_while_health_passes(new_server):
    server = new_server().start()
    server.script = None
    connections = [
        server.begin("/completion", prompt=[100 + i], return_tokens=True) for i in range(512)
    ]
    jobs = [server.next_job() for _ in connections]
    assert server.post("/completion").status_code == 503
    assert server.http.get("/health").json() == {"status": "ok"}

    connections.pop().close()
    wait_until(lambda: server.post("/tokenize").status_code == 200)
    for job in jobs:
        server.emit(job, job.prompt, "length")
    for i, connection in enumerate(connections):
        assert json.load(connection.getresponse())["tokens"] == [100 + i]
        connection.close()


def test_refused_requests_release_their_admission(server):
    assert {server.post("/completion", top_p=2).status_code for _ in range(520)} == {400}


def test_keys(new_server):
    server = new_server(api_key=("one", "zwö")).start()
    for headers, status in [
        ({}, 401),
        ({"Authorization": "Bearer undefined"}, 401),
        ({"Authorization": "Bearer on"}, 401),
        ({"Authorization": "Bearer one"}, 200),
        ({"X-Api-Key": "zwö".encode()}, 200),
    ]:
        assert server.http.get("/props", headers=headers).status_code == status
        assert server.http.get("/metrics", headers=headers).status_code == status
        response = server.http.post("/completion", json={"prompt": "Hi"}, headers=headers)
        assert response.status_code == status
    assert server.http.get("/v1/models").json()["error"]["type"] == "authentication_error"
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/v1/health").status_code == 200

    preflight = server.http.options("/completion", headers={"Origin": server.url})
    assert preflight.status_code == 200
    assert "Access-Control-Allow-Origin" not in preflight.headers


def test_without_keys_any_bearer_is_accepted(server):
    headers = {"Authorization": "Bearer undefined", "Content-Type": "text/plain"}
    response = server.http.post("/completion", content='{"prompt": "Hi"}', headers=headers)
    assert response.status_code == 200
