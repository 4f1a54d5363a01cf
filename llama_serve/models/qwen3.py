"""Dense Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.models import qwen2
from llama_serve.weights.checkpoint import Size
from llama_serve.weights.gguf_config import GgufMapping


class Config(qwen2.Config, frozen=True, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False


def attention(config: Config, load: Loader, layer: int) -> Attention:
    return Attention(
        load / "self_attn",
        config.hidden_size,
        config.heads,
        config.rope,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        window=config.window(layer),
    )


def block(config: Config, load: Loader, layer: int) -> Block:
    mlp = MLP(load / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    return pre_norm_block(load, config, attention(config, load, layer), mlp)


FAMILY = Family(
    model_types=("qwen3",),
    config=Config,
    block=block,
    gguf=GgufMapping("qwen3"),
    tiny={
        "qwen3": {"head_dim": 32, "num_attention_heads": 10, "num_key_value_heads": 5},
        "qwen3-biased": {"head_dim": 16, "attention_bias": True},
    },
)
