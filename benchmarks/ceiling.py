"""Host overhead: the throughput that our Python would allow a fast GPU, measured at a client.

The server is real except for its device (ceiling_server.py). The client shares the server's cores,
so the client reads all streams in one thread and parses them afterwards.
"""

import json
import re
import selectors
import socket
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import psutil

from benchmarks import BenchmarkError, client
from benchmarks.report import header, row, verdict
from benchmarks.servers import Running, serve

STEP_S = 0.008
MAX_STREAMS = 256
MAX_SEQ_LEN = 2048
NUM_TOKENS = 1000  # in each stream
NUM_WARM_UP_TOKENS = 16
PROMPT_WORDS = 32
ROUTES = ("/completion", "/v1/chat/completions")
LEAST_SHARES = {1: 0.95, 64: 0.8, MAX_STREAMS: None}  # of the device's rate, by number of streams
MOST_GAPS_S = {64: 0.05}  # for 99% of the gaps between events
MIXED_STREAMS, GRAMMAR_STREAMS = 64, 8
LEAST_MIXED_SHARE = 0.9  # of the rate that as many streams have with no grammar
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 60}, "done": {"type": "boolean"}},
    "required": ["name", "done"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "array",
    "items": RECORD,
    "minItems": NUM_TOKENS // 4,
}  # No reply gets to its end.


class StandInServer:
    def command(self) -> list[str]:
        return [sys.executable, "-m", "benchmarks.ceiling_server"]


@dataclass
class Stream:
    """The bytes of one response, as they came."""

    pieces: list[bytes] = field(default_factory=list)
    arrivals_s: list[float] = field(default_factory=list)

    def events(self) -> list[tuple[float, bytes]]:
        """Return each event with its last byte's arrival time. No HTTP chunk splits an event."""
        ends = list(accumulate(map(len, self.pieces)))
        matches = re.finditer(rb"data: ({.*})\n\n", b"".join(self.pieces))
        return [(self.arrivals_s[bisect_left(ends, each.end())], each[1]) for each in matches]


@dataclass(frozen=True)
class StreamStats:
    num_streams: int
    num_tokens: int
    elapsed_s: float  # from the first request to the last event, so the prompts count too
    gaps_s: list[float]  # between the events of a stream, shortest first

    @classmethod
    def of(cls, started_s: float, streams: Sequence[Stream]) -> "StreamStats":
        num_tokens, ended_s, gaps_s = 0, started_s, []
        for stream in streams:
            events = stream.events()
            if not events or "timings" not in (last := json.loads(events[-1][1])):
                raise BenchmarkError(f"a stream broke off after {stream.pieces[-1:]}")
            num_tokens += last["timings"]["predicted_n"]
            ended_s = max(ended_s, events[-1][0])
            gaps_s += [later - earlier for (earlier, _), (later, _) in pairwise(events)]
        return cls(len(streams), num_tokens, ended_s - started_s, sorted(gaps_s))

    @property
    def tokens_per_s(self) -> float:
        return self.num_tokens / self.elapsed_s

    @property
    def share(self) -> float:
        return self.tokens_per_s * STEP_S / self.num_streams

    @property
    def p99_gap_s(self) -> float:
        """The 99th percentile of the gaps between events."""
        return self.gaps_s[len(self.gaps_s) * 99 // 100]


def ceiling_report() -> Iterator[str]:
    yield (
        f"A stand-in device that takes {1000 * STEP_S:g} ms a step, with {NUM_TOKENS:,} tokens in "
        "each stream. Processor time is in microseconds per token.\n"
    )
    titles = "Route, Streams, Tokens/s, Of the limit, 99% of gaps, Target, Tokens per event"
    yield header(*titles.split(", "), "Engine", "API server", "Client")
    with serve(StandInServer()) as running:
        for route in ROUTES:
            read_streams(running.port, route, MAX_STREAMS, NUM_WARM_UP_TOKENS)
            for num_streams in LEAST_SHARES:
                yield _measure(running, route, num_streams)
        yield f"\n{compare_grammars(running.port)}"


def compare_grammars(port: int, num_tokens: int = NUM_TOKENS) -> str:
    """Say how much of their rate chat streams keep when some or all of them have a JSON schema."""
    plain, mixed, every = (
        StreamStats.of(*read_streams(port, ROUTES[1], MIXED_STREAMS, num_tokens, num_grammars))
        for num_grammars in (0, GRAMMAR_STREAMS, MIXED_STREAMS)
    )
    if not plain.num_tokens == mixed.num_tokens == every.num_tokens:
        raise BenchmarkError("a stream with a grammar ended early")
    share = mixed.tokens_per_s / plain.tokens_per_s
    return (
        f"{MIXED_STREAMS} chat streams of which {GRAMMAR_STREAMS} have a JSON schema get "
        f"{mixed.tokens_per_s:,.0f} tokens/s: {share:.1%} of the {plain.tokens_per_s:,.0f} that "
        f"they get without. Target {LEAST_MIXED_SHARE:.0%}: {verdict(share >= LEAST_MIXED_SHARE)}. "
        f"When all have one, they keep {every.tokens_per_s / plain.tokens_per_s:.1%}."
    )


def _measure(running: Running, route: str, num_streams: int) -> str:
    processes = [running.process, *running.process.children(), psutil.Process()]
    before_s = [_cpu_time_s(process) for process in processes]
    reading = read_streams(running.port, route, num_streams, NUM_TOKENS)
    used_s = [_cpu_time_s(each) - was_s for each, was_s in zip(processes, before_s, strict=True)]
    stats = StreamStats.of(*reading)
    return row(
        f"`{route}`",
        num_streams,
        f"{stats.tokens_per_s:,.0f}",
        f"{stats.share:.1%}",
        f"{1000 * stats.p99_gap_s:.0f} ms",
        _verdict(stats),
        f"{stats.num_tokens / len(stats.gaps_s):.2f}",
        *(f"{1e6 * seconds / stats.num_tokens:.0f}" for seconds in used_s),
    )


def _cpu_time_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _verdict(stats: StreamStats) -> str:
    if (share := LEAST_SHARES[stats.num_streams]) is None:
        return "-"
    target, is_met = f"{share:.0%}", stats.share >= share
    if gap_s := MOST_GAPS_S.get(stats.num_streams):
        target, is_met = f"{target}, {1000 * gap_s:g} ms", is_met and stats.p99_gap_s < gap_s
    return target if is_met else f"{target} (missed)"


def read_streams(
    port: int, route: str, num_streams: int, num_tokens: int, num_grammars: int = 0
) -> tuple[float, list[Stream]]:
    """Send the requests at once, read them to the end, and return the start time and streams."""
    requests = [
        _request(route, seed, num_tokens, seed < num_grammars) for seed in range(num_streams)
    ]
    streams = [Stream() for _ in requests]
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        started_s = time.perf_counter()
        for request, stream in zip(requests, streams, strict=True):
            connection = stack.enter_context(socket.create_connection((client.HOST, port)))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, (connection, stream))
        while selector.get_map():
            if not (ready := selector.select(client.TIMEOUT_S)):
                raise BenchmarkError("the server fell silent")
            for key, _ in ready:
                connection, stream = key.data
                if piece := connection.recv(2**16):
                    stream.pieces.append(piece)
                    stream.arrivals_s.append(time.perf_counter())
                else:
                    selector.unregister(connection)
    return started_s, streams


def _request(route: str, seed: int, num_tokens: int, has_grammar: bool) -> bytes:
    text = " ".join(f"w{seed}" for _ in range(PROMPT_WORDS))
    prompt = (
        {"messages": [{"role": "user", "content": text}]} if "chat" in route else {"prompt": text}
    )
    fields = {"max_tokens": num_tokens, "seed": seed, "stream": True, "cache_prompt": False}
    schema = {"json_schema": SCHEMA} if has_grammar else {}
    body = json.dumps(prompt | fields | schema | client.SAMPLING)
    head = f"POST {route} HTTP/1.1\r\nHost: {client.HOST}\r\nConnection: close"
    return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
