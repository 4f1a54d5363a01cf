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
from llama_serve.quant import format as quant

MAX_FUSED_ROWS = 256
SCRATCH_WEIGHTS = 1 << 26
LANES, FIELDS = tl.constexpr(packing.LANES), tl.constexpr(packing.FIELDS)
BLOCK, SUPER_BLOCK = tl.constexpr(packing.BLOCK), tl.constexpr(quant.SUPER_BLOCK)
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
    sizes = {"num_outputs": len(run), "num_inputs": run.inputs}
    return {"packed": run.tensors, **sizes, **format_constants(run)}


def format_constants(run: Tensor | Packed) -> dict[str, int]:
    """The constants that `read_block` takes. A dense run has zeros."""
    if isinstance(run, Tensor):
        return {"BITS": 0, "GROUP_SIZE": 0, "TABLE": 0, "PHASE": 0}
    format = run.format
    table = int.from_bytes(bytes(level + 128 for level in format.table), "little")
    return {
        "BITS": format.bits,
        "GROUP_SIZE": format.group_size,
        "TABLE": table,
        "PHASE": run.phase,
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
    TABLE: tl.constexpr,
    PHASE: tl.constexpr,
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
        weights = read_block(
            packed, block, outputs, num_outputs, x.dtype.element_ty, BITS, GROUP_SIZE, TABLE, PHASE
        )
        for field in tl.static_range(FIELDS):
            # Past the end, weights are zero. Reading the last inputs again is cheaper than a mask.
            first = tl.minimum((block * FIELDS + field) * LANES, num_inputs - LANES)
            inputs = tl.load(x + tl.multiple_of(first, LANES), rows < num_rows, 0.0)
            total = tl.dot(weights[field], inputs, total, input_precision="ieee")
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
    TABLE: tl.constexpr,
    PHASE: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    block = tl.program_id(1)
    weights = read_block(
        packed,
        block,
        first + outputs,
        num_outputs,
        scratch.dtype.element_ty,
        BITS,
        GROUP_SIZE,
        TABLE,
        PHASE,
    )
    for field in tl.static_range(FIELDS):
        inputs = (block * FIELDS + field) * LANES + tl.arange(0, LANES)[None, :]
        inside = (outputs < count) & (inputs < num_inputs)
        tl.store(scratch + outputs * num_inputs + inputs, weights[field], inside)


@triton.jit
def skip_matrices(
    packed: tl.tuple,
    count: tl.tensor,
    num_outputs: int,
    num_blocks: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    PHASE: tl.constexpr,
) -> tl.tuple:
    """The pointers of a stack of Packed matrices, moved on by `count` of them."""
    low, high, scales, offsets, super_scales = packed
    rows = count * num_outputs
    codes, groups = rows * num_blocks * LANES, rows * num_blocks * (BLOCK // GROUP_SIZE)
    if high is not None:
        high += codes
    if offsets is not None:
        offsets += groups
    if super_scales is not None:
        super_scales += rows * tl.cdiv(PHASE + num_blocks * BLOCK, SUPER_BLOCK) * 2
    return low + codes, high, scales + groups, offsets, super_scales


@triton.jit
def read_block(
    packed: tl.tuple,
    block: tl.tensor,
    outputs: tl.tensor,  # [outputs, 1]
    num_outputs: int,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TABLE: tl.constexpr,  # the format's levels plus 128, as the bytes of one integer; or 0
    PHASE: tl.constexpr,
) -> tl.tuple:
    """Each field's weights: [outputs, LANES].

    Every step from a load to a weight is elementwise, with constants alone. Only then does Triton
    work in the tensor cores' layout, and not pass the weights through shared memory.
    """
    low, high, _, offsets, _ = packed
    outputs = tl.minimum(outputs, num_outputs - 1)
    places = (block * num_outputs + outputs) * LANES + tl.arange(0, LANES)[None, :]
    places = tl.max_contiguous(places, [1, 8])  # Sixteen bytes of `high` would spoil that layout.
    lanes = tl.load(low + places).to(tl.uint32).to(tl.uint64)
    if high is not None:
        lanes |= tl.load(high + places).to(tl.uint64) << 32
    weights: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        if TABLE:
            biased, bias = _look_up(lanes.to(tl.int32), field, TABLE)
        else:  # Two narrow fields share a shift.
            biased, bias = _as_float(
                lanes, field * BITS, (2 - field % 2 if BITS < 8 else 1) * BITS, BITS
            )
            if offsets is None:
                bias += 2 ** (BITS - 1)
        scale, offset = _read_factors(
            packed, block, outputs, num_outputs, field * LANES, GROUP_SIZE, PHASE
        )
        if tl.float32 == DTYPE:
            weight = tl.fma(biased - bias, scale, offset)
        elif offsets is None:  # This saves an addition, and errs by 2 ** -11 of a step at most.
            weight = tl.fma(biased, scale, scale * -bias)
        else:
            weight = tl.fma(biased, scale, tl.fma(scale, -bias, offset))
        weights += (weight.to(DTYPE),)
    return weights


@triton.jit
def _read_factors(
    packed: tl.tuple,
    block: tl.tensor,
    outputs: tl.tensor,
    num_outputs: int,
    INPUT: tl.constexpr,  # in the block
    GROUP_SIZE: tl.constexpr,
    PHASE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """An input's scale and offset, as Quantized.factors gives them."""
    _, _, scales, offsets, super_scales = packed
    row = block * num_outputs + outputs
    scale = _read_number(scales, row, INPUT // GROUP_SIZE, BLOCK // GROUP_SIZE)
    if offsets is None:
        offset = tl.zeros_like(scale)
    else:
        offset = _read_number(offsets, row, INPUT // GROUP_SIZE, BLOCK // GROUP_SIZE)
    if super_scales is not None:
        super_block = (block + (PHASE + INPUT) // BLOCK) // (SUPER_BLOCK // BLOCK)
        pairs = super_block * num_outputs + outputs
        scale *= _read_number(super_scales, pairs, 0, 2)
        if offsets is not None:
            offset *= _read_number(super_scales, pairs, 1, 2)
    return scale, offset


@triton.jit
def _read_number(
    numbers: tl.tensor, row: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """numbers[row * COUNT + INDEX] in fp32, from a whole word: no narrower load is prefetched."""
    STORED: tl.constexpr = numbers.dtype.element_ty
    WIDTH: tl.constexpr = STORED.primitive_bitwidth
    if COUNT * WIDTH == 64 and WIDTH == 16:
        bits = tl.load(numbers.to(tl.pointer_type(tl.int64)) + row) >> WIDTH * INDEX
    else:  # A byte is slow to extract from 64 bits.
        words = row * (COUNT * WIDTH // 32) + INDEX * WIDTH // 32
        bits = tl.load(numbers.to(tl.pointer_type(tl.int32)) + words) >> WIDTH * INDEX % 32
    if tl.float16 == STORED:
        number = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif tl.int8 == STORED:
        number = bits.to(tl.int8).to(tl.float32)
    else:  # 2 ** (stored - 128), which is subnormal for 0 and 1
        stored = bits & 255
        number = tl.maximum(stored - 1 << 23, stored + 1 << 21).to(tl.float32, bitcast=True)
    return number


@triton.jit
def _look_up(lanes: tl.tensor, FIELD: tl.constexpr, TABLE: tl.constexpr) -> tuple[tl.tensor, float]:
    """A bias plus the level of a 4-bit code, and that bias. Four fields share most of the work."""
    codes = lanes >> FIELD // 4 * 16
    lower = _pick_bytes(_word(lanes, TABLE, 0), _word(lanes, TABLE, 1), codes & 0x7777)
    upper = _pick_bytes(_word(lanes, TABLE, 2), _word(lanes, TABLE, 3), codes & 0x7777)
    levels = _pick_bytes(lower, upper, codes >> 1 & 0x4444 | 0x3210)
    biased, bias = _as_float(levels, FIELD % 4 * 8, 16 - FIELD % 2 * 8, 8)
    return biased, bias + 128


@triton.jit
def _word(like: tl.tensor, NUMBER: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """32 bits of a constant, in the shape of `like`."""
    return tl.full(like.shape, (NUMBER >> 32 * INDEX & 0xFFFFFFFF ^ 1 << 31) - (1 << 31), tl.int32)


@triton.jit
def _pick_bytes(first: tl.tensor, second: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of `first` and `second`, numbered by the low nibbles of `choices`."""
    if INTERPRETED:
        both = second.to(tl.int64) << 32 | first.to(tl.int64) & 0xFFFFFFFF
        picked = tl.zeros_like(first)
        for place in tl.static_range(4):
            picked |= (both >> (choices >> 4 * place & 7) * 8 & 255).to(tl.int32) << 8 * place
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, choices], tl.int32, True, 1
        )
    return picked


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
