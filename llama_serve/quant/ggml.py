"""GGUF's blocks of weights, from bytes to tensors. Those in FORMATS keep their codes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llama_serve.quant.format import FORMATS, STORED_DTYPES, Quantized, Weights

Array = NDArray[Any]
Unpacked = tuple[Array, Array, Array | None]  # codes, scales and offsets, a row for each block


def block_shape(type: str) -> tuple[int, int]:
    """How many weights a block holds, and in how many bytes."""
    import gguf  # Slow to import, and often not needed.

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


def can_decode(type: str) -> bool:
    try:
        decode(np.zeros((1, block_shape(type)[1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def decode(data: Array, type: str) -> Weights:
    """From [rows, the bytes of whole blocks]. Floats come as a view, and other types in fp32."""
    if type in STORED_DTYPES:
        return torch.from_numpy(data).view(STORED_DTYPES[type])
    if type not in FORMATS:
        import gguf

        return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type]))

    def matrix(values: Array) -> Tensor:
        return torch.from_numpy(values).reshape(len(data), -1)

    codes, scales, offsets = UNPACKERS[type](data.reshape(-1, block_shape(type)[1]))
    # A K-quant's two levels of scales are folded into one, which is off by 2 ** -11 at most.
    folded = None if offsets is None else matrix(offsets).half()
    return Quantized(FORMATS[type], matrix(codes), matrix(scales).half(), folded)


def _q8_0(blocks: Array) -> Unpacked:
    scale, codes = _split_fields(blocks, 2)
    return codes ^ 0x80, _half(scale), None


def _q4_0(blocks: Array) -> Unpacked:
    scale, codes = _split_fields(blocks, 2)
    return _unpack_bits(codes, bits=4, run=16), _half(scale), None


def _q5_0(blocks: Array) -> Unpacked:
    scale, high, low = _split_fields(blocks, 2, 4)
    high = np.unpackbits(high.ravel(), bitorder="little")
    return _unpack_bits(low, bits=4, run=16) | high * 16, _half(scale), None


def _q4_k(blocks: Array) -> Unpacked:
    factors, codes = _split_fields(blocks, 16)
    return _unpack_bits(codes, bits=4, run=32), *_scales_and_offsets(factors)


def _q5_k(blocks: Array) -> Unpacked:
    factors, high, low = _split_fields(blocks, 16, 32)
    codes = _unpack_bits(low, bits=4, run=32) | _unpack_bits(high, bits=1, run=32) * 16
    return codes, *_scales_and_offsets(factors)


def _q6_k(blocks: Array) -> Unpacked:
    low, high, steps, scale = _split_fields(blocks, 128, 64, 16)
    codes = _unpack_bits(low, bits=4, run=64) | _unpack_bits(high, bits=2, run=32) * 16
    return codes, _half(scale) * steps.view(np.int8), None


UNPACKERS: dict[str, Callable[[Array], Unpacked]] = {
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "Q5_K": _q5_k,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q4_0": _q4_0,
}


def _scales_and_offsets(factors: Array) -> tuple[Array, Array]:
    """Each of eight groups has a 6-bit multiple of the block's scale, and one of its offset.

    The first four groups' take a byte each. The others' lie in nibbles and the spare top bits.
    """
    scale, offset, scales, offsets, nibbles = _split_fields(factors, 2, 2, 4, 4)
    scales = np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4])
    offsets = np.hstack([offsets & 63, nibbles >> 4 | offsets >> 6 << 4])
    return _half(scale) * scales, -_half(offset) * offsets


def _split_fields(blocks: Array, *sizes: int) -> list[Array]:
    """The blocks' fields of these sizes in bytes, and the rest, each contiguous."""
    fields = np.hsplit(blocks, np.cumsum(sizes))
    return [_rows_as_scalars(field).copy().view(np.uint8) for field in fields]


def _unpack_bits(packed: Array, bits: int, run: int) -> Array:
    """A byte for each code, flat. Each `run` bytes give their lowest bits first, then the next."""
    runs = packed.reshape(-1, run)
    planes = [_rows_as_scalars(runs >> shift & (1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.hstack(planes).view(np.uint8).ravel()


def _rows_as_scalars(rows: Array) -> Array:
    """Each row as one element, which numpy copies many times faster than a few bytes."""
    return rows.view(f"V{rows.shape[1]}")


def _half(field: Array) -> Array:
    return field.view("<f2").astype(np.float32)
