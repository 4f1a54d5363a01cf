"""Decoders of real models' shapes, with a layer or two and no values."""

from functools import cache

import torch

from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.gated_delta import DeltaLayout
from llama_serve.layers.source import ModelSource
from llama_serve.models import (
    gemma2,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    muse_glimmer,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen4_moe,
)
from llama_serve.models.registry import tiny_config
from llama_serve.parallel.group import Group
from llama_serve.quant.rounding import quantize
from llama_serve.weights.checkpoint import Checkpoint, index_of
from llama_serve.weights.random import random_ngram_table
from tests.support.shapes import shaped


def _model(module, **values):
    return module.FAMILY, module.Config(**values)


SHAPES = {
    "Llama-3.1-8B": shaped(4096, 14336, 32, 8, 128),
    "Qwen2.5-0.5B": shaped(896, 4864, 14, 2, 64),
    "Gemma-3-4B": shaped(2560, 10240, 8, 4, 256, windows=(1024, None), qk_norm=True),
    "Phi-3-mini": shaped(3072, 8192, 32, 32, 96, windows=(2047,)),
    "Llama-3.1-405B, a rank of 8": shaped(16384, 6656, 16, 1, 128),
    "Qwen3-32B, a rank of 3": shaped(5120, 8544, 24, 3, 128, qk_norm=True),
    "Danube-1.8B": shaped(2560, 6912, 32, 8, 80, windows=(4096,)),
}
_GEMMA4 = {"num_hidden_layers": 2, "sliding_window": 1024, "attention_k_eq_v": True}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
_HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2}
# Models with experts, latent attention, heads of 512 or recurrent state: one layer of each kind.
RECENT = {
    "Qwen3-30B-A3B": _model(qwen3_moe, num_hidden_layers=1, head_dim=128),
    "gpt-oss-20b": _model(gpt_oss, num_hidden_layers=2, num_local_experts=32),
    "Gemma-4-26B-A4B": _model(
        gemma4,
        **_GEMMA4,
        hidden_size=2816,
        intermediate_size=2112,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "Gemma-4-31B": _model(
        gemma4,
        **_GEMMA4,
        hidden_size=5376,
        intermediate_size=21_504,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
    ),
    "Gemma-4-E2B": _model(
        gemma4,
        hidden_size=1536,
        intermediate_size=6144,
        num_key_value_heads=1,
        num_hidden_layers=4,
        sliding_window_pattern=2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    ),
    "Gemma-2-9B": _model(
        gemma2, num_hidden_layers=1, hidden_size=3584, num_attention_heads=16, num_key_value_heads=8
    ),
    "Muse-Glimmer-30B": _model(muse_glimmer, num_hidden_layers=2),
    "GLM-4.7-Flash": _model(glm4_moe_lite, num_hidden_layers=2),
    "GLM-4.5-Air": _model(
        glm4_moe,
        num_hidden_layers=1,
        first_k_dense_replace=0,
        num_attention_heads=96,
        head_dim=128,
        n_group=8,  # as in DeepSeek-V3, so that choosing by groups is compiled too
        topk_group=4,
    ),
    "Qwen3.8-27B": _model(
        qwen3_5,
        **_HYBRID,
        hidden_size=5120,
        intermediate_size=17_408,
        num_attention_heads=24,
        linear_num_value_heads=48,
    ),
    "Qwen3.6-35B-A3B": _model(qwen3_5_moe, **_HYBRID, gguf_layout=DeltaLayout(is_tiled=True)),
    "Qwen4-35B-A3B": _model(
        qwen4_moe,
        **_HYBRID,
        partial_rotary_factor=0.25,
        num_experts=256,
        num_experts_per_tok=8,
        hc_lowrank=256,
        indexer_head_dim=128,
        ple_layer_ids=[1],
        eos_token_id=248_044,
    ),
}


class Unconnected(Group):
    """One rank of several, whose collectives do nothing."""

    def all_reduce(self, x):
        return x

    def gather(self, x, columns):
        return x


class Hollow(Checkpoint):
    def __init__(self, shapes, format):
        self.shapes, self.format = shapes, format

    def read(self, name, rows=None, columns=None):
        shape = self.shapes[name]
        if self.format is None or "_proj" not in name or len(shape) < 2:
            return torch.empty(shape, device="meta")[index_of(rows, columns)]
        whole = _quantized(len(rows or range(shape[0])), shape[1], self.format)
        return whole.columns(columns or range(shape[1]), first=0)

    def ngram_table(self, module, shape):
        return random_ngram_table(shape)

    def unmap(self):
        pass


@cache
def _quantized(outputs, inputs, format):
    return quantize(torch.empty(outputs, inputs, device="meta"), format)


def hollow(family, config, format=None):
    shapes = ModelSource.random(family, config, torch.float32).whole.shapes
    return ModelSource(family, config, Hollow(shapes, format))


def hollow_model(name, dtype, graph_tokens=0, format=None, rank=0, num_ranks=1, kv_dtype=None):
    """`name` is one of SHAPES or RECENT, or a family's tiny variant."""
    family, config = (SHAPES | RECENT).get(name) or tiny_config(name)
    group = Unconnected(torch.device("meta"), rank, num_ranks)
    return Decoder(
        hollow(family, config, format), CudaBackend(group, dtype, graph_tokens, kv_dtype)
    )
