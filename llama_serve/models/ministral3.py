"""Ministral 3 and Devstral 2: Llama with YaRN, and with queries that grow with their position.

The `mistral3` wrapper puts a vision tower beside one of these, or beside a plain Mistral as in
Mistral Small 3.1. Only the text half is loaded. llama.cpp calls both `mistral3`.
"""

from typing import Any

import msgspec

from llama_serve.backends.specs import QueryScaling
from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import DecoderConfig, NumLayers
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.weights.checkpoint import Size
from llama_serve.weights.gguf_config import GgufMapping

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Size = 131_072
    intermediate_size: Size = 14_336
    num_hidden_layers: NumLayers = 34
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    max_position_embeddings: Size = 262_144
    sliding_window: Size | None = None

    @property
    def rope_values(self) -> dict[str, Any]:
        """As in transformers, a config that states no RoPE scaling gets Ministral 3's."""
        is_stated = self.rope_scaling or self.rope_parameters is not None
        return super().rope_values if is_stated else _YARN

    @property
    def query_scaling(self) -> QueryScaling | None:
        beta = msgspec.convert(self.rope_values.get("llama_4_scaling_beta", 0), float)
        return QueryScaling(beta, int(self.rope.original_max_position_embeddings)) if beta else None


def block(config: Config, load: Loader, layer: int) -> Block:
    attention = Attention(
        load / "self_attn",
        config.hidden_size,
        config.heads,
        config.rope,
        window=config.sliding_window,
        query_scaling=config.query_scaling,
    )
    mlp = MLP(load / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    return pre_norm_block(load, config, attention, mlp)


FAMILY = Family(
    model_types=("ministral3",),
    config=Config,
    block=block,
    wrappers={"mistral3": text_half("mistral")},
    gguf=GgufMapping(
        "mistral3",
        permutes_qk=True,
        keys={
            "rope_parameters.llama_4_scaling_beta": "attention.temperature_scale",
            "rope_parameters.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        },
        defaults={"rope_parameters.mscale": 1.0},
    ),
    tiny={
        "ministral3": {
            "head_dim": 32,
            "max_position_embeddings": 320,
            "rope_parameters": _YARN
            | {
                "original_max_position_embeddings": 20,
                "beta_fast": 2.0,
                "beta_slow": 0.125,
                "mscale_all_dim": 0.5,
                "llama_4_scaling_beta": 0.5,
            },
        },
    },
)
