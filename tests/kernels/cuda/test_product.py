from dataclasses import replace

import pytest
import torch

from llama_serve.backends.cuda.kernels import experts, gemm
from llama_serve.backends.packed import Matrix, Packed, Stack
from llama_serve.quant.format import FORMATS
from llama_serve.quant.rounding import quantize
from tests.kernels.cuda.compiler import EVERY_TARGET, GREATEST, LEAST, check_compiles
from tests.kernels.cuda.device import DEVICE
from tests.kernels.sweep import IS_SWEEP
from tests.support.random_quantized import random_quantized, shuffled

COMMON = "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_0", "MXFP4"
every_format = pytest.mark.parametrize("name", FORMATS)


def check_product(rows, parts, dtype):
    dense = torch.cat([part.dequantize() for part in parts])
    x = torch.randn(rows, dense.shape[1]).to(dtype)
    expected = x.double() @ dense.to(dtype).double().T
    y = gemm.multiply(x.to(DEVICE), Matrix.of(parts, None, DEVICE, dtype))
    assert y.dtype == dtype
    tolerance = max(torch.finfo(dtype).eps, 2e-6) * dense.shape[1] ** 0.5 * 4
    torch.testing.assert_close(y.cpu().double(), expected, atol=tolerance, rtol=0)


@every_format
@pytest.mark.parametrize(("inputs", "start"), [(32, 224), (256, 0), (352, 96)])
def test_packing_loses_nothing(name, inputs, start):
    parts = [random_quantized(name, outputs, inputs, start) for outputs in (5, 2)]
    dense, packed = torch.cat([part.dequantize() for part in parts]), Packed.of(parts, DEVICE)
    assert torch.equal(packed[1:6].cpu(), dense[1:6])
    assert torch.equal(packed[torch.tensor([6, 0, 6], device=DEVICE)].cpu(), dense[[6, 0, 6]])


@pytest.mark.parametrize(
    ("name", "start"),
    [("Q4_K", 0), ("Q5_K", 96), ("Q6_K", 160), *((name, 224) for name in FORMATS)],
)
def test_kernels_read_a_slice_exactly(name, start):
    part = random_quantized(name, 3, 352, start)
    if name == "MXFP4":
        part.scales[0, :5] = torch.tensor([0, 1, 2, 90, 200])  # beyond fp16's range
    identity = torch.eye(352, device=DEVICE)
    y = gemm.multiply(identity, Matrix.of([part], None, DEVICE, torch.float32))
    assert torch.equal(y.cpu().T, part.dequantize())
    check_product(2, [random_quantized(name, 3, 352, start)], torch.float16)


@pytest.mark.parametrize("rows", [2, gemm.MAX_FUSED_ROWS + 1])
def test_each_part_in_an_act_order_takes_its_own_inputs(rows):
    parts = [shuffled(random_quantized("UINT4 g32", 3, 96), num_inputs=70) for _ in range(2)]
    check_product(rows, parts, torch.float32)


@pytest.mark.parametrize(("rows", "inputs"), [(0, 32), (1, 32), (16, 128), (70, 160), (2, 1184)])
def test_any_number_of_rows_and_splits(rows, inputs, dtype):
    check_product(rows, [random_quantized("Q4_0", 9, inputs)], dtype)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 515), (17, 131)])
def test_several_tiles_of_outputs(rows, outputs):
    check_product(rows, [random_quantized("Q4_0", outputs, 160)], torch.float16)


def test_splits_of_several_blocks(monkeypatch):
    monkeypatch.setattr(gemm, "FEW_ROWS", gemm.FEW_ROWS._replace(num_programs=2))
    check_product(2, [random_quantized("Q6_K", 9, 608)], torch.float32)


def test_a_matrix_larger_than_the_scratch(monkeypatch):
    monkeypatch.setattr(gemm, "SCRATCH_WEIGHTS", 1)
    check_product(gemm.MAX_FUSED_ROWS + 1, [random_quantized("Q5_K", 300, 32)], torch.float32)


def launch(dtype, name, outputs, inputs, rows, start=0):
    with torch.device("meta"):
        weights = quantize(torch.empty(outputs, start + inputs), FORMATS[name])
        weights = weights.columns(range(start, start + inputs), first=0)
        matrix = Matrix.of([weights], None, torch.device("meta"), dtype)
        for count in rows:
            gemm.multiply(torch.empty(count, inputs), matrix)


def launch_a_step(dtype):
    """Llama 3.1 8B's queries, keys and values, and its down projection."""
    for outputs, inputs in [(6144, 4096), (4096, 14336)]:
        launch(dtype, "Q4_K", outputs, inputs, rows=[1, 2, 16, 17, 64, 256, 257, 2048])


def launch_every_format(dtype):
    """The formats take turns at the two cards, each with its tiling. A sweep gives each both."""
    is_least = dtype == torch.float16
    for name in FORMATS if IS_SWEEP else list(FORMATS)[is_least::2]:
        takes_both = IS_SWEEP and name in COMMON
        if is_least or takes_both:
            launch(dtype, name, 4096, 4096, rows=[1])
        if not is_least or takes_both:
            launch(dtype, name, 128_256, 4096, rows=[64], start=96)


def launch_experts(dtype):
    """A rank's share of down projections, in the formats that take other paths through a stack."""
    with torch.device("meta"):
        for name, is_ordered in [("Q3_K", False), ("FP8", False), ("UINT4 g128", True)]:
            weights = quantize(torch.empty(2048, 768), FORMATS[name]).columns(range(96, 480), 0)
            if is_ordered:
                order = torch.empty(384, dtype=torch.int32)
                weights = replace(weights, order=order, num_ordered_inputs=384)
            stack = Stack.of(lambda _, own=weights: [own], 4, torch.device("meta"), dtype)
            rows = 1 if dtype == torch.float16 else 64
            experts.multiply_by_head(torch.empty(rows, 4 * 384), stack)


def test_experts_compile_in_the_compact_formats():
    check_compiles(launch_experts, [GREATEST, LEAST])


def test_a_step_compiles_to_few_kernels_for_every_card():
    kernels = check_compiles(launch_a_step, EVERY_TARGET)
    assert len(kernels) == 4 * len(EVERY_TARGET)  # two tiles, the sum of splits, and the widening


def test_every_format_compiles():
    check_compiles(launch_every_format, [GREATEST, LEAST])


def test_float32_is_true_float32():
    kernels = check_compiles(launch_a_step, [(90, "float32")])
    assert not any(kernel["uses_tensor_cores"] for kernel in kernels)
