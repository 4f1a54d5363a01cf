"""The kernels that treat each token alone: residual add with RMS norm, and the gated activation.

They take the model's sizes as constants and are not specialised on the step's, so that no step can
cause a compilation.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from llama_serve.backends.base import Norm

PROGRAM_ELEMENTS = 1024  # Narrower rows share a program.


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm is in `dtype`, and the sum in fp32."""
    num_rows, width = x.shape
    normed, total = torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=torch.float32)
    rows, columns = _tile(width)
    _add_norm[(-(-num_rows // rows),)](
        *(x, residual, norm.weight, normed, total, num_rows, float(scale), norm.eps),
        *(width, rows, columns),
        num_warps=min(max(columns // 256, 4), 16),
    )
    return normed, total


def act_and_mul(gate_up: Tensor) -> Tensor:
    num_rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    rows, columns = _tile(min(width, PROGRAM_ELEMENTS))
    grid = -(-num_rows // rows), -(-width // columns)
    _act_and_mul[grid](gate_up, out, num_rows, width, rows, columns)
    return out


@cache
def _tile(width: int) -> tuple[int, int]:
    columns = triton.next_power_of_2(width)
    return max(PROGRAM_ELEMENTS // columns, 1), columns


@triton.jit(do_not_specialize=["num_rows"])
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    num_rows: int,
    x_scale: float,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * WIDTH + columns, (rows < num_rows) & (columns < WIDTH)
    weights = tl.load(weight + columns, columns < WIDTH)
    values = tl.load(x + at, inside, 0.0).to(tl.float32) * x_scale
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0)
    tl.store(total + at, values, inside)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    tl.store(normed + at, values * scale[:, None] * weights, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _act_and_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gates, inside = gate_up + rows * (2 * WIDTH) + columns, (rows < num_rows) & (columns < WIDTH)
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, inside)
