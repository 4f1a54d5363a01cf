"""The commands as an operator runs them, and the routes as their clients count them."""

import contextlib
import http.client
import io
import itertools
import json
import queue
import sqlite3
from collections import Counter
from pathlib import Path

import psycopg

from llama_serve.accounts.charges import Charge, record
from llama_serve.accounts.command import main
from llama_serve.accounts.database import Database
from tests.support.scripted_server import END, MESSAGES, Server
from tests.support.waiting import PATIENCE_S

WORDS = [*range(1000, 1007)]  # whole words in SmolLM2's vocabulary
UNSCRIPTED = 404  # as a seed: the test answers the job itself
ROUTES = {  # each with the least that it takes
    "/completion": {"prompt": "Hi there"},
    "/infill": {"input_prefix": "Hi there", "input_suffix": "!"},
    "/generate": {"prompt": "Hi there"},
    "/v1/engines/smol/completions": {"prompt": "Hi there"},
    "/v1/completions": {"prompt": "Hi there"},
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 100},
    "/v1/responses": {"input": "Hi there"},
    "/api/chat": {"messages": MESSAGES},
    "/api/generate": {"prompt": "Hi there", "raw": True},
}
_names = (f"person{number}" for number in itertools.count())


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, arguments)]) == 0
    return printed.getvalue()


def connect(url):
    """Through the database's own driver, with none of our code."""
    if url.startswith("sqlite"):
        path = url.removeprefix("sqlite:///").partition("?")[0]
        return contextlib.closing(sqlite3.connect(path, isolation_level=None))
    return psycopg.connect(url, autocommit=True)


def load_first_format(url):
    """Fill an empty database as the first release left it. Never change the dumps."""
    kind = url.partition(":")[0]
    dump = (Path(__file__).parent / f"dumps/0001_{kind}.sql").read_text()
    with connect(url) as connection:
        (connection.executescript if kind == "sqlite" else connection.execute)(dump)


class Person:
    def __init__(self, url, *limits):
        self.url, self.name = url, next(_names)
        self.key = self.run("keys", "add", *limits).strip()
        self.headers = {"Authorization": f"Bearer {self.key}"}

    def run(self, *arguments):
        return run(*arguments, "--database", self.url, self.name)

    def charged(self):
        """Prompt and completion tokens. The key's own count must agree with its charges."""
        with connect(self.url) as connection:
            used, *sums = connection.execute(
                "SELECT used, coalesce(sum(prompt_tokens), 0), coalesce(sum(completion_tokens), 0) "
                "FROM api_keys LEFT JOIN charges ON key_id = api_keys.id "
                f"WHERE name = '{self.name}' GROUP BY used"
            ).fetchone()
        assert used == sum(sums)
        return tuple(sums)

    def listed(self):
        rows = json.loads(run("keys", "list", "--json", "--database", self.url))
        return next(row for row in rows if row["name"] == self.name)

    def column(self, name):
        with connect(self.url) as connection:
            query = f"SELECT {name} FROM api_keys WHERE name = '{self.name}'"
            return connection.execute(query).fetchone()[0]

    def set_time(self, column, time_in_utc):
        """Move one of the key's times, in place of waiting for the clock."""
        time = time_in_utc if self.url.startswith("sqlite") else f"{time_in_utc}+00"
        with connect(self.url) as connection:
            connection.execute(
                f"UPDATE api_keys SET {column} = '{time}' WHERE name = '{self.name}'"
            )

    def charge(self, num_tokens, started_at, model="chat"):
        """Record a request as if it had been served at that time."""
        charge = Charge(
            self.column("digest"), "/completion", model, num_tokens, started_at=started_at
        )
        with contextlib.closing(Database(self.url)) as database, database.writing() as connection:
            record(connection, [charge])

    def dialogs(self):
        return [json.loads(line) for line in self.run("dialogs").splitlines()]


class TeamServer(Server):
    """Its engine says that each prompt's first token was cached, which dialects count apart."""

    def __init__(self, **settings):
        self.unanswered = queue.Queue()
        super().__init__(**settings)
        self.script = [*WORDS, END]

    def _play(self, job, script):
        if (job.sampling.seed or 0) < UNSCRIPTED:  # Each further choice adds 1.
            super()._play(job, script)
        else:
            self.unanswered.put(job)

    def emit(self, job, tokens, finish=None, **more):
        super().emit(job, tokens, finish, **{"num_cached_tokens": 1} | more)

    def ask(self, person, route="/completion", **fields):
        body = json.dumps(ROUTES.get(route, {}) | {"stream": False} | fields)
        return self.http.post(route, content=body, headers=person.headers)

    @contextlib.contextmanager
    def waiting(self, person, route="/completion", **fields):
        """A request that the test answers itself. The client hangs up when the block ends."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        with contextlib.closing(connection):
            body = json.dumps(ROUTES[route] | {"stream": True, "seed": UNSCRIPTED} | fields)
            connection.request("POST", route, body, person.headers)
            yield connection, self.unanswered.get(timeout=PATIENCE_S)

    def end(self):
        """Stop it, and give back what it has printed."""
        self.close_pipe()
        self.http.close()
        try:
            return self.process.communicate(timeout=PATIENCE_S)[0].decode()
        finally:
            self.process.kill()


def objects(body):
    """The JSON of a whole reply, of server-sent events, or of Ollama's lines."""
    lines = [line.removeprefix("data: ") for line in body.splitlines()]
    values = [json.loads(line) for line in lines if line.startswith(("{", "[{"))]
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def usage_of(response):
    """Prompt and completion tokens, as the dialect's own clients read them."""
    assert response.status_code == 200, response.text
    items = objects(response.text)
    if finals := [item for item in items if item.get("stop")]:
        return total((item["tokens_evaluated"], item["tokens_predicted"]) for item in finals)
    if items[-1].get("done"):
        return items[-1]["prompt_eval_count"], items[-1]["eval_count"]
    usages = [item.get("response", item).get("usage") for item in items]
    usage = Counter([*filter(None, usages)][-1])
    inputs = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    return sum(usage[name] for name in inputs), usage["completion_tokens"] + usage["output_tokens"]


def total(usages):
    return tuple(map(sum, zip((0, 0), *usages, strict=True)))
