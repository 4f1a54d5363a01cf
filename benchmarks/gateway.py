"""What a gateway adds to the time to the first token, with and without a database of keys."""

import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection
from statistics import median, quantiles

from benchmarks import BenchmarkError, client
from benchmarks.assets import SMALL, run
from benchmarks.race import Rules
from benchmarks.report import header, row
from benchmarks.servers import Ours, serve

TARGET_MS = 5
PAIRS_PER_ROUND = 40
NUM_WARM_UP_PAIRS = 3
KEY = "a-key-for-the-benchmark"
TEXT = "Count from one to a hundred, in words. " * 20
BODIES = {
    "/completion": {"prompt": TEXT + "One, two,"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}]},
}
_TOKEN = re.compile(rb'"content":"[^"]')  # A chat's first event has only the role.


@dataclass(frozen=True)
class Gateway:
    upstream_port: int
    flags: tuple[str, ...] = ()

    def command(self) -> list[str]:
        upstream = f"http://{client.HOST}:{self.upstream_port}"
        return [sys.executable, "-m", "llama_serve", "--upstreams", upstream, *self.flags]


def gateway_report(rules: Rules) -> Iterator[str]:
    num_pairs = PAIRS_PER_ROUND * rules.num_rounds
    yield (
        f"Milliseconds to the first token of a cached prompt, from {SMALL} on the same cores. "
        f"Medians of {num_pairs} pairs of requests, one direct and one through the gateway.\n"
    )
    yield header("Route", "Keys", "Direct", "Gateway", "Added", "Added, 90% of pairs", "Target")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        database = ("--database", f"sqlite:///{folder}/team.db")
        run(sys.executable, "-m", "llama_serve", "keys", "add", "bench", "--key", KEY, *database)
        upstream = stack.enter_context(serve(Ours(SMALL, 1, rules.num_threads)))
        for keys, flags in {"none": (), "SQLite": database}.items():
            with serve(Gateway(upstream.port, flags)) as gateway:
                for route in BODIES:
                    pairs = [
                        _time_pair(upstream.port, gateway.port, route, is_reversed=number % 2 == 1)
                        for number in range(NUM_WARM_UP_PAIRS + num_pairs)
                    ]
                    yield row(f"`{route}`", keys, *_figures(pairs[NUM_WARM_UP_PAIRS:]))


def _figures(pairs: list[tuple[float, float]]) -> list[str]:
    added = [through - direct for direct, through in pairs]
    figures = [*map(median, zip(*pairs, strict=True)), median(added), quantiles(added, n=10)[-1]]
    verdict = f"under {TARGET_MS}" + ("" if median(added) < TARGET_MS else " (missed)")
    return [*(f"{figure:.1f}" for figure in figures), verdict]


def _time_pair(direct: int, gateway: int, route: str, is_reversed: bool) -> tuple[float, float]:
    ports = (gateway, direct) if is_reversed else (direct, gateway)
    times_ms = {port: _first_token_ms(port, route) for port in ports}
    return times_ms[direct], times_ms[gateway]


def _first_token_ms(port: int, route: str) -> float:
    body = json.dumps(BODIES[route] | {"stream": True, "max_tokens": 4, "temperature": 0})
    with closing(HTTPConnection(client.HOST, port, timeout=client.TIMEOUT_S)) as connection:
        sent_s = time.perf_counter()
        connection.request("POST", route, body, {"Authorization": f"Bearer {KEY}"})
        lines = [(time.perf_counter(), line) for line in connection.getresponse()]
    for arrived_s, line in lines:
        if _TOKEN.search(line):
            return 1000 * (arrived_s - sent_s)
    raise BenchmarkError(f"{route} gave no token: {b''.join(line for _, line in lines)!r}")
