"""Llama 2 and 3.x, Code Llama, SmolLM2, and the many models that share their architecture.

SmolVLM and Idefics3 wrap it with a vision tower. Their images need nothing but their rows.
"""

from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import DecoderConfig
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.weights.gguf_config import GgufMapping


class Config(DecoderConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


def block(config: Config, load: Loader, layer: int) -> Block:
    width, bias = config.hidden_size, config.attention_bias
    attention = Attention(
        load / "self_attn", width, config.heads, config.rope, qkv_bias=bias, output_bias=bias
    )
    mlp = MLP(
        load / "mlp", width, config.intermediate_size, config.hidden_act, bias=config.mlp_bias
    )
    return pre_norm_block(load, config, attention, mlp)


FAMILY = Family(
    model_types=("llama",),
    config=Config,
    block=block,
    wrappers={name: text_half("llama", is_tied=False) for name in ("idefics3", "smolvlm")},
    gguf=GgufMapping("llama", permutes_qk=True),
    tiny={
        "llama2": {"num_key_value_heads": 6},
        "code-llama": {"rope_theta": 1e6, "attention_bias": True, "mlp_bias": True},
        "llama-linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        "llama3.2": {
            "tie_word_embeddings": True,
            "num_key_value_heads": 1,
            "rope_theta": 5e5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
    },
)
