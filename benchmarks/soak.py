"""`python -m benchmarks.soak`: good, bad and dropped requests on two ranks with a small KV cache.

It prints what happened, and exits with 1 if a check failed.
"""

import argparse
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from statistics import median

import psutil

from benchmarks import BenchmarkError, client
from benchmarks.assets import SMALL
from benchmarks.report import describe_machine, describe_ours, header, row, verdict
from benchmarks.servers import Ours, Running, serve
from benchmarks.traffic import BAD_REQUESTS, Case, make_cases, send

KV_TOKENS = 384  # Three of the longer requests fill it, and one request may take it all.
MAX_RUNNING, MAX_QUEUED = 8, 8
NUM_CLIENTS = 8
BURST_SIZE, BURST_PAUSE_S = 40, 20
BAD_SHARE, DROPPED_SHARE = 0.15, 0.2
PROBE_PAUSE_S, MAX_PROBE_S = 0.2, 1
MAX_GROWTH = 0.02  # of any process's memory, from the second quarter of the soak to the last
MAX_NEW_FILES = 4  # the pipes to two grammar checkers, which start when they are first needed
SERVER = Ours(
    SMALL,
    num_ranks=2,
    num_threads=1,
    dtype="float32",
    flags=f"--kv_cache_tokens {KV_TOKENS} --max_seq_len {KV_TOKENS} "
    f"--max_batch_size {MAX_RUNNING} --max_queue {MAX_QUEUED}",
)

RIGHT = "Answered with the text that it gives alone"
DROPPED = "Dropped by the client"
REJECTED = "Bad, and given a 4xx"
TURNED_AWAY = "Beyond the queue, and given 503 with `Retry-After`"
GOOD_ENDS = (RIGHT, DROPPED, REJECTED, TURNED_AWAY)

Check = tuple[str, object, bool]  # what is checked, what was seen, and whether it passed


class Soak:
    def __init__(self, running: Running, texts: dict[Case, str], seed: int) -> None:
        self.port, self.texts, self.seed = running.port, texts, seed
        self.processes = [running.process, *running.process.children(recursive=True)]
        self.ends: list[str] = []
        self.probes_s: list[float] = []
        self.memory: list[list[int]] = []  # [probe, process]
        self.descriptors_before = self._count_descriptors()

    def run(self, seconds: float) -> None:
        deadline_s = time.monotonic() + seconds

        def repeat(number: int, act: Callable[[random.Random], None]) -> None:
            rng = random.Random(f"{self.seed}.{number}")
            while time.monotonic() < deadline_s:
                act(rng)

        actors = [self._probe, self._burst, *[self._visit] * NUM_CLIENTS]
        with ThreadPoolExecutor(len(actors)) as pool:
            list(pool.map(repeat, range(len(actors)), actors))

    def _probe(self, _: random.Random) -> None:
        sent_s = time.perf_counter()
        client.get(self.port, "/health")
        self.probes_s.append(time.perf_counter() - sent_s)
        self.memory.append([process.memory_info().rss for process in self.processes])
        time.sleep(PROBE_PAUSE_S)

    def _burst(self, rng: random.Random) -> None:
        time.sleep(rng.uniform(0, BURST_PAUSE_S))
        rngs = [random.Random(rng.random()) for _ in range(BURST_SIZE)]
        with ThreadPoolExecutor(BURST_SIZE) as pool:
            list(pool.map(self._visit, rngs))

    def _visit(self, rng: random.Random) -> None:
        try:
            end = self._misbehave(rng) if rng.random() < BAD_SHARE else self._ask(rng)
        except (OSError, HTTPException) as error:
            end = f"Broke off: {error!r}"
        self.ends.append(end)
        if end == TURNED_AWAY:
            time.sleep(1)

    def _misbehave(self, rng: random.Random) -> str:
        route, body = rng.choice(BAD_REQUESTS)
        with send(self.port, route, body) as connection:
            response = connection.getresponse()
        if response.status == 503 and response.getheader("Retry-After"):
            return TURNED_AWAY
        return REJECTED if response.status // 100 == 4 else f"Bad, and given {response.status}"

    def _ask(self, rng: random.Random) -> str:
        case, is_streamed = rng.choice(list(self.texts)), rng.random() < 0.7
        with send(self.port, case.dialect.route, case.body(is_streamed)) as connection:
            if rng.random() < DROPPED_SHARE:
                time.sleep(10 ** rng.uniform(-2.5, 0.8))  # queued, in prefill, or in decode
                return DROPPED
            response = connection.getresponse()
            if response.status == 503 and response.getheader("Retry-After"):
                return TURNED_AWAY
            text = case.read(response, is_streamed) if response.status == 200 else None
        if text == self.texts[case]:
            return RIGHT
        return f"{case.dialect.route} gave {response.status} and {text!r}, not {self.texts[case]!r}"

    def checks(self) -> Iterator[Check]:
        ends = Counter(self.ends)
        yield from ((end, ends[end], ends[end] > 0) for end in GOOD_ENDS)
        others = {end: count for end, count in ends.items() if end not in GOOD_ENDS}
        yield "Any other end", others or 0, not others

        time.sleep(2)  # for the server to notice the last dropped requests
        (totals,) = client.get(self.port, "/v1/metrics")["models"].values()
        yield "Preemptions", totals["preemptions"], totals["preemptions"] > 0
        left = [totals[name] for name in ("running", "queued", "kv_cache_tokens")]
        yield "Left running, queued and in KV blocks", left, not any(left)
        num_extra = self._count_descriptors() - self.descriptors_before
        yield "Open files gained", num_extra, num_extra <= MAX_NEW_FILES
        # If one KV block has leaked, this request waits for ever, whatever the counts above say.
        body = {"prompt": list(range(1000, 999 + KV_TOKENS)), "n_predict": 1}
        num_tokens = client.post(self.port, "/completion", body)["tokens_evaluated"] + 1
        yield "Tokens in a last request that needs all blocks", num_tokens, num_tokens == KV_TOKENS

        slowest_s = max(self.probes_s)
        figure = f"{1000 * slowest_s:.0f} ms of {len(self.probes_s)}"
        yield "Slowest `/health`", figure, slowest_s < MAX_PROBE_S
        quarter = len(self.memory) // 4
        for process, sizes in zip(self.processes, zip(*self.memory, strict=True), strict=True):
            early, late = median(sizes[quarter : 2 * quarter]), median(sizes[-quarter:])
            figure = f"{early / 1e6:.1f} to {late / 1e6:.1f} MB"
            yield f"Memory of {_name(process)}", figure, late < early * (1 + MAX_GROWTH)

    def _count_descriptors(self) -> int:
        time.sleep(1)  # for the server to close its ends
        return sum(process.num_fds() for process in self.processes)


def _name(process: psutil.Process) -> str:
    if "llama_serve.api" in process.cmdline():
        return "the API server"
    return f"rank {rank}" if (rank := process.environ().get("RANK")) else "the launcher"


def _answer_alone(port: int, case: Case) -> str:
    with send(port, case.dialect.route, case.body(is_streamed=False)) as connection:
        response = connection.getresponse()
        if response.status != 200 or not (text := case.read(response, is_streamed=False)):
            raise BenchmarkError(f"{case.dialect.route} gave {response.status} and no text")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, and so stop the server
    try:
        with serve(SERVER) as running:
            cases = make_cases(random.Random(args.seed))
            soak = Soak(running, {c: _answer_alone(running.port, c) for c in cases}, args.seed)
            soak.run(60 * args.minutes)
            checks = list(soak.checks())
    except BenchmarkError as error:
        sys.exit(f"soak: {error}")
    print(f"{args.minutes:g} minutes of `{SERVER}`: {describe_ours()}; {describe_machine(2)}\n")
    print(header("What", "Seen", "Promise"))
    for promise, seen, is_kept in checks:
        print(row(promise, seen, verdict(is_kept)))
    sys.exit(not all(is_kept for *_, is_kept in checks))


if __name__ == "__main__":
    main()
