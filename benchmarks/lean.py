"""Measures each rank's memory, the growth of the KV cache, and the start-up time."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks import BenchmarkError, client
from benchmarks.assets import MEDIUM, SMALL, File, make_gguf, read_model
from benchmarks.report import header, row, verdict
from benchmarks.servers import Ours, Running, serve
from benchmarks.workloads import WORKLOADS, Workload

RANK_COUNTS = (1, 2, 4)
MAX_WEIGHT_EXCESS = 0.15  # over the file's size
START_ALLOWANCE_S = 10  # beyond the time that `import torch` takes
LONG_PROMPT = Workload(name="long", timed="prefill", num_own_tokens=2048, num_reply_tokens=1)


@dataclass(frozen=True)
class Memory:
    """A process's memory in bytes. psutil lacks the peak, and mixes shared memory with files."""

    anonymous: int  # shared memory included, or weights could hide there
    resident: int
    peak: int

    @classmethod
    def parse(cls, status: str) -> "Memory":
        """Read the text of /proc/PID/status."""
        sizes = {name: int(kib) * 1024 for name, kib in re.findall(r"(\w+):\s+(\d+) kB", status)}
        return cls(sizes["RssAnon"] + sizes["RssShmem"], sizes["VmRSS"], sizes["VmHWM"])


def lean_report(num_threads: int) -> Iterator[str]:
    """Yield the lines of the report, each as soon as it is measured."""
    bare, _ = _import_torch()
    weight_bytes = read_model(File(MEDIUM, "bf16")).weight_bytes
    yield f"Memory per rank of {MEDIUM}, in MB over a bare `import torch`:\n"
    yield header("Ranks", "Weights / ranks", "Anonymous", "Peak resident", "Anonymous / weights")
    for num_ranks in RANK_COUNTS:
        with serve(Ours(MEDIUM, num_ranks, max(1, num_threads // num_ranks))) as running:
            ranks = _rank_memory(running, num_ranks)
        yield row(
            num_ranks,
            _mb(weight_bytes // num_ranks),
            ", ".join(_mb(rank.anonymous - bare.anonymous) for rank in ranks),
            ", ".join(_mb(rank.peak - bare.peak) for rank in ranks),
            ", ".join(f"{(rank.anonymous - bare.anonymous) / weight_bytes:.2f}" for rank in ranks),
        )

    model, server = read_model(File(SMALL, "bf16")), Ours(SMALL, 1, num_threads)
    with serve(server):
        pass  # the first start fills the caches
    _, import_s = _import_torch()
    with serve(server) as running:
        kv_bytes = client.get(running.port, "/props")["kv_cache_tokens"] * model.kv_bytes_per_token
        (before,) = _rank_memory(running, 1)
        LONG_PROMPT.check(client.complete_all(running.port, LONG_PROMPT.requests(model, "lean")))
        (after,) = _rank_memory(running, 1)
    num_tokens = LONG_PROMPT.num_prompt_tokens
    yield f"\nOne rank of {SMALL}:\n"
    yield header("What", "Measured", "Against")
    yield row(
        f"Resident memory before a {num_tokens:,}-token request, and its growth",
        f"{_mb(before.resident)} + {_mb(after.resident - before.resident)} MB",
        f"its KV: {_mb(num_tokens * model.kv_bytes_per_token)} MB of {_mb(kv_bytes)} MB",
    )
    yield row(
        "Time to ready, second start",
        f"{running.ready_after_s:.1f} s",
        f"at most {START_ALLOWANCE_S} s + {import_s:.1f} s for `import torch`",
    )


def weights_report(files: Sequence[File], num_threads: int) -> Iterator[str]:
    """Report the memory that weights take: all that a hollow file of the same type does not need.

    So second copies, mapped pages of the file, the allocator's leftovers and wider scratch buffers
    all count. The interpreter, its libraries and the tokenizer do not.
    """
    bare, _ = _import_torch()
    yield (
        "Resident memory of one rank after a request, in MB. Its weights are all that it holds "
        "beyond a rank with a hollow file, plus that file's own. The target is within "
        f"{MAX_WEIGHT_EXCESS:.0%} of the file.\n"
    )
    yield header("File", "Size", "Rank, over `import torch`", "Weights", "Of the size", "Verdict")
    for file in files:
        hollow = replace(file, is_hollow=True)
        resident, control = (_resident_bytes(each, num_threads) for each in (file, hollow))
        weights = resident - control + read_model(hollow).weight_bytes
        size = make_gguf(file).stat().st_size
        figures = map(_mb, (size, resident - bare.resident, weights))
        is_met = weights <= (1 + MAX_WEIGHT_EXCESS) * size
        yield row(file, *figures, f"{weights / size:.0%}", verdict(is_met))


def _resident_bytes(file: File, num_threads: int) -> int:
    with serve(Ours(str(make_gguf(file)), 1, num_threads)) as running:
        client.complete_all(running.port, WORKLOADS["solo"].warm_up(read_model(file)))
        return _rank_memory(running, 1)[0].resident


def _import_torch() -> tuple[Memory, float]:
    """Return the memory of a process that only imports torch, and the seconds that takes."""
    # os._exit, so that the time to unload torch is not counted.
    code = "import os, torch; print(open('/proc/self/status').read(), flush=True); os._exit(0)"
    started_s = time.perf_counter()
    status = subprocess.check_output([sys.executable, "-c", code], text=True)
    return Memory.parse(status), time.perf_counter() - started_s


def _rank_memory(running: Running, num_ranks: int) -> list[Memory]:
    """Return each rank's memory, in order. The API server inherits RANK, but is not a rank."""
    ranks = sorted(
        (int(rank), process.pid)
        for process in running.process.children(recursive=True)
        if (rank := process.environ().get("RANK")) and not _is_api_server(process)
    )
    if len(ranks) != num_ranks:
        raise BenchmarkError(f"expected {num_ranks} rank processes, but found {len(ranks)}")
    return [Memory.parse(Path(f"/proc/{pid}/status").read_text()) for _, pid in ranks]


def _is_api_server(process: psutil.Process) -> bool:
    return "llama_serve.api" in " ".join(process.cmdline())


def _mb(num_bytes: int) -> str:
    return f"{num_bytes / 1e6:,.0f}"
