"""Decoders of real models' shapes, with a layer or two and no values."""

import torch

from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.group import Group
from llama_serve.quant.format import Quantized
from llama_serve.weights.checkpoint import Checkpoint, index_of
from llama_serve.weights.config import ModelConfig
from llama_serve.weights.rope import Rope

META = Group(torch.device("meta"))


def config(hidden, ffn, heads, kv_heads, head_dim, windows=(None,), qk_norm=False):
    return ModelConfig(
        vocab_size=128,
        hidden_size=hidden,
        ffn_size=ffn,
        num_layers=len(windows),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=1e-5,
        rotary=Rope(),
        trained_seq_len=4096,
        windows=windows,
        qk_norm=qk_norm,
    )


SHAPES = {
    "Llama-3.1-8B": config(4096, 14336, 32, 8, 128),
    "Qwen2.5-0.5B": config(896, 4864, 14, 2, 64),
    "Gemma-3-4B": config(2560, 10240, 8, 4, 256, windows=(1024, None), qk_norm=True),
    "Phi-3-mini": config(3072, 8192, 32, 32, 96, windows=(2047,)),
    "Llama-3.1-405B, a rank of 8": config(16384, 6656, 16, 1, 128),
    "Qwen3-32B, a rank of 3": config(5120, 8544, 24, 3, 128, qk_norm=True),
    "Danube-1.8B": config(2560, 6912, 32, 8, 80, windows=(4096,)),
}


class Hollow(Checkpoint):
    def __init__(self, config, format):
        self.config, self.format = config, format

    def read(self, name, rows=None, columns=None):
        whole = torch.empty(self.config.tensor_shapes()[name], device="meta")
        part = whole[index_of(rows, columns)]
        if self.format is None or "_proj" not in name:
            return part
        scales = part[:, :: self.format.group_size].half()
        return Quantized(self.format, part.byte(), scales, None)

    def unmap(self):
        pass


def hollow_model(name, dtype, graph_tokens=0, format=None):
    return Decoder(Hollow(SHAPES[name], format), CudaBackend(META, dtype, graph_tokens))
