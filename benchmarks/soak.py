"""`python -m benchmarks.soak`: good, bad and dropped requests on two ranks with a small KV cache.

An admin works beside the clients (soak_admin.py). The command prints what happened, and exits with
1 if a check failed.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import NamedTuple

from benchmarks import BenchmarkError, client
from benchmarks.report import Check, describe_machine, describe_ours, report_checks
from benchmarks.servers import Ours, Running, name_process, serve
from benchmarks.soak_admin import ACTS, FLAKY, HYBRID, MAIN, SPARE, STEADY, Admin
from benchmarks.traffic import BAD_REQUESTS, Case, make_cases, send

KV_TOKENS = 384  # Three of the longer requests fill it, and one request may take it all.
MAX_RUNNING, MAX_QUEUED = 8, 8
NUM_CLIENTS = 8
BURST_SIZE, BURST_PAUSE_S = 40, 20
BAD_SHARE, DROPPED_SHARE = 0.15, 0.4  # the second of the flaky key's requests
PROBE_PAUSE_S, MAX_PROBE_S = 0.2, 1
MAX_GROWTH = 0.02  # of any process's memory, from the middle of the soak to its end
MAX_NEW_FILES = 4  # the pipes to two grammar checkers, which start when they are first needed
FLAGS = (
    f"--kv_cache_tokens {KV_TOKENS} --max_seq_len {KV_TOKENS} "
    f"--max_batch_size {MAX_RUNNING} --max_queue {MAX_QUEUED}"
)

RIGHT = "Answered with the text that it gives alone"
DROPPED = "Dropped by the client"
REJECTED = "Bad, and given a 4xx"
TURNED_AWAY = "Beyond the queue, and given 503 with `Retry-After`"
CANCELLED = "Cancelled by the admin, and given an error"
FORCED = "Ended by a forced unload, and given an error"
GOOD_ENDS = (RIGHT, DROPPED, REJECTED, TURNED_AWAY, CANCELLED, FORCED)


class Answer(NamedTuple):
    """What a case gives alone, and what that costs."""

    text: str
    num_prompt_tokens: int
    num_completion_tokens: int


class Soak:
    def __init__(self, running: Running, admin: Admin, seed: int) -> None:
        self.port, self.admin, self.seed = running.port, admin, seed
        rng = random.Random(seed)
        cases = [case for name in (MAIN, HYBRID, SPARE) for case in make_cases(rng, name)]
        self.answers = {case: self._answer_alone(case) for case in cases}
        self.owed: dict[str, list[Answer]] = {STEADY: [*self.answers.values()], FLAKY: []}
        self.processes = [running.process, *running.process.children(recursive=True)]
        self.ends: list[str] = []
        self.probes_s: list[float] = []
        self.was_preempted = False  # The count starts again when a model does.
        self.memory: list[list[int]] = []  # [half, process]
        self.descriptors_before = self._count_descriptors()

    def run(self, seconds: float) -> None:
        """Run one half of the soak. Then measure memory, with only the main model loaded."""
        deadline_s = time.monotonic() + seconds

        def repeat(number: int, act: Callable[[random.Random], None]) -> None:
            rng = random.Random(f"{self.seed}.{len(self.memory)}.{number}")
            while time.monotonic() < deadline_s:
                act(rng)

        actors = [self._probe, self._burst, self.admin.act, *[self._visit] * NUM_CLIENTS]
        with ThreadPoolExecutor(len(actors)) as pool:
            list(pool.map(repeat, range(len(actors)), actors))
        self._fill_all_blocks()
        self.admin.unload_guests()
        time.sleep(2)  # for the server to notice the last dropped requests
        self.memory.append([process.memory_info().rss for process in self.processes])

    def _answer_alone(self, case: Case) -> Answer:
        before, body = self.admin.read_charges()[STEADY], case.body(is_streamed=False)
        with send(self.port, case.dialect.route, body, self.admin.keys[STEADY]) as connection:
            response = connection.getresponse()
            if response.status != 200 or not (text := case.read(response, is_streamed=False)):
                raise BenchmarkError(f"{case.dialect.route} gave {response.status} and no text")
        after = self.admin.read_charges()[STEADY]
        return Answer(text, after[0] - before[0], after[1] - before[1])

    def _probe(self, _: random.Random) -> None:
        sent_s = time.perf_counter()
        client.get(self.port, "/health")
        self.probes_s.append(time.perf_counter() - sent_s)
        if not self.was_preempted:
            totals = self.admin.get("/v1/metrics")["models"].values()
            self.was_preempted = any(each.get("preemptions") for each in totals)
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
        with send(self.port, route, body, self.admin.keys[STEADY]) as connection:
            response = connection.getresponse()
            if _is_turned_away(response):
                return TURNED_AWAY
        return REJECTED if response.status // 100 == 4 else f"Bad, and given {response.status}"

    def _ask(self, rng: random.Random) -> str:
        case, is_streamed = rng.choice(list(self.answers)), rng.random() < 0.7
        who = FLAKY if case.model == SPARE else rng.choice([STEADY, FLAKY])
        route, answer, forcing = case.dialect.route, self.answers[case], self.admin.forcing
        with send(self.port, route, case.body(is_streamed), self.admin.keys[who]) as connection:
            if who == FLAKY and rng.random() < DROPPED_SHARE:
                time.sleep(10 ** rng.uniform(-2.5, 0.8))  # queued, in prefill, or in decode
                return DROPPED
            response = connection.getresponse()
            if _is_turned_away(response):
                return TURNED_AWAY
            text = case.read(response, is_streamed) if response.status == 200 else None
        if text == answer.text:
            self.owed[who].append(answer)
            return RIGHT
        if text is None and response.getheader("X-Request-Id") in self.admin.cancelled:
            return CANCELLED
        if text is None and case.model == SPARE and (forcing % 2 or forcing < self.admin.forcing):
            return FORCED
        return f"{route} of {case.model} gave {response.status} and {text!r}, not {answer.text!r}"

    def checks(self) -> Iterator[Check]:
        ends = Counter(self.ends)
        yield from ((end, ends[end], ends[end] > 0) for end in GOOD_ENDS)
        others = {end: count for end, count in ends.items() if end not in GOOD_ENDS}
        yield "Any other end", others or 0, not others
        done = {act: self.admin.done[act] for act in ACTS}
        yield "The admin's acts", done, all(done.values())
        yield from self._check_charges()

        yield "Preemptions", self.was_preempted, self.was_preempted
        totals = self.admin.get("/v1/metrics")["models"][MAIN]
        left = [totals[name] for name in ("running", "queued", "kv_cache_tokens")]
        left.append(len(self.admin.get("/admin/requests")["requests"]))
        yield "Left running, queued, in KV blocks and in the admin's list", left, not any(left)
        num_extra = self._count_descriptors() - self.descriptors_before
        yield "Open files gained", num_extra, num_extra <= MAX_NEW_FILES
        num_tokens = self._fill_all_blocks()
        yield "Tokens in a last request that needs all blocks", num_tokens, num_tokens == KV_TOKENS

        slowest_s = max(self.probes_s)
        figure = f"{1000 * slowest_s:.0f} ms of {len(self.probes_s)}"
        yield "Slowest `/health`", figure, slowest_s < MAX_PROBE_S
        for process, early, late in zip(self.processes, *self.memory, strict=True):
            figure = f"{early / 1e6:.1f} to {late / 1e6:.1f} MB"
            yield f"Memory of {name_process(process)}", figure, late < early * (1 + MAX_GROWTH)

    def _check_charges(self) -> Iterator[Check]:
        charged = self.admin.read_charges()
        owed = {
            name: (
                sum(a.num_prompt_tokens for a in each),
                sum(a.num_completion_tokens for a in each),
            )
            for name, each in self.owed.items()
        }
        figure = f"{charged[STEADY]} for {owed[STEADY]}"
        yield "Charged for whole replies (prompt, reply)", figure, charged[STEADY] == owed[STEADY]
        is_covered = all(paid >= due for paid, due in zip(charged[FLAKY], owed[FLAKY], strict=True))
        figure = f"{charged[FLAKY]} for {owed[FLAKY]} of whole replies"
        yield "Charged with dropped and cancelled ones", figure, is_covered
        rows = self.admin.get("/admin/usage?by=key")["usage"]
        stored = sum(row["completion_tokens"] for row in rows)
        counted = self.admin.get("/v1/metrics")["completion_tokens"]
        yield (
            "Reply tokens in the database and in the metrics",
            (stored, counted),
            stored == counted,
        )

    def _fill_all_blocks(self) -> int:
        """If one KV block has leaked, this request waits for ever, whatever the counts say."""
        prompt = [*range(1000, 999 + KV_TOKENS)]
        reply = self.admin.post("/completion", model=MAIN, prompt=prompt, n_predict=1)
        return int(reply["tokens_evaluated"]) + 1

    def _count_descriptors(self) -> int:
        time.sleep(1)  # for the server to close its ends
        return sum(process.num_fds() for process in self.processes)


def _is_turned_away(response: HTTPResponse) -> bool:
    may_retry = response.status == 503 and response.getheader("Retry-After")
    return bool(may_retry) and b"overloaded" in response.read()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, and so stop the server
    try:
        with tempfile.TemporaryDirectory() as folder:
            admin = Admin(Path(folder))
            server = Ours(None, 2, 1, f"--config {admin.config} {FLAGS}", dtype="float32")
            with serve(server) as running:
                admin.port = running.port
                soak = Soak(running, admin, args.seed)
                for _ in range(2):
                    soak.run(30 * args.minutes)
                checks = list(soak.checks())
    except BenchmarkError as error:
        sys.exit(f"soak: {error}")
    title = f"{args.minutes:g} minutes of `{FLAGS}`: {describe_ours()}; {describe_machine(2)}"
    report_checks(title, checks)


if __name__ == "__main__":
    main()
