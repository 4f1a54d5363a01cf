"""Gemma 2: norms before and after each layer, sliding windows, and soft caps on the scores."""

from typing import Any, Self

from msgspec import structs

from llama_serve.errors import UnsupportedModelError
from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, Ends, sandwich_block
from llama_serve.layers.config import NumLayers, SlidingConfig
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.layers.rope import Rope
from llama_serve.weights.checkpoint import ConfigValues, Positive, Size
from llama_serve.weights.gguf_config import SLIDING_KEYS, GgufMapping, GgufValues


class Config(SlidingConfig, frozen=True, kw_only=True):
    vocab_size: Size = 256_000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: NumLayers = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    sliding_window: Size | None = 4096
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256  # takes the place of head_dim in the scores' scale
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    use_bidirectional_attention: bool | str | None = None

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention not in (None, False, "vision"):
            raise UnsupportedModelError("its attention is not causal")

    def with_usual_scale(self) -> Self:
        return structs.replace(self, query_pre_attn_scalar=self.heads.head_dim)


def make_block(
    config: Config, load: Loader, layer: int, rope: Rope, is_gemma3: bool = False
) -> Block:
    load, width = load.zero_centred, config.hidden_size
    attention = Attention(
        load / "self_attn",
        width,
        config.heads,
        rope,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=is_gemma3,
        window=config.window(layer),
        bidirectional_images=is_gemma3,
        scale=config.query_pre_attn_scalar**-0.5,
        softcap=config.attn_logit_softcapping,
    )
    mlp = MLP(load / "mlp", width, config.intermediate_size, config.hidden_activation)
    return sandwich_block(load, config, attention, mlp)


def ends(config: Config, load: Loader) -> Ends:
    scale, softcap = config.hidden_size**0.5, config.final_logit_softcapping
    return Ends(config, load.zero_centred, embedding_scale=scale, logit_softcap=softcap)


def guess_scale(values: ConfigValues, layers_of_27b: int) -> dict[str, Any]:
    """GGUF has no key for query_pre_attn_scalar. llama.cpp knows the one exception by its depth."""
    is_27b = values["num_hidden_layers"] == layers_of_27b
    size = values["hidden_size"] // values["num_attention_heads"] if is_27b else values["head_dim"]
    return {"query_pre_attn_scalar": size}


def from_gguf(file: GgufValues) -> ConfigValues:
    return guess_scale(file.config, layers_of_27b=46)


TINY = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 19}

FAMILY = Family(
    model_types=("gemma2",),
    config=Config,
    block=lambda config, load, layer: make_block(config, load, layer, config.rope),
    ends=ends,
    overflows_float16=True,
    gguf=GgufMapping(
        "gemma2",
        keys=SLIDING_KEYS
        | {"attn_logit_softcapping": "attn_logit_softcapping"}
        | {"final_logit_softcapping": "final_logit_softcapping"},
        derive=from_gguf,
        shifted_norms=("norm.weight",),
    ),
    tiny={"gemma2": TINY | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}},
)
