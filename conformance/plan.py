"""Compares `llama-serve plan` with real starts on the CPU: `python -m conformance.plan [FILE ...]`.

For each rank it prints the planned bytes of weights and caches, those that the started server
reports, and the growth of the rank's resident memory once requests have written the whole cache.
That growth is over a start with a tiny model, which has the same libraries and threads.
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llama_serve.command_line import parse_flags
from llama_serve.engine.startup.forecast import estimate_host_rooms, forecast
from llama_serve.host import available_memory_bytes
from llama_serve.plan.headers import open_headers
from tests.support import models
from tests.support.servers import LLAMA_SERVE, serving

RANKS = ["--ranks", "2", "--tensor_split", "2,1", "--max_batch_size", "4"]
CACHE_TOKENS, PROMPT_TOKENS = 4096, 256
MIB = 2**20


def plan(flags: list[str]) -> list[tuple[int, int]]:
    """Return each rank's planned bytes of weights, and of KV and state."""
    settings = parse_flags(flags)
    source = open_headers(settings, 2)[1].source
    assert source
    (sized,) = forecast([(settings, source)], estimate_host_rooms(available_memory_bytes(), 2))
    return [
        (part.weights, sized.count_kv_bytes(rank) + sized.count_state_bytes(rank))
        for rank, part in sized.parts.items()
    ]


def start(flags: list[str], num_prompts: int) -> list[tuple[int, int, int]]:
    """Return each rank's reported bytes of weights and of caches, and its anonymous memory."""
    with serving(LLAMA_SERVE, *flags, "--quiet") as server, ThreadPoolExecutor(2) as pool:
        prompts = ([3 + number] * (PROMPT_TOKENS - 1) for number in range(num_prompts))
        list(pool.map(lambda prompt: server.complete(prompt=prompt, n_predict=1), prompts))
        (model,) = server.http.get("/page/status").json()["models"]
        resident = (rank.memory_info() for rank in server.ranks)
        return [
            (each["weight_bytes"], each["kv_bytes"], memory.rss - memory.shared)
            for each, memory in zip(model["local"]["slices"], resident, strict=True)
        ]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        tiny = models.write_tiny("llama2", Path(folder, "tiny"))
        hybrid = models.write_tiny("qwen3_5_text", Path(folder, "hybrid"))
        bare = start(["--model", str(tiny), *RANKS, "--kv_cache_tokens", "256"], 1)
        for path in [models.SMOLLM, str(hybrid), *sys.argv[1:]]:
            flags = ["--model", path, *RANKS, "--kv_cache_tokens", str(CACHE_TOKENS)]
            planned, started = plan(flags), start(flags, CACHE_TOKENS // PROMPT_TOKENS)
            for rank, (ours, (*theirs, resident)) in enumerate(zip(planned, started, strict=True)):
                row = {"model": Path(path).name, "rank": rank}
                row["planned MiB"] = [round(size / MIB, 2) for size in ours]
                row["reported MiB"] = [round(size / MIB, 2) for size in theirs]
                row["resident MiB"] = round((resident - bare[rank][2]) / MIB, 1)
                rows.append(row | {"bare MiB": round(bare[rank][2] / MIB)})
    print(*map(json.dumps, rows), sep="\n")


if __name__ == "__main__":
    main()
