"""The timing client. It shares the server's cores, so it parses nothing while a stream runs."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from benchmarks import BenchmarkError

HOST = "127.0.0.1"
TIMEOUT_S = 600

# The two servers' defaults differ, so all are set. The high temperature keeps text from looping.
SAMPLING = {
    "temperature": 1.5,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    num_tokens: int
    seed: int
    schema: Any = None  # With a JSON schema, the reply may end before `num_tokens`.
    fields: Mapping[str, Any] = field(default_factory=dict)  # These override the body's fields.


@dataclass(frozen=True)
class Reply:
    """One reply's counts, and its times on the client's clock."""

    sent_s: float
    first_s: float
    last_s: float
    num_first_tokens: int  # one event may carry several
    num_tokens: int
    num_cached_tokens: int
    num_drafted: int = 0
    num_accepted: int = 0
    text: str = ""

    @property
    def decode_rate(self) -> float:
        """Tokens per second, from the first event on."""
        return (self.num_tokens - self.num_first_tokens) / (self.last_s - self.first_s)


def get(port: int, path: str, key: str = "") -> Any:
    with _call(port, "GET", path, key=key) as response:
        return json.load(response)


def post(port: int, path: str, body: Mapping[str, Any], key: str = "") -> Any:
    with _call(port, "POST", path, json.dumps(body), key) as response:
        return json.load(response)


def headers(key: str) -> dict[str, str]:
    return {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {key}"} if key else {}
    )


def complete_all(port: int, requests: Sequence[Request]) -> list[Reply]:
    """Send the requests at once, each on its own connection."""
    with ThreadPoolExecutor(len(requests)) as pool:
        streams = list(pool.map(lambda request: stream(port, request), requests))
    return [parse_stream(*timed) for timed in streams]


def parse_stream(sent_s: float, lines: Sequence[tuple[float, bytes]]) -> Reply:
    """Read a /completion stream from its lines and their times of arrival."""
    events = [(at_s, json.loads(line[5:])) for at_s, line in lines if line.startswith(b"data:")]
    if not events or not events[-1][1].get("stop"):
        raise BenchmarkError(f"a stream broke off after {[event for _, event in events[-1:]]}")
    first_s, first = next((at_s, event) for at_s, event in events if event["tokens_predicted"])
    last_s, last = events[-1]
    return Reply(
        sent_s=sent_s,
        first_s=first_s,
        last_s=last_s,
        num_first_tokens=first["tokens_predicted"],
        num_tokens=last["tokens_predicted"],
        num_cached_tokens=last["timings"]["cache_n"],
        num_drafted=last["timings"].get("draft_n", 0),
        num_accepted=last["timings"].get("draft_n_accepted", 0),
        text="".join(event.get("content", "") for _, event in events),
    )


def stream(port: int, request: Request) -> tuple[float, list[tuple[float, bytes]]]:
    body = json.dumps(
        {
            "prompt": request.prompt,
            "n_predict": request.num_tokens,
            "seed": request.seed,
            "stream": True,
            "ignore_eos": request.schema is None,
            "cache_prompt": True,
            **SAMPLING,
            **({"json_schema": request.schema} if request.schema else {}),
            **request.fields,
        }
    )
    sent_s = time.perf_counter()
    with _call(port, "POST", "/completion", body) as response:
        return sent_s, [(time.perf_counter(), line) for line in response]


@contextmanager
def _call(
    port: int, method: str, path: str, body: str | None = None, key: str = ""
) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path, body, headers(key))
        response = connection.getresponse()
        if response.status != 200:
            raise BenchmarkError(f"{path} answered {response.status}: {response.read().decode()}")
        yield response
