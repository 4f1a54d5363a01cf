"""What `route` and `experts` promise beyond their results, which the table of op cases checks."""

import pytest
import torch

from llama_serve.backends.compare import NUM_INPUTS, Bench, stored_as, truth
from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.backends.cuda.kernels import route
from llama_serve.backends.cuda.metadata import NO_SLOT
from llama_serve.backends.expert_cases import REAL_ROUTINGS, ROUTINGS, draw_router_and_inputs
from llama_serve.backends.specs import ExpertMlps, Router, Routing
from tests.kernels.cuda.device import ALONE, DEVICE
from tests.support import drive

WIDTH, SIZE = 96, 64


@pytest.fixture(params=["reference", "cpu", "cuda"])
def bench(request):
    is_cuda = request.param == "cuda"
    ops = CudaBackend(ALONE, torch.float32) if is_cuda else None
    return Bench(ops or drive.make_backend(request.param, torch.float32), torch.float32)


def make_router(bench, routing, bias=None):
    weight = bench.random(routing.num_experts, WIDTH, scale=0.1)
    bias = bench.random(routing.num_experts) if bias is None else bias
    return Router(routing, *map(bench.ops.vector, (weight, bias)))


def make_mlps(bench, count, format="dense", broken=()):
    def read(expert, *shape):
        return stored_as(format, bench.random(*shape, scale=torch.nan if expert in broken else 0.1))

    gate_up = bench.ops.stack(lambda e: [read(e, SIZE, WIDTH), read(e, SIZE, WIDTH)], count)
    return ExpertMlps(gate_up, bench.ops.stack(lambda e: [read(e, WIDTH, SIZE)], count))


def test_an_expert_that_no_token_chose_has_no_part_in_the_result(bench):
    ops, bias = bench.ops, torch.tensor([-9.0, 0, 0, -9, 0])
    router = make_router(bench, Routing(5, 2, has_bias=True), bias)
    mlps = make_mlps(bench, 5, broken=(0, 3))
    x = bench.inputs(bench.random(NUM_INPUTS, WIDTH))
    y = bench.replay(lambda b: ops.experts(x(b), ops.route(b, x(b), router), mlps), [[20], [1]])
    assert y.isfinite().all() and y.any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_chooses_real_experts(bench, routing, value):
    router, x = make_router(bench, routing), bench.inputs(torch.full((NUM_INPUTS, WIDTH), value))
    (row,) = bench.replay(lambda batch: bench.ops.route(batch, x(batch), router), [[1]])
    ids = set(row[: routing.top_k].tolist())
    assert len(ids) == routing.top_k and ids <= set(range(routing.num_experts))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_graphs_padding_rows_choose_no_expert():
    bench = Bench(CudaBackend(ALONE, torch.float32), torch.float32)
    x, slots = bench.random(3, WIDTH).to(DEVICE), torch.tensor([5, NO_SLOT, 0], device=DEVICE)
    x[1] = torch.nan
    routes = route.route(x, make_router(bench, Routing(5, 2)), slots.int())
    assert routes[1, :2].tolist() == [-1, -1] and (routes[[0, 2]] >= 0).all()
    assert bench.ops.experts(x, routes, make_mlps(bench, 5))[[0, 2]].isfinite().all()


@pytest.mark.parametrize("format", ["dense", "Q4_K"])
def test_on_the_cpu_a_tokens_result_does_not_depend_on_its_batch(format):
    bench = Bench(drive.make_backend("cpu", torch.bfloat16), torch.bfloat16)
    ops, router = bench.ops, make_router(bench, Routing(6, 3))
    mlps, x = make_mlps(bench, 6, format), bench.random(400, WIDTH)

    def run(rows):
        return ops.experts(rows, ops.route(None, rows, router), mlps)

    for height in (1, 7, 90):
        assert torch.equal(torch.cat([*map(run, x.split(height))]), run(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("routing", ROUTINGS + REAL_ROUTINGS)
def test_rounding_errors_cannot_change_the_choices_that_the_cases_compare(routing, dtype):
    """fp32 sums of this width differ by about 1e-6 from one back end to another."""
    bench = Bench(truth(), dtype)
    router, rows = draw_router_and_inputs(bench, routing, 2048)

    def choose(x):
        return bench.ops.route(None, x, router)[:, : routing.top_k]

    for _ in range(3):
        assert torch.equal(choose(rows + 2e-5 * bench.random(*rows.shape)), choose(rows))
