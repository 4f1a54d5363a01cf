"""Decodes GGML's quantization blocks, as GGUF files store them, into tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llama_serve.quant.format import FORMATS, STORED_DTYPES, Quantized, Weights

Array = NDArray[Any]


class Unpacked(NamedTuple):
    """The fields of a Quantized, block after block."""

    codes: Array
    scales: Array
    offsets: Array | None = None
    super_scales: Array | None = None


def block_shape(type: str) -> tuple[int, int]:
    """Return how many weights a block of this GGML type holds, and its size in bytes."""
    import gguf  # Slow to import, and often not needed.

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


def can_decode(type: str) -> bool:
    try:
        decode(np.zeros((1, block_shape(type)[1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def decode(data: Array, type: str) -> Weights:
    """Decode `data`, which is uint8 [rows, bytes of whole blocks].

    A float type is returned as a view, a type in FORMATS stays quantized, and any other type is
    dequantized to fp32.
    """
    if type in STORED_DTYPES:
        return torch.from_numpy(data).view(STORED_DTYPES[type])
    if type not in FORMATS:
        import gguf

        return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[type]))

    def matrix(values: Array, *inner: int) -> Tensor:
        return torch.from_numpy(values).reshape(len(data), -1, *inner)

    codes, scales, offsets, super_scales = UNPACKERS[type](data.reshape(-1, block_shape(type)[1]))
    return Quantized(
        FORMATS[type],
        matrix(codes),
        matrix(scales).view(FORMATS[type].scale_dtype),
        None if offsets is None else matrix(offsets),
        None if super_scales is None else matrix(super_scales.view("<f2"), 2),
    )


def _q8_0(blocks: Array) -> Unpacked:
    scale, codes = _split_fields(blocks, 2)
    return Unpacked(codes ^ 0x80, scale)


def _q4_0(blocks: Array) -> Unpacked:
    scale, codes = _split_fields(blocks, 2)
    return Unpacked(_unpack_bits(codes, bits=4, run=16), scale)


def _mxfp4(blocks: Array) -> Unpacked:
    scale, codes = _split_fields(blocks, 1)
    return Unpacked(_unpack_bits(codes, bits=4, run=16), scale)


def _q5_0(blocks: Array) -> Unpacked:
    scale, high, low = _split_fields(blocks, 2, 4)
    return Unpacked(_join_five_bits(low, high), scale)


def _q5_1(blocks: Array) -> Unpacked:
    scale, offset, high, low = _split_fields(blocks, 2, 2, 4)
    return Unpacked(_join_five_bits(low, high), scale, offset.view("<f2"))


def _q4_k(blocks: Array) -> Unpacked:
    super_scales, multiples, codes = _split_fields(blocks, 4, 12)
    codes = _unpack_bits(codes, bits=4, run=32)
    return Unpacked(codes, *_scales_and_offsets(multiples), super_scales)


def _q5_k(blocks: Array) -> Unpacked:
    super_scales, multiples, high, low = _split_fields(blocks, 4, 12, 32)
    codes = _unpack_bits(low, bits=4, run=32) | _unpack_bits(high, bits=1, run=32) * 16
    return Unpacked(codes, *_scales_and_offsets(multiples), super_scales)


def _q6_k(blocks: Array) -> Unpacked:
    low, high, scales, super_scale = _split_fields(blocks, 128, 64, 16)
    codes = _unpack_bits(low, bits=4, run=64) | _unpack_bits(high, bits=2, run=32) * 16
    return Unpacked(codes, scales, None, super_scale.view("<u2").astype("<u4"))


UNPACKERS: dict[str, Callable[[Array], Unpacked]] = {
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "Q5_K": _q5_k,
    "Q5_1": _q5_1,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q4_0": _q4_0,
    "MXFP4": _mxfp4,
}


def _join_five_bits(low: Array, high: Array) -> Array:
    return _unpack_bits(low, bits=4, run=16) | np.unpackbits(high.ravel(), bitorder="little") * 16


def _scales_and_offsets(multiples: Array) -> tuple[Array, Array]:
    """Decode the scales and offsets of the eight groups in a Q4_K or Q5_K super-block.

    Each is a 6-bit multiple of the super-block's own scale or offset. For the first four groups the
    multiples are the low bits of a byte each. For the others they are split between a nibble and
    the top two bits of those bytes.
    """
    scales, offsets, nibbles = _split_fields(multiples, 4, 4)
    scales = np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4])
    offsets = np.hstack([offsets & 63, nibbles >> 4 | offsets >> 6 << 4])
    return scales, -offsets.view(np.int8)  # GGML subtracts its offsets.


def _split_fields(blocks: Array, *sizes: int) -> list[Array]:
    """Split each block into fields of these byte `sizes` and the rest, as contiguous arrays."""
    fields = np.hsplit(blocks, np.cumsum(sizes))
    return [_rows_as_scalars(field).copy().view(np.uint8) for field in fields]


def _unpack_bits(packed: Array, bits: int, run: int) -> Array:
    """Unpack codes of `bits` bits into a flat array with one byte per code.

    Each `run` of bytes gives the lowest bits of all its bytes first, then the next bits, and so on.
    """
    runs = packed.reshape(-1, run)
    planes = [_rows_as_scalars(runs >> shift & (1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.hstack(planes).view(np.uint8).ravel()


def _rows_as_scalars(rows: Array) -> Array:
    """View each row as one element, which numpy copies many times faster than a short row."""
    return rows.view(f"V{rows.shape[1]}")
