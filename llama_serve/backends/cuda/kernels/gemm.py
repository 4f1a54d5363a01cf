"""Matmuls with a Matrix. Dense runs go to cuBLAS, and quantized ones stay packed in memory.

With few rows, weights are widened in registers and go straight to the tensor cores. With many,
it pays to widen them once, into a scratch matrix for cuBLAS.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from llama_serve.backends import packed as packing
from llama_serve.backends.packed import Matrix, Packed

MAX_FUSED_ROWS = 256
SCRATCH_WEIGHTS = 1 << 26
LANES, FIELDS = tl.constexpr(packing.LANES), tl.constexpr(packing.FIELDS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tiling(NamedTuple):
    rows: int
    outputs: int
    num_warps: int
    num_stages: int
    num_programs: int  # Inputs are split among programs until there are this many.


# With under four warps, Hopper does without its asynchronous products, and a fence around each.
FEW_ROWS = Tiling(rows=16, outputs=64, num_warps=2, num_stages=4, num_programs=512)
MORE_ROWS = Tiling(rows=64, outputs=128, num_warps=8, num_stages=3, num_programs=256)


def multiply(x: Tensor, matrix: Matrix) -> Tensor:
    x = x.to(matrix.dtype).contiguous()
    if len(matrix.runs) == 1 and isinstance(matrix.runs[0], Tensor):
        return functional.linear(x, matrix.runs[0], matrix.bias)
    widths = [len(run) for run in matrix.runs]
    y = x.new_empty(len(x), sum(widths))
    for run, columns in zip(matrix.runs, y.split(widths, dim=1), strict=True):
        if isinstance(run, Tensor):
            torch.mm(x, run.T, out=columns)
        elif len(x) > MAX_FUSED_ROWS:
            _multiply_widened(x, run, columns)
        elif columns.numel():
            _multiply_packed(x, run, columns)
    return y if matrix.bias is None else y.add_(matrix.bias)


def _multiply_packed(x: Tensor, run: Packed, y: Tensor) -> None:
    rows, outputs = y.shape
    tiling = FEW_ROWS if rows <= FEW_ROWS.rows or x.dtype == torch.float32 else MORE_ROWS
    grid = triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs)
    share = triton.cdiv(len(run.low), triton.cdiv(tiling.num_programs, grid[0] * grid[1]))
    splits = triton.cdiv(len(run.low), share)
    out = y if splits == 1 else y.new_empty(splits * rows, outputs, dtype=torch.float32)
    _product[*grid, splits](
        x,
        out,
        out.stride(0),
        rows,
        share,
        **_arguments(run),
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        maxnreg=255,  # Left to itself, the assembler spills a little to fit one more program.
    )
    if splits > 1:
        _add_up[triton.cdiv(outputs, 512), rows](out, y, y.stride(0), outputs, splits, OUTPUTS=512)


def _multiply_widened(x: Tensor, run: Packed, y: Tensor) -> None:
    step = max(SCRATCH_WEIGHTS // run.inputs // 256, 1) * 256  # whole tiles for cuBLAS
    scratch = x.new_empty(min(step, len(run)), run.inputs)
    for first in range(0, len(run), step):
        count = min(step, len(run) - first)
        grid = triton.cdiv(count, 64), len(run.low)
        _widen[grid](scratch, first, count, **_arguments(run), OUTPUTS=64)
        torch.mm(x, scratch[:count].T, out=y[:, first : first + count])


def _arguments(run: Packed) -> dict[str, Any]:
    return {
        "packed": run.tensors,
        "num_outputs": len(run),
        "num_inputs": run.inputs,
        "BITS": run.format.bits,
        "GROUP_SIZE": run.format.group_size,
    }


@triton.jit(do_not_specialize=["num_rows", "share"])
def _product(
    x: tl.tensor,
    out: tl.tensor,  # [splits * rows, outputs]
    stride: int,
    num_rows: int,
    share: int,  # blocks in each split
    packed: tl.tuple,
    num_outputs: int,
    num_inputs: int,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    # It computes the transpose, as tensor cores take only their left operand from registers.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    split = tl.program_id(2)
    x += rows * num_inputs + tl.arange(0, LANES)[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    stop = tl.minimum((split + 1) * share, tl.cdiv(num_inputs, FIELDS * LANES))
    for block in range(split * share, stop):
        weights = read_block(packed, block, outputs, num_outputs, BITS, GROUP_SIZE)
        for field in tl.static_range(FIELDS):
            # Past the end, weights are zero. Reading the last inputs again is cheaper than a mask.
            first = tl.minimum((block * FIELDS + field) * LANES, num_inputs - LANES)
            inputs = tl.load(x + tl.multiple_of(first, LANES), rows < num_rows, 0.0)
            total = tl.dot(weights[field].to(inputs.dtype), inputs, total, input_precision="ieee")
    out += (split * num_rows + rows) * stride + outputs
    tl.store(out, total, (rows < num_rows) & (outputs < num_outputs))


@triton.jit(do_not_specialize=["num_splits"])
def _add_up(
    parts: tl.tensor,  # [splits, rows, outputs]
    y: tl.tensor,
    stride: int,
    num_outputs: int,
    num_splits: int,
    OUTPUTS: tl.constexpr,
) -> None:
    row, num_rows = tl.program_id(1), tl.num_programs(1)
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    totals = tl.zeros((8, OUTPUTS), tl.float32)
    for first in range(0, num_splits, 8):
        splits = first + tl.arange(0, 8)[:, None]
        inside = (splits < num_splits) & (outputs < num_outputs)[None, :]
        totals += tl.load(parts + (splits * num_rows + row) * num_outputs + outputs, inside, 0.0)
    tl.store(y + row * stride + outputs, tl.sum(totals, 0), outputs < num_outputs)


@triton.jit(do_not_specialize=["first", "count"])
def _widen(
    scratch: tl.tensor,  # [count, inputs]
    first: int,
    count: int,
    packed: tl.tuple,
    num_outputs: int,
    num_inputs: int,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    block = tl.program_id(1)
    weights = read_block(packed, block, first + outputs, num_outputs, BITS, GROUP_SIZE)
    for field in tl.static_range(FIELDS):
        inputs = (block * FIELDS + field) * LANES + tl.arange(0, LANES)[None, :]
        inside = (outputs < count) & (inputs < num_inputs)
        tl.store(scratch + outputs * num_inputs + inputs, weights[field], inside)


@triton.jit
def read_block(
    packed: tl.tuple,
    block: tl.tensor,
    outputs: tl.tensor,  # [outputs, 1]
    num_outputs: int,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tuple:
    """Each field's weights, in fp32: [outputs, LANES].

    Every step from a load to a weight is elementwise, with constants alone. Only then does Triton
    work in the tensor cores' layout, and not pass the weights through shared memory.
    """
    low, high, scales, offsets = packed
    outputs = tl.minimum(outputs, num_outputs - 1)
    places = (block * num_outputs + outputs) * LANES + tl.arange(0, LANES)[None, :]
    places = tl.max_contiguous(places, [1, 8])  # Sixteen bytes of `high` would spoil that layout.
    lanes = tl.load(low + places).to(tl.uint32).to(tl.uint64)
    if high is not None:
        lanes |= tl.load(high + places).to(tl.uint64) << 32
    weights: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        # Two narrow fields share a shift, and still their products with a scale are exact.
        biased, bias = _as_float(
            lanes, field * BITS, (2 - field % 2 if BITS < 8 else 1) * BITS, BITS
        )
        quads = block * (FIELDS * LANES // GROUP_SIZE // 4) + field * LANES // GROUP_SIZE // 4
        quads = quads * num_outputs + outputs
        scale = _read_half(scales, quads, field * LANES // GROUP_SIZE % 4)
        if offsets is None:
            offset = scale * -(bias + 2 ** (BITS - 1))
        else:
            offset = _read_half(offsets, quads, field * LANES // GROUP_SIZE % 4)
            offset = tl.fma(scale, -bias, offset)
        weights += (tl.fma(biased, scale, offset),)
    return weights


@triton.jit
def _as_float(
    lanes: tl.tensor, START: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, float]:
    """A bias of 2 ** DEPTH plus the code at bit START, and that bias. A conversion is slower."""
    shift: tl.constexpr = START - (23 - DEPTH)
    moved = (lanes >> shift if shift > 0 else lanes << -shift).to(tl.int32)
    mask = tl.full(moved.shape, (1 << BITS) - 1 << 23 - DEPTH, tl.int32)
    exponent = tl.full(moved.shape, 127 + DEPTH << 23, tl.int32)
    if INTERPRETED:
        bits = moved & mask | exponent
    else:  # the same, in one instruction where the compiler takes two
        bits = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [moved, mask, exponent], tl.int32, True, 1
        )
    return bits.to(tl.float32, bitcast=True), 2.0**DEPTH


@triton.jit
def _read_half(halves: tl.tensor, quads: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """One of four fp16 values. They are loaded as one word, as no narrower load is prefetched."""
    words = tl.load(halves.to(tl.pointer_type(tl.int64)) + quads)
    return (words >> 16 * INDEX).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
