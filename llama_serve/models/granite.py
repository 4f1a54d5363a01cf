"""Dense Granite 3.x and 4.1: Llama with four multipliers."""

from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, Ends, pre_norm_block
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.models import llama
from llama_serve.weights.checkpoint import Positive
from llama_serve.weights.gguf_config import GgufMapping


class Config(llama.Config, frozen=True, kw_only=True):
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = 1.0  # in place of 1 / sqrt(head_dim)
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0  # a divisor


def attention(config: Config, load: Loader) -> Attention:
    return Attention(
        load / "self_attn",
        config.hidden_size,
        config.heads,
        config.rope,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        scale=config.attention_multiplier,
    )


def block(config: Config, load: Loader, layer: int) -> Block:
    sizes = config.hidden_size, config.intermediate_size
    mlp = MLP(load / "mlp", *sizes, config.hidden_act, bias=config.mlp_bias)
    return pre_norm_block(load, config, attention(config, load), mlp, config.residual_multiplier)


def ends(config: Config, load: Loader) -> Ends:
    return Ends(config, load, config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


GGUF = GgufMapping(
    "granite",
    permutes_qk=True,
    keys={
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    defaults={"attention_multiplier": None},
    requires={"rope.scaling.finetuned": True},  # llama.cpp's switch for Granite's RoPE
)
TINY_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}

FAMILY = Family(
    model_types=("granite",),
    config=Config,
    block=block,
    ends=ends,
    gguf=GGUF,
    tiny={
        "granite": TINY_MULTIPLIERS | {"tie_word_embeddings": True},
        "granite-biased": TINY_MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    },
)
