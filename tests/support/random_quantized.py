"""Quantized matrices whose every field is random, for testing kernels."""

import torch

from llama_serve.quant.format import FORMATS, Quantized, count_super_blocks


def random_quantized(name, outputs, inputs, start=0):
    """Weights of about 0.3, as columns from `start` on of a wider matrix."""
    format, width = FORMATS[name], start + inputs
    codes = torch.randint(1 << format.bits, (outputs, width), dtype=torch.uint8)
    shape, super_scales = (outputs, width // format.group_size), None
    sizes = torch.tensor([2**-format.bits, format.has_offsets / 4])  # of a scale and an offset
    if format.has_super_blocks:
        scales, offsets = torch.randint(-128, 128, (2, *shape), dtype=torch.int8)
        super_scales = (torch.randn(outputs, count_super_blocks(0, width), 2) * sizes / 74).half()
    elif format.table:
        scales, offsets = torch.randint(120, 126, (2, *shape), dtype=torch.uint8)
    else:
        scales, offsets = (torch.randn(*shape, 2) * sizes).half().unbind(2)
    whole = Quantized(format, codes, scales, offsets if format.has_offsets else None, super_scales)
    return whole.columns(range(start, width), first=0)
