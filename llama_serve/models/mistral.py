"""Mistral 7B, Nemo and Small, and Ministral 8B: Llama with a sliding window on some or all layers.

Their GGUF files name the architecture `llama`, and as in llama.cpp have no window.
"""

from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import DecoderConfig, is_sliding
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.weights.checkpoint import Size


class Config(DecoderConfig, frozen=True, kw_only=True):
    intermediate_size: Size = 14_336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None

    def window(self, layer: int) -> int | None:
        has_window = not self.layer_types or is_sliding(self.layer_types, layer)
        return self.sliding_window if has_window else None


def block(config: Config, load: Loader, layer: int) -> Block:
    width, window = config.hidden_size, config.window(layer)
    attention = Attention(load / "self_attn", width, config.heads, config.rope, window=window)
    mlp = MLP(load / "mlp", width, config.intermediate_size, config.hidden_act)
    return pre_norm_block(load, config, attention, mlp)


FAMILY = Family(
    model_types=("mistral", "ministral"),
    config=Config,
    block=block,
    tiny={
        "mistral": {"sliding_window": 21, "head_dim": 80},
        "ministral": {
            "model_type": "ministral",
            "head_dim": 16,
            "sliding_window": 9,
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        },
    },
)
