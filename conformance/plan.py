"""Compares `llama-serve plan` with real starts on CPUs: `python -m conformance.plan [MODEL ...]`.

For each rank it prints the planned bytes of weights and caches, those that the started server
reports, the plan's total, and the rank's resident memory: after the start, and once requests have
filled the largest step and written the whole cache. That is counted from a start with a tiny model,
which has the same libraries and threads. `error` compares the total with the last figure.
"""

import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from llama_serve.command_line import parse_flags
from llama_serve.engine.startup.forecast import Machine, forecast
from llama_serve.host import available_memory_bytes
from llama_serve.plan.headers import make_candidate, open_headers
from tests.support import models
from tests.support.servers import LLAMA_SERVE, serving

RANKS = ["--ranks", "2", "--tensor_split", "2,1", "--max_batch_size", "4"]
CACHE_TOKENS, PROMPT_TOKENS = 4096, 1024
MIB = 2**20


def plan(flags: list[str]) -> list[tuple[int, int, int]]:
    """Return each rank's planned bytes of weights, of KV and state, and in all."""
    settings = parse_flags(flags)
    model = make_candidate(settings, open_headers(settings, 2))
    (sized,) = forecast([model], Machine(2, available_memory_bytes()))
    return [
        (
            part.weights,
            sized.count_kv_bytes(rank) + sized.count_state_bytes(rank),
            sized.count_total_bytes(rank),
        )
        for rank, part in sized.parts.items()
    ]


def start(flags: list[str], num_prompts: int) -> list[tuple[int, ...]]:
    """Return each rank's reported weights and caches, and its memory before and after prompts."""
    with serving(LLAMA_SERVE, *flags, "--quiet") as server, ThreadPoolExecutor(2) as pool:

        def measure() -> list[int]:
            return [(info := rank.memory_info()).rss - info.shared for rank in server.ranks]

        before = measure()
        prompts = ([3 + number] * (PROMPT_TOKENS - 1) for number in range(num_prompts))
        list(pool.map(lambda prompt: server.complete(prompt=prompt, n_predict=1), prompts))
        (model,) = server.http.get("/page/status").json()["models"]
        reported = [(each["weight_bytes"], each["kv_bytes"]) for each in model["local"]["slices"]]
        return [(*own, *both) for own, *both in zip(reported, before, measure(), strict=True)]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        tiny = models.write_tiny("llama2", Path(folder, "tiny"))
        hybrid = models.write_tiny("qwen3_5_text", Path(folder, "hybrid"))
        bare = start(["--model", str(tiny), *RANKS, "--kv_cache_tokens", "256"], 0)
        for path in sys.argv[1:] or [models.SMOLLM, str(hybrid)]:
            flags = ["--model", path, *RANKS, "--kv_cache_tokens", str(CACHE_TOKENS)]
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # as the command's is
                planned = fresh.submit(plan, flags).result()
            started = start(flags, CACHE_TOKENS // PROMPT_TOKENS)
            for rank, (ours, theirs) in enumerate(zip(planned, started, strict=True)):
                resident = [size - bare[rank][2] for size in theirs[2:]]
                sizes = {"planned": ours, "reported": theirs[:2], "resident": resident}
                error = f"{ours[2] / resident[1] - 1:+.1%}"
                mib = {key: [round(size / MIB, 1) for size in each] for key, each in sizes.items()}
                rows.append({"model": Path(path).name, "rank": rank, "MiB": mib, "error": error})
    print(*map(json.dumps, rows), sep="\n")


if __name__ == "__main__":
    main()
