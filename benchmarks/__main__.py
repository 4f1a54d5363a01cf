"""Race llama_serve against llama-server over HTTP, and print the figures as Markdown.

The first run builds llama-server and its GGUF files under ~/.cache/llama_serve/, which takes up
to 25 minutes. To choose the cores, run under taskset: both servers and the client inherit them.
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import BenchmarkError, report
from benchmarks.assets import (
    COMPACT_FILES,
    FILES,
    HYBRID_FILE,
    HYBRID_SERVERS,
    LARGE_FILE,
    MIXTURE_FILES,
    ONE_TYPE_FILES,
    File,
)
from benchmarks.ceiling import ceiling_report
from benchmarks.chart import draw_chart
from benchmarks.draft_model import draft_misses_report, draft_model_report
from benchmarks.drafts import drafts_report
from benchmarks.gateway import gateway_report
from benchmarks.kv_cache import kv_cache_report
from benchmarks.lean import lean_report, weights_report
from benchmarks.limits import measure_limits
from benchmarks.linear import linear_report
from benchmarks.moe_loading import moe_loading_report
from benchmarks.perplexity import perplexity_report
from benchmarks.race import Rules, race
from benchmarks.results import Results
from benchmarks.schema import schema_report
from benchmarks.servers import Pool
from benchmarks.turns import turns_report
from benchmarks.workloads import WORKLOADS

# The cells that do not compare two servers. Each yields lines of Markdown for the chosen files.
SECTIONS: dict[str, Callable[[list[File], Rules], Iterator[str]]] = {
    "drafts": lambda files, rules: drafts_report([f for f in files if f != LARGE_FILE], rules),
    "draft_model": draft_model_report,
    "draft_misses": draft_misses_report,
    "perplexity": lambda files, rules: perplexity_report(files, rules.num_threads),
    "moe_perplexity": lambda files, rules: perplexity_report(
        [f for f in MIXTURE_FILES if f.type in {each.type for each in files}], rules.num_threads
    ),
    "kv_cache": kv_cache_report,
    "compact_perplexity": lambda _, rules: perplexity_report(COMPACT_FILES, rules.num_threads),
    "moe_loading": lambda _, rules: moe_loading_report(rules.num_threads),
    "weights": lambda files, rules: weights_report(
        [file for file in files if file.type in ("Q8_0", "Q4_0")], rules.num_threads
    ),
    "lean": lambda _, rules: lean_report(rules.num_threads),
    "schema": lambda _, rules: schema_report(rules),
    "turns": lambda _, rules: turns_report(rules),
    "ceiling": lambda *_: ceiling_report(),
    "gateway": lambda _, rules: gateway_report(rules),
    "linear": lambda *_: linear_report(),
}
CELLS = [*WORKLOADS, *SECTIONS]
TYPES = [file.type for file in (*FILES, *COMPACT_FILES, *ONE_TYPE_FILES)]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    num_cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or sys.maxsize)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cells", nargs="*", metavar="CELL", help=f"{', '.join(CELLS)} (default: all)")
    add("--types", nargs="+", choices=TYPES, default=TYPES, help="of files (default: all)")
    add("--rounds", type=count, default=3, help="turns for each server, alternating (default: 3)")
    add("--repetitions", type=count, default=1, help="timed runs in each turn (default: 1)")
    add("--threads", type=count, default=num_cores, help="for each server (default: the cores)")
    add("--only", choices=["ours", "peer"], help="run one side, for tuning")
    add("--results", type=Path, help="a JSON file to merge each result into, and to report from")
    add("--redraw", action="store_true", help="run nothing; only report from --results")
    add("--chart", type=Path, help="an SVG or PNG file to draw the races in")
    args = parser.parse_args()
    if unknown := [cell for cell in args.cells if cell not in CELLS]:
        parser.error(f"unknown cell {unknown[0]}; choose from {', '.join(CELLS)}")
    if args.redraw and (args.cells or not args.results):
        parser.error("--redraw needs --results, and takes no cells")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error("--chart must end in .svg or .png")
    for path in filter(None, (args.results, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return args


def open_results(args: argparse.Namespace) -> Results:
    if args.redraw:
        return Results.load(args.results)
    fresh = Results(report.describe_machine(args.threads))
    results = Results.load(args.results) if args.results and args.results.exists() else fresh
    if results.machine != fresh.machine:
        raise BenchmarkError(f"{args.results} is from {results.machine}, not {fresh.machine}")
    return results


def measure(args: argparse.Namespace, results: Results) -> None:
    """Run the chosen cells, and save each result as it comes. Progress goes to stderr."""
    cells, types = args.cells or CELLS, args.types
    rules = Rules(args.threads, args.rounds, args.repetitions, args.only)
    results.setup["Ours"] = report.describe_ours()
    if rules.only != "ours":
        results.setup["Peer"] = report.describe_peer()
    if workloads := [workload for name, workload in WORKLOADS.items() if name in cells]:
        files = dict.fromkeys(f for w in workloads for f in w.files if f.type in types)
        if not files:
            raise BenchmarkError(f"none of these races runs in {' or '.join(types)}")
        limits = measure_limits(rules.num_threads)
        results.setup["Limits"] = str(limits)
        for file in files:
            with Pool(HYBRID_SERVERS if file == HYBRID_FILE else sys.maxsize) as pool:
                for workload in (workload for workload in workloads if file in workload.files):
                    print(f"{workload.name}, {file}", file=sys.stderr)
                    for result in race(workload, file, rules, limits, pool):
                        results.add(result)
                    results.save(args.results)
    for name, section in SECTIONS.items():
        if name in cells and rules.only != "peer":
            print(name, file=sys.stderr)
            results.sections[name] = list(section([f for f in FILES if f.type in types], rules))
            results.save(args.results)


def run(args: argparse.Namespace) -> None:
    results = open_results(args)
    try:
        if not args.redraw:
            measure(args, results)
    finally:
        # At the end, so that progress does not break up the tables; a failure keeps what was done.
        print(*report.render(results), sep="\n")
    if args.chart:
        draw_chart(results, args.chart)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, and so stop the servers
    try:
        run(parse_arguments())
    except BenchmarkError as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
