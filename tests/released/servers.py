"""The servers that are recorded and tested. They are started and asked only as a user would."""

import contextlib
import json
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.released import puppet, shapes
from tests.support import hf_models
from tests.support.servers import LLAMA_SERVE, Server
from tests.support.waiting import PATIENCE_S

API_KEY, SECRET = "key-of-the-operator", "secret-of-the-gateway"
TEAM = """
database = "sqlite:///team.db"
log_dialogs = true
api_key = ["{api_key}"]
registration_secret = "{secret}"
cors_origins = ["https://editor.example"]
device = "cpu"
threads = 1

[models.chat]
model = "puppet"
aliases = ["gpt-4o"]
backend = "reference"
temperature = 0
max_batch_size = 4

[models.embed]
model = "embed"

[models.rank]
model = "rank"

[models.far]
upstreams = ["{peer}"]
"""
# The keys that recorded requests name, with their limits.
KEYS = {"spent": ["--quota", "0"], "busy": ["--max_requests", "1"]}
# It notes its arguments and builds nothing, so the server falls back to the reference back end.
COMPILER = '#!/bin/sh\necho "$@" >>"$0.log"\ncase "$*" in *" -E "*) exit 0 ;; esac\nexit 1\n'


class Peer(ThreadingHTTPServer):
    """Stands in for the other machine: an upstream, a member or a gateway."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _PeerHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heartbeats, self.held = queue.Queue(), queue.Queue()


class _PeerHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, {"status": "ok"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/gateway/register":
            self.server.heartbeats.put({"authorization": self.headers["Authorization"], **body})
            return self._answer(200, {"refusals": [], "unreachable": ""})
        if body.get("prompt") == "Hold":
            self.server.held.put(release := threading.Event())
            release.wait(PATIENCE_S)
        return self._answer(503, {"error": {"message": "Full"}})

    def _answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def peer():
    with Peer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def team(folder, peer, run):
    """A gateway with keys, a model of each kind and an upstream. Await it with `wait_ready`."""
    puppet.write(folder / "puppet")
    hf_models.write(folder / "embed", "AutoModel", "bert", "bert")
    hf_models.write(
        folder / "rank", "AutoModelForSequenceClassification", "bert", "bert", num_labels=1
    )
    (folder / "team.toml").write_text(TEAM.format(api_key=API_KEY, secret=SECRET, peer=peer.url))
    for name, limits in KEYS.items():
        words = ["keys", "add", name, "--key", name, *limits, "--config", "team.toml"]
        assert run(folder, words).status == 0
    return Server(LLAMA_SERVE, "--config", folder / "team.toml", "--ranks", 1)


def lone(folder, peer):
    """One model, registered with `peer`, on the database `old.db`, and set up by variables."""
    cached = folder / "hf/hub/models--released--puppet"
    puppet.write(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    (folder / "compiler").write_text(COMPILER)
    (folder / "compiler").chmod(0o755)
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_HOME": str(folder / "hf"),
        "HF_HUB_OFFLINE": "1",
        "CXX": str(folder / "compiler"),
        "LLAMA_SERVE_CPU_FLAGS": "-DFROM_THE_VARIABLE",
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    flags = [
        *("--model", "released/puppet", "--aliases", "gpt-4o", "--temperature", 0),
        *("--device", "cpu", "--threads", 1, "--max_batch_size", 4, "--log_dialogs"),
        *("--database", folder / "old.db", "--api_key", API_KEY),
        *("--register", peer.url, "--registration_secret", SECRET),
    ]
    return Server(LLAMA_SERVE, *flags, env=env)


def send(server, route, body=None, key=API_KEY, headers=None):
    """`route` is a method and a path. A body that is a text is sent as it is."""
    method, path = route.split(" ")
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
    content = body if body is None or isinstance(body, str) else json.dumps(body)
    return server.http.request(method, server.url + path, content=content, headers=headers)


def replay(server, peer, request):
    """Send a recorded request, and give the facts of its reply."""
    # The peer has another port in each run, so a recording has placeholders for it.
    text = json.dumps(request).replace('"PEER_PORT"', str(peer.server_port))
    request = json.loads(text.replace("PEER_URL", peer.url))
    with _one_request_running(server, peer, request.get("key")):
        return shapes.of_response(send(server, **request))


@contextlib.contextmanager
def _one_request_running(server, peer, key):
    """Take up the only place of the key `busy`, with a request that the upstream holds."""
    if key != "busy":
        yield
        return
    with ThreadPoolExecutor() as pool:
        pool.submit(send, server, "POST /v1/completions", {"model": "far", "prompt": "Hold"}, key)
        release = peer.held.get(timeout=PATIENCE_S)
        try:
            yield
        finally:
            release.set()


def metrics(server):
    return shapes.of_metrics(send(server, "GET /metrics").text)
