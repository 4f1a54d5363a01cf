"""Times the loading of a mixture of many small experts, beside one of few with the same bytes."""

import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.report import header, row

NUM_LAYERS = 48
SHAPES = {8: 2048, 128: 128}  # the number of experts, and the size of each
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 4,
    "num_experts_per_tok": 8,
}


def moe_loading_report(num_threads: int) -> Iterator[str]:
    yield f"Loading random bf16 models of {NUM_LAYERS} layers, each from one safetensors file.\n"
    yield header("Experts in a layer", "Weights", "One layer", "Peak memory's growth", "Time")
    # Each job gets a new process, so that its peak memory is its own.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for num_experts in SHAPES:
            with tempfile.TemporaryDirectory() as folder:
                size = pool.submit(_write, Path(folder), num_experts).result()
                growth, time_s = pool.submit(_load, Path(folder), num_threads).result()
            sizes = (f"{count / 1e6:,.0f} MB" for count in (size, size / NUM_LAYERS, growth))
            yield row(num_experts, *sizes, f"{time_s:.1f} s")


def _write(folder: Path, num_experts: int) -> int:
    """Write a model whose experts are stored one by one, and return its size in bytes."""
    import msgspec
    import torch
    from safetensors.torch import save_file

    from llama_serve.layers.source import ModelSource
    from llama_serve.models.qwen3_moe import FAMILY

    values = CONFIG | {"num_experts": num_experts, "moe_intermediate_size": SHAPES[num_experts]}
    source = ModelSource.random(FAMILY, msgspec.convert(values, FAMILY.config), torch.bfloat16)
    tensors = {name: source.checkpoint.read(name) for name in source.whole.shapes}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(values))
    return sum(tensor.nbytes for tensor in tensors.values())


def _load(folder: Path, num_threads: int) -> tuple[int, float]:
    """Load a model into the cpu back end. Returns the growth of peak memory, and the seconds."""
    import torch

    from llama_serve.backends.cpu.backend import CpuBackend
    from llama_serve.layers.decoder import Decoder
    from llama_serve.models.registry import open_model
    from llama_serve.parallel.group import Group

    torch.set_num_threads(num_threads)
    ops = CpuBackend(Group(torch.device("cpu")), torch.bfloat16, num_threads, timeout_s=60)
    before, started_s = psutil.Process().memory_info().rss, time.perf_counter()
    Decoder(open_model(folder), ops)
    time_s = time.perf_counter() - started_s
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, time_s
