"""What the API server writes to stderr: the summary, and a line for each request."""

import fcntl
import os
import pty
import re
import socket
import subprocess
import sys

import pytest

from llama_serve.api.lifecycle import announce
from llama_serve.config.settings import Settings
from tests.http.gateway.servers import Node
from tests.support.scripted_server import END, MESSAGES, Server
from tests.support.waiting import wait_until

KEY = "sk-0123456789"
DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
RELAYED_TIMES = r"first token \d+\.\d\d s, 10\.0 tokens/s, \d+\.\d\d s in all"
TIMES = rf"queued \d+\.\d\d s, {RELAYED_TIMES}"


@pytest.fixture(scope="module")
def shared_node():
    node = Node(quiet=False, api_key=(KEY,), alias="sm\x1bol")
    try:
        node.http.headers["Authorization"] = f"Bearer {KEY}"
        yield node.start()
    finally:
        node.stop()


@pytest.fixture
def node(shared_node, encode):
    shared_node.script = [*encode("The quick brown fox"), END]
    return shared_node


def line_for(node, request):
    """The one line that it adds, from its status on."""
    node.await_log("context")
    num_lines = len(node.log)
    request()
    wait_until(lambda: len(node.log) > num_lines)
    (line,) = node.log[num_lines:]
    return re.fullmatch(rf"llama-serve: {DATE} [0-9a-f]{{12}} (?:api_key#1|-) (.*)\n", line)[1]


def test_the_summary_comes_first_and_escapes_names(node):
    node.await_log("context")
    assert node.log[:2] == [
        f"llama-serve: serving at {node.url}\n",
        r"llama-serve:   sm\x1bol  chat: 2 ranks, cpu back end, bfloat16, context 256, "
        "64 requests at once, KV cache of 4096 tokens, Hermes tool calls\n",
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/completion", {}),
        ("/v1/completions", {}),
        ("/v1/chat/completions", {}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 9}),
        ("/api/chat", {"messages": MESSAGES}),
    ],
)
def test_every_dialect_gets_one_line(node, route, fields, stream):
    line = line_for(node, lambda: node.post(route, stream=stream, **fields))
    counts = rf"prompt {len(node.next_job().prompt)} \(0 cached\), reply 5"
    assert re.fullmatch(rf"200 POST {route} sm\\x1bol: {counts}, {TIMES}, end of turn", line)


def test_choices_add_up_and_the_ending_is_named(node):
    line = line_for(node, lambda: node.post("/v1/completions", prompt=[5, 6], n=2, max_tokens=3))
    assert re.search(rf"prompt 2 \(0 cached\), reply 6, {TIMES}, token limit$", line)
    assert line_for(node, lambda: node.post("/completion", stop="fox")).endswith("stop string")
    for _ in range(3):
        node.next_job()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("finish", [None, "error"])
def test_a_reply_that_breaks_off_says_why(node, stream, finish):
    def request():
        with socket.create_connection(("127.0.0.1", node.port)) as client:
            body = f'{{"prompt": [5, 6, 7], "stream": {int(stream)}}}'
            head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\n"
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            node.emit(node.next_job(), [9], finish, num_cached_tokens=2, error="private")
            if stream or finish:
                client.recv(1)
            if finish:
                wait_until(lambda: len(node.log) > num_lines)

    node.script, num_lines = None, len(node.log)
    line = line_for(node, request)
    assert line.startswith("200" if stream else "500" if finish else "499")
    if finish:
        assert "prompt 3 (2 cached), reply 1" in line
        ending = "broken off with 500" if stream else " s in all"
        assert line.endswith(f"{ending}, error: the model gave no token")
    else:
        assert line.endswith("dropped by the client")


def test_nothing_private_and_no_probe_is_logged(node):
    def probe_then_stray():
        for path in ("/health", "/v1/health", "/metrics", "/", "/page/main.js", "/page/status"):
            assert node.http.get(path).status_code == 200
        node.http.options("/completion")
        node.http.get(f"/{KEY}/v2/%1B%0A/moddels?key={KEY}")

    assert line_for(node, probe_then_stray).startswith("404 GET /*/v2/*/moddels: ")
    wrong_key = {"Authorization": "Bearer private"}
    assert line_for(node, lambda: node.http.get("/metrics", headers=wrong_key)).startswith("401")
    assert line_for(node, lambda: node.post("/completion", seed="private")).startswith("400")
    assert not re.search(f"private|{KEY}|Hi|quick", "".join(node.log))


def test_a_gateway_names_its_upstreams_and_logs_what_it_passes_on(node):
    gateway = Node(quiet=False, alias="far", upstreams=(node.url,), upstream_api_key=KEY)
    try:
        gateway.ready().post("/completion", prompt=[5, 6], stream=True)
        gateway.await_log(" POST ")
    finally:
        gateway.stop()
    assert f"llama-serve:   far  chat: passed on to {node.url}\n" in gateway.log
    assert re.search(
        rf"far: prompt 2 \(0 cached\), reply 5, {RELAYED_TIMES}\n", "".join(gateway.log)
    )
    node.next_job()


def test_a_stderr_that_is_unread_or_closed_holds_up_no_request():
    server = Server(quiet=False)
    try:
        server.script = [END]
        capacity = fcntl.fcntl(server.process.stdout, fcntl.F_SETPIPE_SZ, 4096)
        server.start()
        for _ in range(capacity // 25):  # A line is longer than 50 bytes.
            assert server.post("/completion").status_code == 200
        server.process.stdout.close()
        for _ in range(3):
            assert server.post("/completion").status_code == 200
    finally:
        server.close_pipe()
        server.http.close()
    assert server.process.wait(20) == 0


def python(code, **streams):
    code = f"import logging, sys\nfrom llama_serve.logs import *\n{code}"
    return subprocess.Popen([sys.executable, "-c", code], **streams)


def test_lost_lines_are_counted():
    code = """
start_log(never_waits=True)
for _ in range(3 * MAX_WAITING_LINES):
    logging.warning("x" * 80)
print(flush=True)
flush_log(), input(), flush_log()
logging.warning("last")
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with python(code, **pipes) as process:
        process.stdout.readline()
        printed = process.communicate(b"\n", timeout=20)[1].decode()
    num_lost = sum(map(int, re.findall(r"(\d+) lines? lost", printed)))
    assert num_lost > 4096 and num_lost + printed.count("x\n") == 3 * 4096


def test_no_socket_takes_the_place_of_a_closed_stderr():
    code = "start_log(); import socket; sys.exit(socket.socket().fileno() <= 2)"
    assert python(code, preexec_fn=lambda: os.close(2)).wait(20) == 0


def test_only_a_terminal_gets_a_progress_bar():
    code = "sys.exit(sum(progress(range(4), 'reading')))"
    with python(code, stderr=subprocess.PIPE) as process:
        assert (process.stderr.read(), process.wait()) == (b"", 6)
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as screen, os.fdopen(theirs, "wb") as terminal:
        assert python(code, stderr=terminal).wait(20) == 6
        terminal.close()
        assert b"llama-serve: reading:   0%|" in screen.read(4096)


@pytest.mark.parametrize(
    ("host", "flags", "warns"),
    [
        ("0.0.0.0", {}, True),
        ("0.0.0.0", {"api_key": ("k",)}, False),
        ("0.0.0.0", {"database": "keys.db"}, False),
        ("127.0.0.2", {}, False),
    ],
)
def test_an_open_port_with_no_key_gets_a_warning(caplog, host, flags, warns):
    with socket.socket() as bound:  # It never listens.
        bound.bind((host, 0))
        announce([], Settings(**flags), bound)
    assert ("anyone who can reach this port" in caplog.text) == warns
