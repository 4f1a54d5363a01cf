"""The C++ kernels against plain torch, in each build that this processor can run."""

import random
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from llama_serve.backends.cases import CASES, list_cases
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.cpu.build import NATIVE
from llama_serve.backends.cpu.read_pattern import CANDIDATES, swap_pattern
from llama_serve.backends.specs import AttentionSpec, ConvSpec
from llama_serve.engine.runner import Runner
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.step import Step
from llama_serve.quant.format import FORMATS, Quantized
from tests.kernels.sweep import IS_SWEEP
from tests.support import drive
from tests.support.random_quantized import random_quantized, shuffled
from tests.support.shapes import shaped

CPU = Path("/proc/cpuinfo").read_text()
NATIVE_BITS = 512 if "avx512f" in CPU else 256 if "avx2" in CPU else 128
VNNI = "-march=x86-64-v4 -mavx512vnni"
# Where the native build takes the same branches it stands in, as other tests need that one anyway.
AVX2 = NATIVE if NATIVE_BITS == 256 and "avx_vnni" not in CPU else "-march=x86-64-v3"
AVX512_VNNI = VNNI if "avx512_bf16" in CPU else NATIVE
AVX512 = "-march=x86-64-v4" if "avx512_vnni" in CPU else NATIVE
PRETEND = f"-march=x86-64-v3 -O1 -include {Path(__file__).with_name('pretend_avx512.h')}"
# A build takes half a minute, so these are just enough to take every branch in vec.h and
# dot.h. Each has what the processor needs for it, the vectors' bits, the flags and the dtypes.
BUILDS = {
    "native": ("", NATIVE_BITS, NATIVE, [torch.float32, torch.float16]),
    "zen4": ("avx512_bf16", 512, f"{VNNI} -mavx512bf16 -msse4a", [torch.bfloat16]),
    "avx512-vnni": ("avx512_vnni", 512, AVX512_VNNI, [torch.bfloat16]),
    "avx512": ("avx512vl", 512, AVX512, [torch.bfloat16]),
    "avx-vnni": ("avx_vnni", 256, "-march=x86-64-v3 -mavxvnni", [torch.bfloat16]),
    "pretend-avx512-vnni": ("avx2", 512, PRETEND, [torch.bfloat16]),
    "avx2": ("avx2", 256, AVX2, [torch.bfloat16, torch.float16]),
    "portable": ("", 128, "", [torch.float32, torch.float16]),
}
RUNNABLE = [
    pytest.param((bits, flags, dtype), id=f"{name}-{dtype}")
    for name, (needed, bits, flags, dtypes) in BUILDS.items()
    for dtype in dtypes
    if needed in CPU and not (flags == PRETEND and "avx512_vnni" in CPU)
]


@pytest.fixture(scope="module", params=RUNNABLE)
def ops(request):
    bits, flags, dtype = request.param
    is_usual = flags == NATIVE or (bits, dtype) == (256, torch.bfloat16) or "bf16" in flags
    if not (is_usual or IS_SWEEP):
        flags += " -O1"  # It takes the same branches, and builds in half the time.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_SERVE_CPU_FLAGS", flags)
        ops = CpuBackend(drive.ALONE, dtype, num_threads=3, timeout_s=1)
    assert ops.library.constant("vector_bits") == bits
    assert ops.library.constant("rounds_to_bf16") == ("bf16" in flags)
    return ops


@pytest.mark.parametrize("row", CASES)
def test_the_op_cases(ops, row):
    for case in list_cases(row, is_quick=True):
        assert case.error(ops) <= case.limit(ops), case


def as_dense_products_read(ops, x):
    return x.bfloat16().double() if ops.library.constant("rounds_to_bf16") else x.double()


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (70, 45), (64, 128), (2100, 33)])
def test_products_of_every_height(ops, inputs, outputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(ops.dtype), torch.randn(outputs)
    weight[0, 0] = 1e-6  # subnormal in fp16
    matrix = ops.matrix(weight.split(20), bias)
    for rows in [*range(1, 15), 25, 150, 333]:
        x = torch.randn(rows, inputs)
        expected = (as_dense_products_read(ops, x) @ weight.double().T + bias).float()
        torch.testing.assert_close(ops.linear(x, matrix), expected, atol=5e-4, rtol=0)


def rounding_free(rows, inputs):
    """Activations that fit in bytes as they are, so that a product has no excuse for an error."""
    x = torch.randint(-63, 64, (rows, inputs // 32, 32)).float()
    x[..., :2] = torch.tensor([127, 0])
    return (x * torch.rand(rows, inputs // 32, 1) / 50).flatten(1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("inputs", "outputs", "start"), [(32, 1, 0), (96, 45, 192), (1056, 150, 32)]
)
def test_quantized_products_of_every_height(ops, name, inputs, outputs, start):
    torch.manual_seed(0)
    parts = [random_quantized(name, count, inputs, start) for count in (outputs, 3)]
    parts += [torch.randn(5, inputs).to(ops.dtype), random_quantized("Q6_K", 9, inputs)]
    weight = torch.cat([p.dequantize() if isinstance(p, Quantized) else p.float() for p in parts])
    bias = torch.randn(len(weight))
    matrix, x = ops.matrix(parts, bias), rounding_free(200, inputs)
    together = ops.linear(x, matrix)
    expected = (x.double() @ weight.double().T + bias).float()
    dense = slice(outputs + 3, outputs + 8)
    expected[:, dense] = as_dense_products_read(ops, x) @ weight[dense].double().T + bias[dense]
    torch.testing.assert_close(together, expected, atol=2e-4, rtol=0)
    for rows in (1, 2, 3, 4, 5, 7, 17, 65):
        assert torch.equal(ops.linear(x[-rows:], matrix), together[-rows:])


def test_no_read_pattern_changes_a_result(ops):
    torch.manual_seed(0)
    parts = [random_quantized("Q4_K", 555, 608, 96), torch.randn(1100, 608).to(ops.dtype)]
    matrix, x = ops.matrix(parts, torch.randn(1655)), torch.randn(30, 608)
    together = ops.linear(x, matrix)
    for pattern in CANDIDATES:
        usual = swap_pattern(ops.library, pattern)
        results = [ops.linear(x[:rows], matrix) for rows in (1, 3)]
        assert swap_pattern(ops.library, usual) == pattern
        assert all(torch.equal(y, together[: len(y)]) for y in results), pattern


@pytest.mark.parametrize("name", FORMATS)
def test_rounded_activations_neither_overflow_nor_hide_a_nan(ops, name):
    torch.manual_seed(0)
    weights = random_quantized(name, 40, 64)
    format = weights.format
    if name.startswith("UINT"):  # Zero points of 0 leave the top code at its largest.
        weights.super_scales.bitwise_and_(~255)
    levels = format.table or range(127 if format.is_float else 2**format.bits)
    weights.codes.fill_(levels.index(max(levels)))
    x = torch.cat(
        [torch.tensor([[1.0], [-1], [0], [1e-38], [1e30]]).repeat(1, 64), torch.rand(9, 64)]
    )
    x[-1, 37], x[-2, 3] = torch.nan, torch.inf
    y, expected = ops.linear(x, ops.matrix([weights])), x @ weights.dequantize().T
    bound = 1e-5 if ops.dtype == torch.float32 else 0.01
    assert ((y - expected).abs() <= bound * x.abs() @ weights.dequantize().abs().T + 1e-30)[
        :-2
    ].all()
    assert not y[-2:].isfinite().any()


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_embedding_gives_its_rows_and_zeros_outside_them(ops, name):
    weights = random_quantized(name, 37, 96, start=224)
    if name == "MXFP4":
        weights.scales[:2] = torch.tensor([[0, 1, 2], [90, 200, 250]])  # beyond fp16's range
    table, step = ops.matrix([weights]), Step.of([range(50)], [0], [range(4)], [])
    replay = ops.capture(lambda batch: ops.embed(batch, table, first_id=5), max_tokens=50)
    expected = torch.nn.functional.pad(weights.dequantize(), (0, 0, 5, 8))
    assert torch.equal(replay(step, torch.from_numpy(step.token_ids), None), expected)


@pytest.mark.parametrize("num_inputs", [160, 130])
def test_each_part_in_an_act_order_takes_its_own_inputs(ops, num_inputs):
    torch.manual_seed(0)
    parts = [shuffled(random_quantized("UINT4 g32", 21, 160), num_inputs) for _ in range(2)]
    parts.append(replace(parts[1], codes=parts[0].codes))
    assert len(ops.matrix(parts).runs) == 2  # The last two have one order.
    x = torch.randint(2, (70, num_inputs)) * 2.0 - 1  # Rounding scales all of these alike.
    y, expected = ops.linear(x, ops.matrix(parts)), x @ torch.cat([p.dequantize() for p in parts]).T
    torch.testing.assert_close(
        y, expected, atol=2e-4 if ops.dtype == torch.float32 else 0.2, rtol=0
    )


@pytest.mark.parametrize("change", [{"bits": 7}, {"bits": 2}, {"table": (100, *[0] * 15)}])
def test_a_format_without_a_kernel_is_an_error(ops, change):
    weights = random_quantized("MXFP4", 4, 64)
    with pytest.raises(FatalError, match="no kernel reads"):
        ops.matrix([replace(weights, format=weights.format._replace(**change))])


def test_the_gate_holds_at_extremes(ops):
    gate = torch.cat([torch.linspace(-100, 100, 1001), torch.tensor([-1e30, 1e30, 0])])
    gate_up = torch.cat([gate, torch.full_like(gate, 0.5)])[None]
    expected = torch.nn.functional.silu(gate)[None] / 2
    torch.testing.assert_close(
        ops.act_and_mul(gate_up)[:, :-3], expected[:, :-3], atol=1e-30, rtol=2e-6
    )
    torch.testing.assert_close(ops.act_and_mul(gate_up), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(9, 3, 64, None), (2, 2, 256, 300), (14, 1, 6, 17), (4, 2, 80, 1)],
)
def test_long_mixed_batches_over_scattered_dirty_pages(ops, heads, kv_heads, head_dim, window):
    shape = shaped(40, 24, heads, kv_heads, head_dim, (window,), head_dim == 80, vocab_size=50)
    rng = random.Random(0)
    pages, tokens = rng.sample(range(100), 100), rng.choices(range(50), k=600)
    tables = [pages[:50], pages[50:]]
    steps = [
        Step.of([tokens[:530], tokens[9:10]], [0, 0], tables, range(531)),
        Step.of([[1], tokens[:270]], [530, 1], tables, range(271)),
        Step.of([[2], [3]], [531, 271], tables, range(2)),
    ]

    def run(ops, dtype):
        model = Decoder(ModelSource.random(*shape, dtype), ops)
        runner = Runner(model, num_blocks=100, max_tokens=600)
        for cache in model.cache.tensors():
            cache.fill_(torch.nan)
        return torch.cat([chunk for step in steps for chunk in runner.logits(step)])

    # The weights are the same, so only the rounding of the cache is left.
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[ops.dtype]
    expected = run(drive.make_backend("reference"), ops.dtype)
    ours = run(ops, ops.dtype)
    if ops.library.constant("rounds_to_bf16"):  # Activations too, so torch's own bf16 is the bar.
        torchs_error = run(drive.make_backend("reference", ops.dtype), ops.dtype) - expected
        assert (ours - expected).norm() < torchs_error.norm()
        tolerance = 1.5 * torchs_error.abs().max().item()
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("backend", drive.BACKENDS)
def test_the_cache_takes_no_memory_until_it_is_used(backend):
    ops, process = drive.make_backend(backend), psutil.Process()
    before = process.memory_info().rss
    cache = ops.cache(AttentionSpec(8, 8, 128, None, None, None), num_blocks=8192)
    state = ops.state(ConvSpec(None, 4096, 4), num_slots=4096, num_log_rows=96)
    assert process.memory_info().rss - before < (cache.blocks.nbytes + state.slots.nbytes) / 100


def test_a_weight_that_is_not_finite_stays_so(ops):
    weight = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [60_000]]).to(ops.dtype)
    y = ops.linear(torch.ones(1, 1), ops.matrix([weight]))
    torch.testing.assert_close(y, weight.float().T, equal_nan=True)
