"""One gateway with a database serves most tests, with a model for each arrangement of upstreams."""

import contextlib
import http.client
import json
import queue
import socket
import subprocess
import uuid
from types import SimpleNamespace

import httpx
import openai
import pytest

from llama_serve.accounts import keys, reports
from llama_serve.accounts.database import Database
from llama_serve.config.settings import Settings
from tests.http.api.dialects import say
from tests.http.gateway.servers import Foreign, Node, Plain
from tests.support.waiting import PATIENCE_S, wait_until


class Person(httpx.Client):
    """A client of the gateway with a personal key, and so with a ledger of its own."""

    def __init__(self, gateway, database, quota=None):
        self.name, self.key = uuid.uuid4().hex, keys.new_secret()
        self.url, self._database = gateway.url, database
        with database.writing() as connection:
            keys.add(connection, self.name, self.key.encode(), quota, None)
        headers = {"Authorization": f"Bearer {self.key}"}
        # It speaks plain HTTP, and loading certificates would take longer than most tests.
        super().__init__(
            base_url=self.url, headers=headers, timeout=PATIENCE_S, trust_env=False, verify=False
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, http_client=self
        )

    def chat(self, model, text="Hi", **fields):
        body = {"model": model, "messages": [{"role": "user", "content": text}]}
        return self.post("/v1/chat/completions", json=body | fields)

    def begin(self, route, body):
        """Send a request, and leave reading the response to the caller."""
        connection = http.client.HTTPConnection(self.base_url.netloc.decode(), timeout=PATIENCE_S)
        connection.request("POST", route, json.dumps(body), {"Authorization": f"Bearer {self.key}"})
        return connection

    def _report(self, report):
        with self._database.reading() as connection:
            return list(report(connection, reports.Selection(self.name)))

    def charged(self):
        rows = self._report(reports.usage)
        return tuple(
            sum(row[f"{kind}_tokens"] for row in rows) for kind in ("prompt", "completion")
        )

    def replies(self):
        return [dialog["replies"] for dialog in self._report(reports.logged_dialogs)]

    def settled(self):
        """What a request that was dropped has cost in the end."""
        wait_until(self.replies)
        return self.charged()


@pytest.fixture(scope="session")
def nowhere():
    """The URL of a port that is ours, and refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture(scope="session")
def world(tmp_path_factory, nowhere):
    folder = tmp_path_factory.mktemp("gateway")
    trusted, untrusted = (_certificate(folder / name) for name in ("trusted.pem", "untrusted.pem"))
    with contextlib.ExitStack() as stack:
        ours = Node(api_key=("inner",))
        stack.callback(ours.stop)
        a, b, secure, forged = (
            stack.enter_context(Foreign(certificate))
            for certificate in (None, None, trusted, untrusted)
        )
        plain = stack.enter_context(Foreign(handler=Plain))
        to_ours = {"upstreams": (ours.url,), "model": "smol", "upstream_api_key": "inner"}
        tables = {
            "ours": to_ours,
            "ours-hasty": to_ours | {"upstream_timeout": 1.5},
            "foreign": {"upstreams": (a.url,)},
            "plain": {"upstreams": (plain.url,)},
            "hasty": {"upstreams": (a.url,), "upstream_timeout": 0.3},
            "brisk": {"upstreams": (a.url,), "upstream_timeout": 1.3},
            "pair": {"upstreams": (a.url, b.url)},
            "llama.cpp": {"upstreams": (b.url,)},
            "seeing": {"upstreams": (b.url,)},  # No test teaches the gateway that it lacks a route.
            "tuned": {
                "upstreams": (f"{a.url}/team/v1/",),
                "model": "their/name",
                "aliases": ("gpt-4o", "claude-*"),
                "upstream_api_key": "theirs",
                "temperature": 0.1,
                "top_k": 7,
                "max_gen_len": 50,
            },
            "half": {"upstreams": (nowhere, a.url)},
            "nowhere": {"upstreams": (nowhere,)},
            "secure": {"upstreams": (secure.url,)},
            "forged": {"upstreams": (forged.url,)},
            "embed": {"upstreams": (a.url,), "role": "embedding"},
            "rerank": {"upstreams": (a.url,), "role": "rerank"},
        }
        database = f"sqlite:///{folder / 'team.db'}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SSL_CERT_FILE", str(trusted))
            for name in ("http_proxy", "https_proxy"):  # which must be ignored
                patch.setenv(name, nowhere)
            patch.setenv("no_proxy", "")
            gateway = Node(
                database=database,
                log_dialogs=True,
                registration_secret="sesame",
                tables=tuple(Settings(alias=name, **table) for name, table in tables.items()),
            )
        stack.callback(gateway.stop)
        ours.start()
        yield SimpleNamespace(
            gateway=gateway.ready(), database=Database(database), ours=ours, foreign=a, other=b
        )


def _certificate(path):
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", f"/CN={path.stem}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", path, "-out", path]
    subprocess.run(["openssl", "req", *options.split(), *names, *files], check=True)
    return path


@pytest.fixture
def gateway(world):
    return world.gateway


@pytest.fixture
def new_person(world):
    with contextlib.ExitStack() as stack:

        def make(**limits):
            person = Person(world.gateway, world.database, **limits)
            return stack.enter_context(contextlib.closing(person))

        yield make


@pytest.fixture
def person(new_person):
    return new_person()


@pytest.fixture
def ours(world):
    """The llama_serve behind the models "ours" and "ours-hasty"."""
    server = world.ours
    say(server, "The quick brown fox")
    server.http.headers["Authorization"] = "Bearer inner"
    server.post("/completion").raise_for_status()  # By now the last test's messages have arrived.
    server.jobs, server.cancels = queue.Queue(), queue.Queue()
    return server


@pytest.fixture
def foreign(world):
    world.foreign.reset()
    return world.foreign


@pytest.fixture
def other(world):
    """Beside `foreign` in the model "pair", and alone behind "llama.cpp"."""
    world.other.reset()
    return world.other


@pytest.fixture
def new_node():
    with contextlib.ExitStack() as stack:

        def make(**settings):
            node = Node(**settings)
            stack.callback(node.stop)
            return node

        yield make
