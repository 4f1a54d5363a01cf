"""Decoders of real models' shapes, with a layer or two and no values."""

import torch

from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.models import glm4_moe, qwen3_moe
from llama_serve.models.registry import tiny_config
from llama_serve.parallel.group import Group
from llama_serve.quant.format import quantize
from llama_serve.weights.checkpoint import Checkpoint, index_of
from tests.support.shapes import shaped

META = Group(torch.device("meta"))

SHAPES = {
    "Llama-3.1-8B": shaped(4096, 14336, 32, 8, 128),
    "Qwen2.5-0.5B": shaped(896, 4864, 14, 2, 64),
    "Gemma-3-4B": shaped(2560, 10240, 8, 4, 256, windows=(1024, None), qk_norm=True),
    "Phi-3-mini": shaped(3072, 8192, 32, 32, 96, windows=(2047,)),
    "Llama-3.1-405B, a rank of 8": shaped(16384, 6656, 16, 1, 128),
    "Qwen3-32B, a rank of 3": shaped(5120, 8544, 24, 3, 128, qk_norm=True),
    "Danube-1.8B": shaped(2560, 6912, 32, 8, 80, windows=(4096,)),
}
MIXTURES = {
    "Qwen3-30B-A3B": (qwen3_moe.FAMILY, qwen3_moe.Config(num_hidden_layers=1, head_dim=128)),
    "GLM-4.5-Air, a rank of 4": (
        glm4_moe.FAMILY,
        glm4_moe.Config(
            num_hidden_layers=1,
            first_k_dense_replace=0,
            num_attention_heads=24,
            num_key_value_heads=2,
            head_dim=128,
            moe_intermediate_size=352,
            n_group=8,  # as in DeepSeek-V3, so that choosing by groups is compiled too
            topk_group=4,
        ),
    ),
}


class Hollow(Checkpoint):
    def __init__(self, shapes, format):
        self.shapes, self.format = shapes, format

    def read(self, name, rows=None, columns=None):
        whole = torch.empty(self.shapes[name], device="meta")
        part = whole[index_of(rows, columns)]
        if self.format is None or "_proj" not in name:
            return part
        return quantize(part, self.format)

    def unmap(self):
        pass


def hollow(family, config, format=None):
    shapes = ModelSource.random(family, config, torch.float32).whole.shapes
    return ModelSource(family, config, Hollow(shapes, format))


def hollow_model(name, dtype, graph_tokens=0, format=None):
    """`name` is one of SHAPES or MIXTURES, or a family's tiny variant."""
    family, config = (SHAPES | MIXTURES).get(name) or tiny_config(name)
    return Decoder(hollow(family, config, format), CudaBackend(META, dtype, graph_tokens))
