"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values, and optional windows."""

import msgspec

from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import DecoderConfig, is_sliding
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.weights.checkpoint import Size
from llama_serve.weights.gguf_config import GgufMapping


class Config(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151_936
    intermediate_size: Size = 22_016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096  # may be 0 where it is not in use
    max_window_layers: int = 28  # Despite its name, the first layer that has a window.
    layer_types: list[str] | None = None

    def window(self, layer: int) -> int | None:
        if not self.use_sliding_window:
            return None
        types = self.layer_types
        has_window = is_sliding(types, layer) if types else layer >= self.max_window_layers
        return msgspec.convert(self.sliding_window, Size | None) if has_window else None


def block(config: Config, load: Loader, layer: int) -> Block:
    width, window = config.hidden_size, config.window(layer)
    attention = Attention(
        load / "self_attn", width, config.heads, config.rope, qkv_bias=True, window=window
    )
    mlp = MLP(load / "mlp", width, config.intermediate_size, config.hidden_act)
    return pre_norm_block(load, config, attention, mlp)


FAMILY = Family(
    model_types=("qwen2",),
    config=Config,
    block=block,
    gguf=GgufMapping("qwen2"),
    tiny={
        "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        "qwen2.5-yarn": {
            "num_key_value_heads": 3,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 4096,
            },
        },
    },
)
