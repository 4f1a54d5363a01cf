"""Search a GPU for better tilings of the quantized matmul and the experts' kernels.

For each kernel, format and batch size, it starts from the default tiling and changes one choice at
a time, keeping what is faster. A candidate runs published models' layers as a CUDA graph, on more
weights than L2 holds, and counts only if its results are right. Nothing is saved: each table names
the constant to edit.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from triton import TritonError

from benchmarks.report import header, row, verdict
from llama_serve.backends.compare import LIMITS, relative_error
from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.backends.cuda.graphs import Recorder
from llama_serve.backends.cuda.kernels import experts, gemm
from llama_serve.backends.specs import ExpertMlps
from llama_serve.errors import FatalError, first_line
from llama_serve.parallel.group import Group
from llama_serve.quant.format import FORMATS, Weights
from llama_serve.quant.rounding import quantize

Tiling = gemm.Tiling | experts.Tiling
Choices = Sequence[dict[str, int]]  # alternative values for some of a tiling's fields

NUM_DISTINCT_EXPERTS = 3  # The others are copies, which are quicker to make.


class Mixture(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    expert_size: int


@dataclass(frozen=True)
class Scale:
    layers: dict[str, list[tuple[int, int]]]  # the (outputs, inputs) of a dense layer's matrices
    mixtures: dict[str, Mixture]
    miss_bytes: int  # far more than L2 holds
    num_replays: int  # in one timing


PUBLISHED = Scale(
    layers={
        "Llama-3.1-8B": [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336)],
        "Qwen3-32B, a rank of 2": [(5120, 5120), (5120, 4096), (25_600, 5120), (5120, 12_800)],
    },
    mixtures={
        "Qwen3-30B-A3B": Mixture(128, 8, 2048, 768),
        "Qwen3.6-35B-A3B": Mixture(256, 8, 2048, 512),
    },
    miss_bytes=512 << 20,
    num_replays=10,
)


@dataclass(frozen=True)
class Workload:
    name: str
    run: Callable[[], list[Tensor]]
    expected: list[Tensor]  # the last results of `run`, in fp32
    num_bytes: float  # of the weights that `run` reads


@dataclass(frozen=True)
class Bench:
    ops: CudaBackend
    scale: Scale

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.ops.device).to(self.ops.dtype)

    def draw_weights(self, format: str | None, outputs: int, inputs: int) -> tuple[Weights, Tensor]:
        """Return a matrix as it is stored, and its values in fp32."""
        values = self.random(outputs, inputs) * inputs**-0.5
        if format is None:
            return values, values.float()
        stored = quantize(values, FORMATS[format])
        return stored, stored.dequantize()

    def count_bytes(self, format: str | None, num_weights: int) -> float:
        return num_weights * (
            FORMATS[format].bytes_per_weight if format else self.ops.dtype.itemsize
        )

    def time(self, run: Callable[[], list[Tensor]]) -> tuple[float, list[Tensor]]:
        """Return a replay's least time in seconds, and its results."""
        if self.ops.device.type == "cuda":
            run = Recorder().record(run)
            for result in run():  # Its memory may still hold another candidate's results.
                result.fill_(torch.nan)
        times_s = []
        for _ in range(min(self.scale.num_replays, 3)):
            self.ops.group.synchronize()
            started_s = time.perf_counter()
            for _ in range(self.scale.num_replays):
                results = run()
            self.ops.group.synchronize()
            times_s.append(time.perf_counter() - started_s)
        return min(times_s) / self.scale.num_replays, results

    def measure_bandwidth(self) -> float:
        """Bytes a second: the better of a sum and a copy, as in `llama-serve check`."""
        source = torch.rand(self.scale.miss_bytes // 2, device=self.ops.device)
        sum_s, copy_s = self.time(lambda: [source.sum()])[0], self.time(lambda: [source + 1])[0]
        return source.nbytes / min(sum_s, copy_s / 2)


def dense_layers(bench: Bench, format: str | None, heights: Sequence[int]) -> Iterator[Workload]:
    """A layer's four matmuls, on enough copies of the layer to miss L2."""
    for name, shapes in bench.scale.layers.items():
        weights = [bench.draw_weights(format, *shape) for shape in shapes]
        layer_bytes = bench.count_bytes(format, sum(values.numel() for _, values in weights))
        num_copies = int(bench.scale.miss_bytes // layer_bytes) + 1
        matrices = [bench.ops.matrix([stored]) for stored, _ in weights * num_copies]
        for height in heights:
            xs = [bench.random(height, inputs) for _, inputs in shapes]
            expected = [x.float() @ values.T for x, (_, values) in zip(xs, weights, strict=True)]
            calls = [*zip(xs * num_copies, matrices, strict=True)]
            run = partial(_call_each, bench.ops.linear, calls)
            yield Workload(f"{name} x {height}", run, expected, num_copies * layer_bytes)


def expert_layers(bench: Bench, format: str | None, heights: Sequence[int]) -> Iterator[Workload]:
    """The whole `experts` op, in steps that between them read each expert of a layer once.

    A step chooses about as many distinct experts as its rows would at random.
    """
    for name, (num_experts, top_k, hidden_size, expert_size) in bench.scale.mixtures.items():
        stacks, values = [], []
        for shape in ((2 * expert_size, hidden_size), (hidden_size, expert_size)):
            drawn = [bench.draw_weights(format, *shape) for _ in range(NUM_DISTINCT_EXPERTS)]
            parts = [[stored] for stored, _ in drawn] * num_experts
            stacks.append(bench.ops.stack(parts.__getitem__, num_experts))
            values.append([each for _, each in drawn])
        for height in heights:
            num_steps = round(1 / (1 - (1 - top_k / num_experts) ** height))
            num_active = min(num_experts // num_steps, height * top_k)
            x, calls = bench.random(height, hidden_size), []
            places = torch.arange(height * top_k, device=x.device).view(height, top_k) % num_active
            for step in range(num_steps):
                ids = places + step * num_active
                routes = torch.cat([ids, torch.full(ids.shape, 1 / top_k, device=x.device)], dim=1)
                calls.append((x, routes, ExpertMlps(*stacks)))
            run = partial(_call_each, bench.ops.experts, calls)
            num_weights = num_steps * num_active * 3 * hidden_size * expert_size
            num_bytes = bench.count_bytes(format, num_weights)
            yield Workload(f"{name} x {height}", run, [_mix(x, ids, *values)], num_bytes)


def _call_each(op: Callable[..., Tensor], calls: Sequence[tuple]) -> list[Tensor]:
    return [op(*arguments) for arguments in calls]


def _mix(x: Tensor, ids: Tensor, gate_ups: list[Tensor], downs: list[Tensor]) -> Tensor:
    """Return the mean of each row's experts, in fp32."""
    results = []
    for gate_up, down in zip(gate_ups, downs, strict=True):
        gate, up = (x.float() @ gate_up.T).chunk(2, dim=1)
        results.append(functional.silu(gate) * up @ down.T)
    rows = torch.arange(len(x), device=x.device)[:, None]
    return torch.stack(results)[ids % NUM_DISTINCT_EXPERTS, rows].mean(dim=1)


def _values(field: str, *values: int) -> Choices:
    return [{field: value} for value in values]


def _blocks(*pairs: tuple[int, int]) -> Choices:
    return [{"outputs": outputs, "num_warps": num_warps} for outputs, num_warps in pairs]


@dataclass(frozen=True)
class Search:
    module: ModuleType
    constant: str  # the tiling's name in `module`
    format: str | None
    aim: float  # as a share of the bandwidth
    heights: Sequence[int]  # the batch sizes
    make_workloads: Callable[[Bench, str | None, Sequence[int]], Iterator[Workload]]
    choices: Sequence[Choices]

    @property
    def default(self) -> Tiling:
        return getattr(self.module, self.constant)

    def use(self, tiling: Tiling) -> mock._patch:
        return mock.patch.object(self.module, self.constant, tiling)

    def __str__(self) -> str:
        if not self.choices:
            return "cuBLAS, dense"
        return f"`{self.module.__name__.split('.')[-1]}.{self.constant}`, {self.format or 'dense'}"


SPLITS = _values("num_programs", 1, 256, 512, 1024, 2048, 4096)  # split-K; 1 is none
STAGES = _values("num_stages", 2, 3, 4, 6)
FEW = SPLITS, _blocks((32, 1), (32, 2), (64, 2), (64, 4), (128, 4)), STAGES
MORE = SPLITS, _blocks((64, 4), (128, 4), (128, 8)), STAGES[:3]
# This kernel does not split its inputs. Its `inputs` matter only to dense weights.
EXPERTS = _blocks((16, 1), (32, 1), (32, 2), (64, 2), (64, 4)), STAGES
DENSE_EXPERTS = *EXPERTS, _values("inputs", 64, 128, 256)
SEARCHES = [
    Search(gemm, "FEW_ROWS", None, 0.85, (1, 16), dense_layers, ()),
    Search(gemm, "FEW_ROWS", "Q4_0", 0.7, (1, 16), dense_layers, FEW),
    Search(gemm, "FEW_ROWS", "Q8_0", 0.75, (1, 16), dense_layers, FEW),
    Search(experts, "FEW_ROWS", "Q4_0", 0.6, (1, 16), expert_layers, EXPERTS),
    Search(experts, "FEW_ROWS", None, 0.6, (1, 16), expert_layers, DENSE_EXPERTS),
    Search(gemm, "FEW_ROWS", "Q4_K", 0.7, (1, 16), dense_layers, FEW),
    Search(gemm, "MORE_ROWS", "Q4_0", 0.7, (32, 64), dense_layers, MORE),
]


class WrongResultError(Exception):
    """A candidate's results are not those of plain torch."""


def measure(bench: Bench, workload: Workload) -> float:
    """Return the bytes of weights that a workload reads in a second."""
    time_s, results = bench.time(workload.run)
    for found, expected in zip(results[-len(workload.expected) :], workload.expected, strict=True):
        if not (error := relative_error(found.float(), expected)) <= LIMITS[bench.ops.dtype]:
            raise WrongResultError(f"{workload.name} is off by {error:.2g}")
    return workload.num_bytes / time_s


def list_candidates(search: Search, scores: dict[Tiling, float]) -> Iterator[Tiling]:
    """Yield the default, then untried neighbours of the best so far. The caller scores each."""
    yield search.default
    num_tried = 0
    while num_tried < len(scores):  # until a whole round finds nothing to try
        num_tried = len(scores)
        for choices in search.choices:
            best = max(scores, key=scores.__getitem__)
            neighbours = (best._replace(**choice) for choice in choices)
            yield from (tiling for tiling in neighbours if tiling not in scores)


def tune(bench: Bench, search: Search, bandwidth: float, deadline_s: float) -> Iterator[str]:
    """Yield a Markdown table, a row as soon as it is measured."""
    workloads = [*search.make_workloads(bench, search.format, search.heights)]
    default, scores = search.default, {}
    fields = default._fields if search.choices else ()
    yield f"\n### {search}\n"
    yield header(*fields, *(workload.name for workload in workloads), "Mean", "Note")
    for tiling in list_candidates(search, scores):
        if scores and time.perf_counter() > deadline_s:
            yield "\nThis search ran out of time."
            break
        try:
            with search.use(tiling):
                shares = [measure(bench, workload) / bandwidth for workload in workloads]
            scores[tiling], note = fmean(shares), "default" if tiling == default else ""
            cells = [f"{share:.0%}" for share in (*shares, scores[tiling])]
        except (TritonError, WrongResultError) as error:  # such as too much shared memory
            scores[tiling], note, cells = 0.0, first_line(error), ["-"] * (len(workloads) + 1)
        yield row(*tiling[: len(fields)], *cells, note)
    best = max(scores, key=scores.__getitem__)
    summary = f"Default {scores[default]:.0%}; aim {search.aim:.0%}"
    summary += f"; best {scores[best]:.0%}, with `{best}`" if search.choices else ""
    yield f"\n{summary}: {verdict(scores[best] >= search.aim)}."


def report(bench: Bench, searches: Sequence[Search], deadline_s: float) -> Iterator[str]:
    bandwidth = bench.measure_bandwidth()
    yield f"Shares of {bandwidth / 1e9:,.0f} GB/s, by active weights' bytes, for each model x rows."
    for index, search in enumerate(searches):
        now_s = time.perf_counter()
        share_s = (deadline_s - now_s) / (len(searches) - index)
        yield from tune(bench, search, bandwidth, now_s + share_s)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tilings", description=__doc__)
    parser.add_argument("--seconds", type=float, default=270, help="to search for (default: 270)")
    deadline_s = time.perf_counter() + parser.parse_args().seconds
    if not torch.cuda.is_available():
        sys.exit("benchmarks: tilings can be timed only on a GPU")
    try:
        ops = CudaBackend(Group(torch.device("cuda", 0)), torch.bfloat16)
    except FatalError as error:
        sys.exit(f"benchmarks: the cuda back end cannot run: {error}")
    print(f"{torch.cuda.get_device_name()}, bf16, torch {torch.__version__}.")
    gc.freeze()  # Capturing a graph collects garbage first.
    for line in report(Bench(ops, PUBLISHED), SEARCHES, deadline_s):
        print(line, flush=True)


if __name__ == "__main__":
    main()
