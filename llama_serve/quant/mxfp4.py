"""Decodes MXFP4 as safetensors files store it. GGUF's layout of the same values is in ggml.py."""

import torch
from torch import Tensor

from llama_serve.quant.format import FORMATS, Quantized


def decode(blocks: Tensor, scales: Tensor) -> Quantized:
    """Decode uint8 `blocks` [outputs, groups, 16] and their E8M0 `scales`, uint8 [outputs, groups].

    Neighbouring inputs share a byte, and the earlier one has its low half.
    """
    pairs = blocks.to(torch.int16, memory_format=torch.contiguous_format)
    pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F)  # a code in each byte, little-endian
    return Quantized(FORMATS["MXFP4"], pairs.view(torch.uint8).flatten(1), scales, None)
