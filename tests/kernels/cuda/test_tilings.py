"""The search for tilings (benchmarks/tilings.py): its plumbing, and that its candidates compile."""

from dataclasses import replace
from functools import partial
from math import inf

import pytest
import torch

from benchmarks import tilings
from benchmarks.tilings import SEARCHES, Bench, Mixture, Scale
from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.backends.cuda.kernels import gemm
from llama_serve.parallel.group import Group
from tests.kernels.cuda import compiler
from tests.kernels.cuda.device import ALONE
from tests.kernels.sweep import IS_SWEEP

TINY = Scale({"tiny": [(40, 256)]}, {"tiny": Mixture(4, 2, 32, 32)}, miss_bytes=8000, num_replays=1)


@pytest.fixture
def bench():
    return Bench(CudaBackend(ALONE, torch.float16), TINY)


def read_rows(lines):
    return [line.strip("| ").split(" | ") for line in lines if line[2].isdigit()]


def test_every_default_is_measured_and_right_even_with_no_time_left(bench):
    lines = [*tilings.report(bench, SEARCHES, deadline_s=0)]
    assert sum(line.endswith("% | default |") for line in lines) == len(SEARCHES)
    assert lines.count("\nThis search ran out of time.") == len(SEARCHES) - 1


def test_a_candidate_reaches_the_kernel_and_counts_only_if_it_is_right(bench, monkeypatch):
    def multiply(x, run, y, multiply=gemm._multiply_packed):
        multiply(x, run, y)
        y[0, -1] += gemm.FEW_ROWS.outputs == 32

    monkeypatch.setattr(gemm, "_multiply_packed", multiply)
    search = replace(SEARCHES[1], heights=[1], choices=[[{"outputs": 32}, {"num_programs": 1}]])
    default, lines = gemm.FEW_ROWS, [*tilings.tune(bench, search, 1e3, inf)]
    for cells in (rows := read_rows(lines)):
        assert ("is off by" in cells[-1]) == (cells[1] == "32")
    assert len(rows) >= 3
    assert "outputs=64" in lines[-1]
    assert default == gemm.FEW_ROWS


def test_the_search_climbs_to_the_best_tiling_and_tries_none_twice():
    search, scores = SEARCHES[1], {}
    peak = search.default._replace(outputs=128, num_warps=4, num_stages=2, num_programs=2048)
    for tiling in tilings.list_candidates(search, scores):
        assert tiling not in scores
        scores[tiling] = -sum(abs(a - b) / b for a, b in zip(tiling, peak, strict=True))
        scores[tiling] -= tiling.outputs != 128 and tiling.num_programs == 2048  # found only later
    assert max(scores, key=scores.get) == peak


def test_a_workload_reads_its_bytes_once_and_more_than_l2_holds():
    bench = Bench(CudaBackend(Group(torch.device("meta")), torch.bfloat16), tilings.PUBLISHED)
    for workload in tilings.dense_layers(bench, None, [1]):
        _, calls = workload.run.args
        assert sum({id(m): m.runs[0].nbytes for _, m in calls}.values()) == workload.num_bytes
        assert workload.num_bytes > tilings.PUBLISHED.miss_bytes
    scale = replace(TINY, mixtures={"many": Mixture(128, 8, 32, 32)})
    for workload in tilings.expert_layers(
        Bench(CudaBackend(ALONE, torch.float16), scale), None, [1, 16]
    ):
        _, calls = workload.run.args
        ids = [id for _, routes, _ in calls for id in routes[:, :8].unique().tolist()]
        assert ids == [*range(128)]
        assert workload.num_bytes == 128 * 3 * 32 * 32 * 2


def launch_candidates(index, dtype):
    """The default's neighbours, or without KERNELS=all one of them, at one published shape."""
    search = SEARCHES[index]
    scale = Scale({"8B": [(4096, 4096)]}, {"30B": Mixture(16, 8, 2048, 768)}, 0, 1)
    bench = Bench(CudaBackend(Group(torch.device("meta")), dtype), scale)
    (workload,) = search.make_workloads(bench, search.format, search.heights[-1:])
    choices = [choice for choices in search.choices for choice in choices]
    for choice in choices if IS_SWEEP else choices[-1:]:
        with search.use(search.default._replace(**choice)):
            workload.run()


@pytest.mark.parametrize("index", range(1, len(SEARCHES)) if IS_SWEEP else [1])
def test_candidates_compile(index):
    compiler.check_compiles(partial(launch_candidates, index), [compiler.GREATEST])
