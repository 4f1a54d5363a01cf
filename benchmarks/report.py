"""The report in Markdown: the machine and the versions, one row for each race, then the rest."""

import platform
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NoReturn

import psutil

from benchmarks import BenchmarkError
from benchmarks.assets import DENSE_FILES, HERE, MIXTURE_FILES, build_peer, run
from benchmarks.results import Race, Results, Side
from benchmarks.workloads import WORKLOADS

EXTENSIONS = "avx2 avx_vnni avx512f avx512_vnni avx512_bf16 amx_bf16 asimd asimddp i8mm bf16 sve"

Check = tuple[str, object, bool]  # what is checked, what was seen, and whether it passed


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{row(*titles)}\n{'|---' * len(titles)}|"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


def describe_machine(num_threads: int) -> str:
    cpu = dict(re.findall(r"(?m)^\s*([^:\n]+):[ \t]+(.+)$", _output("env", "LC_ALL=C", "lscpu")))
    extensions = [name for name in EXTENSIONS.split() if name in cpu.get("Flags", "").split()]
    return (
        f"{cpu.get('Model name', platform.machine())} ({', '.join(extensions)}), "
        f"{num_threads} threads, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    )


def describe_ours() -> str:
    commit = _output("git", "-C", HERE, "describe", "--always", "--dirty")
    return f"llama_serve {commit}, torch {version('torch')}, Python {platform.python_version()}"


def describe_peer() -> str:
    lines = _output(build_peer() / "llama-server", "--version").splitlines()
    return f"llama-server {'; '.join(lines)}"


def ordered_races(results: Results) -> list[Race]:
    """Return the races sorted by workload, rival and file, not in the order that they ran."""
    files = {str(file): index for index, file in enumerate((*DENSE_FILES, *MIXTURE_FILES))}
    return sorted(
        results.races.values(),
        key=lambda race: (
            list(WORKLOADS).index(race.workload),
            race.title,
            files.get(race.file, 0),
        ),
    )


def render(results: Results) -> Iterator[str]:
    yield f"- Machine: {results.machine}"
    yield from (f"- {what}: {text}" for what, text in results.setup.items())
    if results.races:
        yield "\nTokens per second: the median (and range). Drafted: our share of guessed tokens.\n"
        titles = "Workload|File|Ours|Rival|Ratio|Our share|Target|Verdict|Drafted|Rival's flags"
        yield header(*titles.split("|"))
        yield from map(race_row, ordered_races(results))
    for lines in results.sections.values():
        yield ""
        yield from lines


def race_row(race: Race) -> str:
    ours, rival = race.ours, race.rival
    ratio = f"{race.ratio:.2f}x" if race.ratio else "-"
    if ours and rival and race.workload == "edit":
        ratio += f" ({rival.span_s / ours.span_s:.2f}x with the prompt)"
    return row(
        race.title,
        race.file,
        _figure(ours),
        _figure(rival),
        ratio,
        f"{race.share:.0%} of {race.limit.name}" if race.share and race.limit else "-",
        f"{race.target}x" + (f" or {race.target_share:.0%}" if race.target_share else ""),
        race.verdict,
        f"{ours.drafted_share:.1%}" if ours else "-",
        f"`{rival.flags}`" if rival and rival.flags else "-",
    )


def _figure(side: Side | None) -> str:
    if side is None:
        return "-"
    return f"{side.score:.1f} ({min(side.scores):.1f} to {max(side.scores):.1f})"


def _output(*command: object) -> str:
    try:
        return run(*command).strip()
    except BenchmarkError:
        return "(unknown)"


def report_checks(title: str, checks: Sequence[Check]) -> NoReturn:
    """Print the checks as a table, and exit with 1 if one has failed."""
    print(f"{title}\n\n{header('What', 'Seen', 'Promise')}")
    for promise, seen, is_kept in checks:
        print(row(promise, seen, verdict(is_kept)))
    sys.exit(not all(is_kept for *_, is_kept in checks))
