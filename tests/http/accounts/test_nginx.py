"""deploy/nginx.conf in a real nginx, on loopback, in front of a server without keys."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from llama_serve.api.http.large_bodies import MAX_BODY_BYTES
from tests.http.accounts.team import UNSCRIPTED, WORDS, TeamServer, objects
from tests.support.models import ROOT
from tests.support.ports import free_port
from tests.support.scripted_server import END
from tests.support.waiting import PATIENCE_S, wait_until

HOST = "llm.example.com"  # only ever in the Host header
# What Debian's own nginx.conf would supply, with every file in the test's folder.
MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    gzip on;
    include site.conf;
}
"""


def find_nginx():
    found = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is not installed")
    return found


@contextlib.contextmanager
def running_nginx(folder, upstream_port, changes=()):
    """Run the recipe with its ports and certificate filled in. Gives a maker of connections."""
    program, port, pem = find_nginx(), free_port(), folder / "site.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run(["openssl", "req", *options.split(), *files], check=True, capture_output=True)
    site = (ROOT / "deploy/nginx.conf").read_text()
    for old, new in [
        ("listen 443", f"listen 127.0.0.1:{port}"),
        ("127.0.0.1:8080", f"127.0.0.1:{upstream_port}"),
        (f"/etc/ssl/certs/{HOST}.pem", pem),
        (f"/etc/ssl/private/{HOST}.key", pem),
        *changes,
    ]:
        assert site.count(old) == 1, old
        site = site.replace(old, str(new))
    assert site.count("listen ") == 1  # so that nothing listens beyond loopback
    (folder / "site.conf").write_text(site)
    (folder / "nginx.conf").write_text(MAIN_CONFIG)
    context = ssl.create_default_context(cafile=pem)

    @contextlib.contextmanager
    def send(method, path, body=None, **headers):
        connection = http.client.HTTPSConnection(
            "127.0.0.1", port, timeout=PATIENCE_S, context=context
        )
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Host": f"{HOST}:{port}"} | headers)
            yield connection

    def is_listening():
        assert process.poll() is None, "nginx has ended; see its output"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(is_listening)
            yield SimpleNamespace(send=send, origin=f"https://{HOST}:{port}")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    server = TeamServer(allowed_hosts=(HOST,))
    try:
        yield server.start()
    finally:
        server.end()


@pytest.fixture(scope="module")
def nginx(server, tmp_path_factory):
    with running_nginx(tmp_path_factory.mktemp("nginx"), server.port) as nginx:
        yield nginx


def fetch(nginx, *request, **headers):
    with nginx.send(*request, **headers) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def unscripted(stream):
    return json.dumps({"prompt": "Hi", "stream": stream, "seed": UNSCRIPTED})


def test_each_event_arrives_before_the_next_is_made(server, nginx):
    with nginx.send("POST", "/completion", unscripted(True), **{"Accept-Encoding": "gzip"}) as sent:
        job, response = server.unanswered.get(timeout=PATIENCE_S), None
        for word in WORDS:
            server.emit(job, [word])
            response = response or sent.getresponse()
            frame = response.readline() + response.readline()
            assert json.loads(frame.removeprefix(b"data: "))["tokens"] == [word]
        server.emit(job, [END], "stop")
        assert objects(response.read().decode())[-1]["stop"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_cancels_its_job(server, nginx, stream):
    with nginx.send("POST", "/completion", unscripted(stream)) as sent:
        job = server.unanswered.get(timeout=PATIENCE_S)
        if stream:
            server.emit(job, WORDS[:1])
            assert sent.getresponse().readline()
    wait_until(lambda: server.next_cancel().id == job.id)


def test_the_largest_body_that_the_server_takes_passes(nginx):
    images = ",".join([f'"{"A" * (2**22 - 16)}"'] * (MAX_BODY_BYTES // 2**22))
    body = f'{{"content": "Hi", "images": [{images}]}}'.encode().ljust(MAX_BODY_BYTES)
    assert fetch(nginx, "POST", "/tokenize", body)[0] == 200


def test_the_page_may_call_the_server_and_a_foreign_page_may_not(nginx):
    assert fetch(nginx, "GET", "/", Accept="text/html")[0] == 200
    request = "POST", "/completion", '{"prompt": "Hi"}'
    assert fetch(nginx, *request, Origin=nginx.origin)[0] == 200
    foreign = {"Origin": "https://other.example", "X-Forwarded-Host": "other.example"}
    status, text = fetch(nginx, *request, **foreign)
    assert (status, "--cors_origins" in text) == (403, True)


@pytest.mark.parametrize(
    "path",
    [
        "/admin/requests",
        "/admin/requests/1/cancel",
        "/any/prefix/v1/admin/usage",
        "/%61dmin%2Fusage",
        "/models/load",
        "/v1/models/unload?x=1",
        "//models///load//",
        "/models/./load",
    ],
)
def test_management_does_not_pass(nginx, path):
    status, text = fetch(nginx, "POST", path, "{}")
    assert (status, json.loads(text)["error"]["message"][:9]) == (403, "The proxy")


def test_the_server_is_told_the_true_address_and_an_address_has_a_limit(tmp_path):
    """A bare socket stands in for the server, to show the request as nginx passes it on."""
    fewer = [("llama_serve 128", "llama_serve 1")]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        running_nginx(tmp_path, listener.getsockname()[1], fewer) as nginx,
        nginx.send("GET", "/v1/models", **{"X-Forwarded-For": "claimed"}),
    ):
        listener.settimeout(PATIENCE_S)
        with listener.accept()[0] as passed, passed.makefile("rb") as lines:
            lines.readline()
            assert http.client.parse_headers(lines).get_all("X-Forwarded-For") == ["127.0.0.1"]
            assert fetch(nginx, "GET", "/v1/models")[0] == 429
