"""`python -m benchmarks.against COMMIT`: this checkout's speed over an earlier commit's.

Two servers take turns at the race's workloads, with the same requests. Differences between two
starts of one program do not average out, so both are started afresh for each round.
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import BenchmarkError, client
from benchmarks.assets import HERE, SMALL_FILES, make_gguf, read_model, run
from benchmarks.drafts import median_interval
from benchmarks.race import timed_run
from benchmarks.report import Check, describe_machine, describe_ours, report_checks
from benchmarks.servers import Ours, Pool
from benchmarks.workloads import WORKLOADS

FILE = SMALL_FILES[0]
NUM_THREADS = 2
MAX_LOSS = 0.03


@dataclass(frozen=True)
class Checkout(Ours):
    folder: Path = HERE.parent

    def command(self) -> list[str]:
        return ["env", "-C", str(self.folder), f"PYTHONPATH={self.folder}", *super().command()]


def measure(old: Path, names: list[str], num_rounds: int, num_pairs: int) -> Iterator[Check]:
    path, model = str(make_gguf(FILE)), read_model(FILE)
    now, then = Checkout(path, 1, NUM_THREADS), Checkout(path, 1, NUM_THREADS, folder=old)
    ratios: dict[str, list[float]] = {name: [] for name in names}
    for round in range(num_rounds):
        with Pool() as pool:
            for name in names:
                for pair in range(num_pairs):
                    scores = {}
                    for server in (now, then) if (round + pair) % 2 else (then, now):
                        with pool.use(server) as running:
                            port, workload = running.port, WORKLOADS[name]
                            if not pair:
                                client.complete_all(port, workload.warm_up(model))
                            scores[server] = timed_run(
                                port, workload, model, f"{round}.{pair}"
                            ).score
                    ratios[name].append(scores[now] / scores[then])
    for name, each in ratios.items():
        low, high = median_interval(each)
        figure = f"{median(each):.3f} ({low:.3f} to {high:.3f}) in {len(each)} pairs"
        yield f"{name}: the median ratio, and its 95% interval", figure, low > 1 - MAX_LOSS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", default=["crowd", "team"], choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=10, help="of each workload in each round")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, and so stop the servers
    try:
        with tempfile.TemporaryDirectory() as folder:
            run("git", "clone", "--quiet", "--no-checkout", HERE.parent, folder)
            run("git", "-C", folder, "checkout", "--quiet", args.commit)
            checks = list(measure(Path(folder), args.workloads, args.rounds, args.pairs))
    except BenchmarkError as error:
        sys.exit(f"against: {error}")
    machine = describe_machine(NUM_THREADS)
    report_checks(f"{describe_ours()}, over {args.commit}, on {FILE}; {machine}", checks)


if __name__ == "__main__":
    main()
