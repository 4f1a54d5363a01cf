"""Weights in plain torch tensors, dense or quantized, as `reference` and `cuda` keep them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llama_serve.quant.format import (
    Format,
    Quantized,
    Weights,
    count_super_blocks,
    runs_of_one_format,
)

WIDENED_WEIGHTS = 1 << 24  # at a time, to bound a matmul's temporary memory
LANES, FIELDS = 16, 8
BLOCK = LANES * FIELDS  # inputs
HIGH_DTYPES = {5: torch.uint8, 6: torch.int16, 8: torch.int32}  # by a code's bits


@dataclass(frozen=True)
class Packed:
    """A Quantized in blocks of inputs, the last of which is filled up with zero weights.

    A block's input `field * LANES + lane` is that field of that lane's integer, counted from its
    lowest bits. So one shift of all lanes gives neighbouring inputs, which share a scale.
    """

    format: Format
    inputs: int
    low: Tensor  # int32 [blocks, outputs, LANES]: the first 32 bits of each integer
    high: Tensor | None  # likewise, the rest
    scales: Tensor  # [blocks, outputs, groups in a block]
    offsets: Tensor | None  # likewise
    super_scales: Tensor | None  # fp16 [super-blocks, outputs, 2]
    phase: int  # as in Quantized

    @classmethod
    def of(cls, parts: Sequence[Quantized], device: torch.device) -> "Packed":
        format, inputs = parts[0].format, parts[0].shape[1]
        phase, padded = parts[0].phase, inputs + -inputs % BLOCK
        assert all(part.phase == phase for part in parts)

        def blocked(tensors: list[Tensor], length: int, width: int) -> Tensor:
            rows = torch.cat([tensor.to(device) for tensor in tensors]).flatten(1)
            rows = functional.pad(rows, (0, length - rows.shape[1]))
            return torch.unflatten(rows, 1, (-1, width)).transpose(0, 1).contiguous()

        codes = blocked([part.codes for part in parts], padded, BLOCK)
        lanes = torch.zeros_like(codes[..., :LANES], dtype=torch.int64)
        for field in reversed(codes.split(LANES, dim=2)):
            lanes.bitwise_left_shift_(format.bits).bitwise_or_(field)
        offsets = [part.offsets for part in parts if part.offsets is not None]
        supers = [part.super_scales for part in parts if part.super_scales is not None]
        groups, per_block = padded // format.group_size, BLOCK // format.group_size
        num_halves = 2 * count_super_blocks(phase, padded)
        return cls(
            format,
            inputs,
            low=lanes.int(),
            high=(lanes >> 32).to(HIGH_DTYPES[format.bits]) if format.bits > 4 else None,
            scales=blocked([part.scales for part in parts], groups, per_block),
            offsets=blocked(offsets, groups, per_block) if offsets else None,
            super_scales=blocked(supers, num_halves, 2) if supers else None,
            phase=phase,
        )

    def __len__(self) -> int:
        return self.low.shape[-2]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.low, self.high, self.scales, self.offsets, self.super_scales

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        """Some rows, in fp32."""

        def select(blocks: Tensor) -> Tensor:
            return blocks.transpose(0, 1)[rows]

        bits = self.format.bits
        lanes = select(self.low).long()
        if self.high is not None:
            lanes = lanes & 0xFFFFFFFF | select(self.high).long() << 32
        shifts = torch.arange(0, FIELDS * bits, bits, device=lanes.device)
        fields: Tensor = lanes[:, :, None] >> shifts[:, None]
        codes = fields.byte().flatten(1) & (1 << bits) - 1
        offsets = None if self.offsets is None else select(self.offsets).flatten(1)
        supers = None if self.super_scales is None else select(self.super_scales)
        scales = select(self.scales).flatten(1)
        weights = Quantized(self.format, codes, scales, offsets, supers, self.phase)
        return weights.dequantize()[:, : self.inputs]


@dataclass(frozen=True)
class Matrix:
    runs: list[Tensor | Packed]  # of outputs, one for each change of format
    bias: Tensor | None
    dtype: torch.dtype

    @classmethod
    def of(
        cls, parts: Sequence[Weights], bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> "Matrix":
        runs = [
            Packed.of([part for part in run if isinstance(part, Quantized)], device)
            if format
            else torch.cat([part.to(device, dtype) for part in run if isinstance(part, Tensor)])
            for format, run in runs_of_one_format(parts)
        ]
        return cls(runs, None if bias is None else bias.to(device, dtype, copy=True), dtype)

    def rows(self, indices: Tensor) -> Tensor:
        """Zeros for an index outside the matrix."""
        (table,) = self.runs
        held = indices.clamp(0, len(table) - 1)
        return table[held].to(self.dtype) * (indices == held)[:, None]

    def multiply(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if len(self.runs) == 1 and isinstance(self.runs[0], Tensor):
            return functional.linear(x, self.runs[0], self.bias)
        stride = max(WIDENED_WEIGHTS // x.shape[1], 1)
        products = [
            functional.linear(x, run[start : start + stride].to(self.dtype))
            for run in self.runs
            for start in range(0, len(run), stride)
        ]
        y = torch.cat(products, dim=1)
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class Stack:
    """A Matrix for each expert. Its tensors have the experts as an extra, first dimension."""

    runs: list[Tensor | Packed]
    dtype: torch.dtype

    @classmethod
    def of(
        cls,
        read: Callable[[int], Sequence[Weights]],
        num_experts: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> "Stack":
        """Only one expert at a time is held twice."""
        runs: list[Tensor | Packed] = []
        for expert in range(num_experts):
            own = Matrix.of(read(expert), None, device, dtype).runs
            runs = runs or [_map(run, lambda t: t.new_empty(num_experts, *t.shape)) for run in own]
            for stacked, tensor in zip(_tensors(runs), _tensors(own), strict=True):
                stacked[expert] = tensor
        return cls(runs, dtype)

    @property
    def num_experts(self) -> int:
        return len(_tensors(self.runs)[0])

    def __getitem__(self, expert: int) -> Matrix:
        return Matrix([_map(run, lambda t: t[expert]) for run in self.runs], None, self.dtype)


def _map(run: Tensor | Packed, change: Callable[[Tensor], Tensor]) -> Tensor | Packed:
    if isinstance(run, Tensor):
        return change(run)
    changed: dict[str, Any] = {k: change(v) for k, v in vars(run).items() if isinstance(v, Tensor)}
    return replace(run, **changed)


def _tensors(runs: Sequence[Tensor | Packed]) -> list[Tensor]:
    groups = ([run] if isinstance(run, Tensor) else run.tensors for run in runs)
    return [tensor for group in groups for tensor in group if tensor is not None]
