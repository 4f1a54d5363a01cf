"""`python -m benchmarks.churn`: load and unload models on two ranks, beside a running stream.

It prints what happened, and exits with 1 if the stream's text changed or memory did not return.
"""

import argparse
import json
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import median

from benchmarks import BenchmarkError, client, tiny_hybrid
from benchmarks.assets import SMALL
from benchmarks.report import Check, describe_machine, describe_ours, report_checks
from benchmarks.servers import Ours, Running, name_process, serve

GUESTS = ("second", "hybrid")
# Before memory is first measured. A process's first loads import modules and grow its heap.
NUM_WARM_UP_LOADS = 4
MAX_GROWTH = 0.02
# Greedy, with no prefix cache, so that each stream does the same work in the same memory.
STREAM = client.Request(
    [*range(1000, 1032)], 200, 0, fields={"model": "main", "temperature": 0, "cache_prompt": False}
)


def write_config(folder: Path) -> Path:
    guests = zip(GUESTS, (SMALL, str(tiny_hybrid.write(folder / "hybrid"))), strict=True)
    tables = {name: {"model": model, "load": "on_demand"} for name, model in guests}
    config = {
        "kv_cache_tokens": 256,
        "draft_tokens": 0,
        "models": {"main": {"model": SMALL}} | tables,
    }
    (folder / "churn.json").write_text(json.dumps(config))
    return folder / "churn.json"


def stream(port: int) -> tuple[str, float]:
    """Return the stream's text, and its longest pause."""
    sent_s, lines = client.stream(port, STREAM)
    pause_s = max(later - earlier for (earlier, _), (later, _) in pairwise(lines))
    return client.parse_stream(sent_s, lines).text, pause_s


def visit(port: int, name: str) -> tuple[str, float]:
    """Load a model, ask it and unload it. Return its text, and how long it took to load."""
    started_s = time.perf_counter()
    client.post(port, "/models/load", {"model": name, "wait": True})
    load_s = time.perf_counter() - started_s
    body = {"model": name, "prompt": STREAM.prompt, "n_predict": 8, "temperature": 0}
    text = client.post(port, "/completion", body | {"ignore_eos": True})["content"]
    client.post(port, "/models/unload", {"model": name, "wait": True})
    return text, load_s


def churn(port: int, num_loads: int) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
    """Return the results of the streams, and of the visits beside them."""
    is_over, streams = threading.Event(), []

    def keep_streaming() -> None:
        while not is_over.is_set():
            streams.append(stream(port))

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(keep_streaming)
        try:
            visits = [visit(port, name) for name in islice(cycle(GUESTS), num_loads)]
        finally:
            is_over.set()
        streaming.result()
    return streams, visits


def measure(running: Running, num_loads: int) -> Iterator[Check]:
    port, processes = running.port, [running.process, *running.process.children(recursive=True)]

    def read_use() -> list[tuple[int, int]]:
        time.sleep(1)
        return [(process.memory_info().rss, process.num_fds()) for process in processes]

    alone, _ = stream(port)
    unused = read_use()
    churn(port, NUM_WARM_UP_LOADS)
    before = read_use()
    streams, visits = churn(port, num_loads)
    num_same = sum(text == alone for text, _ in streams)
    yield (
        "Streams with the text that they give alone",
        f"{num_same} of {len(streams)}",
        num_same == len(streams),
    )
    for index, name in enumerate(GUESTS):
        texts, times_s = zip(*visits[index :: len(GUESTS)], strict=True)
        figure = f"{len(texts)}, in a median of {median(times_s):.1f} s"
        yield f"Loads of {name}, each giving the same text", figure, len({*texts}) == 1
    yield "Longest pause in a stream", f"{max(pause for _, pause in streams):.2f} s", True
    for process, *uses in zip(processes, unused, before, read_use(), strict=True):
        (first, _), (early, early_files), (late, late_files) = uses
        figure = f"{early / 1e6:.1f} to {late / 1e6:.1f} MB; {first / 1e6:.1f} before any load"
        is_kept = late < early * (1 + MAX_GROWTH) and late_files <= early_files
        yield f"Memory and open files of {name_process(process)}", figure, is_kept


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.churn", description=__doc__)
    parser.add_argument("--loads", type=int, default=100)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, and so stop the server
    try:
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--config {write_config(Path(folder))}"
            with serve(Ours(None, num_ranks=2, num_threads=1, flags=flags)) as running:
                checks = list(measure(running, args.loads))
    except BenchmarkError as error:
        sys.exit(f"churn: {error}")
    report_checks(
        f"{args.loads} loads and unloads: {describe_ours()}; {describe_machine(2)}", checks
    )


if __name__ == "__main__":
    main()
