"""The report in Markdown: the machine and the versions, then one row for each race."""

import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.assets import HERE, build_peer, fetch_model
from benchmarks.limits import Limits
from benchmarks.race import Result, Rules
from benchmarks.workloads import Workload

EXTENSIONS = "avx2 avx512f avx512_vnni avx512_bf16 amx_bf16 asimd asimddp i8mm bf16 sve"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{row(*titles)}\n{'|---' * len(titles)}|"


def describe_setup(rules: Rules) -> str:
    cpu = dict(re.findall(r"(?m)^\s*([^:\n]+):[ \t]+(.+)$", _output("env", "LC_ALL=C", "lscpu")))
    extensions = [name for name in EXTENSIONS.split() if name in cpu.get("Flags", "").split()]
    commit = _output("git", "-C", HERE, "describe", "--always", "--dirty")
    lines = [
        f"- Machine: {cpu.get('Model name', platform.machine())} ({', '.join(extensions)}), "
        f"{rules.num_threads} threads, {psutil.virtual_memory().total / 2**30:.0f} GiB",
        f"- Ours: llama_serve {commit}, torch {version('torch')}, "
        f"Python {platform.python_version()}",
    ]
    if rules.only != "ours":
        peer = "; ".join(_output(build_peer(), "--version").splitlines())
        lines.append(f"- Peer: llama-server {peer}")
    return "\n".join(lines)


def race_header(rules: Rules, limits: Limits) -> str:
    return (
        f"Limits: {limits.read_bytes_per_s / 1e9:.1f} GB/s read from memory, "
        f"{limits.multiply_adds_per_s / 1e9:.0f} billion fp32 multiply-adds a second.\n\n"
        f"Tokens per second in bf16: the median (and range) of {rules.num_rounds} x "
        f"{rules.num_repetitions} runs.\n\n"
        + header("Workload", "Ours", "Rival", "Ratio", "Target", "Our share", "Rival's flags")
    )


def race_row(
    name: str, workload: Workload, ours: Result | None, rival: Result | None, limits: Limits
) -> str:
    ratio = share = "-"
    if ours:
        share = limits.describe_share(workload, fetch_model(workload.model_id), ours.score)
    if ours and rival:
        verdict = "" if ours.score >= workload.target * rival.score else " (missed)"
        ratio = f"{ours.score / rival.score:.2f}x{verdict}"
    flags = f"`{rival.server}`" if rival else "-"
    return row(name, _figure(ours), _figure(rival), ratio, f"{workload.target}x", share, flags)


def _figure(result: Result | None) -> str:
    if result is None:
        return "-"
    return f"{result.score:.1f} ({min(result.scores):.1f} to {max(result.scores):.1f})"


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.stdout.strip() if done.returncode == 0 else "(unknown)"
