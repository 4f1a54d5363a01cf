"""Race llama_serve against llama-server over HTTP, and print the figures as Markdown.

The first run builds llama-server and its GGUF files under ~/.cache/llama_serve/, which takes up
to 25 minutes. To choose the cores, run under taskset: both servers and the client inherit them.
"""

import argparse
import os
import signal
import sys
from collections.abc import Iterator

import psutil

from benchmarks import BenchmarkError, report
from benchmarks.lean import lean_report
from benchmarks.limits import measure_limits
from benchmarks.race import Rules, race
from benchmarks.schema import schema_report
from benchmarks.workloads import WORKLOADS

CELLS = [*WORKLOADS, "lean", "schema"]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> tuple[list[str], Rules]:
    num_cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or sys.maxsize)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cells", nargs="*", metavar="WORKLOAD", help=f"{', '.join(CELLS)} (default: all)")
    add("--repetitions", type=count, default=3, help="timed runs in each round (default: 3)")
    add("--rounds", type=count, default=1, help="turns for each server, alternating (default: 1)")
    add("--threads", type=count, default=num_cores, help="for each server (default: the cores)")
    add("--only", choices=["ours", "peer"], help="run one side, for tuning")
    args = parser.parse_args()
    if unknown := [cell for cell in args.cells if cell not in CELLS]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(CELLS)}")
    return args.cells or CELLS, Rules(args.threads, args.rounds, args.repetitions, args.only)


def run(cells: list[str], rules: Rules) -> Iterator[str]:
    """The report's lines. Progress goes to stderr."""
    yield report.describe_setup(rules) + "\n"
    if names := [cell for cell in cells if cell in WORKLOADS]:
        limits = measure_limits(rules.num_threads)
        yield report.race_header(rules, limits)
        for name in names:
            print(name, file=sys.stderr)
            yield report.race_row(name, WORKLOADS[name], *race(WORKLOADS[name], rules), limits)
        yield ""
    if "lean" in cells and rules.only != "peer":
        print("lean", file=sys.stderr)
        yield from lean_report(rules.num_threads)
        yield ""
    if "schema" in cells and rules.only != "peer":
        print("schema", file=sys.stderr)
        yield from schema_report(rules)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, and so stop the server
    lines = []
    try:
        for line in run(*parse_arguments()):
            lines.append(line)
    except BenchmarkError as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        # At the end, so that progress does not break up the tables; a failure keeps what was done.
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
