"""Mixtral 8x7B and 8x22B: Mistral with a mixture of experts in every layer."""

from typing import Self

from msgspec import structs

from llama_serve.backends.specs import Routing
from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import DecoderConfig, NumExperts
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.moe import MoE
from llama_serve.weights.checkpoint import Positive, Size
from llama_serve.weights.gguf_config import GgufMapping


class Config(DecoderConfig, frozen=True, kw_only=True):
    intermediate_size: Size = 14_336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Size | None = None
    num_local_experts: NumExperts = 8
    num_experts_per_tok: Size = 2

    def with_few_experts(self, size: int) -> Self:
        return structs.replace(self, num_local_experts=3, num_experts_per_tok=3)


def block(config: Config, load: Loader, layer: int) -> Block:
    width, window = config.hidden_size, config.sliding_window
    attention = Attention(load / "self_attn", width, config.heads, config.rope, window=window)
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    moe = MoE(load / "mlp", width, config.intermediate_size, config.hidden_act, routing)
    return pre_norm_block(load, config, attention, moe)


FAMILY = Family(
    model_types=("mixtral",),
    config=Config,
    block=block,
    aliases={"num_experts": "num_local_experts"},
    renames={"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
    gguf=GgufMapping(
        "llama",
        permutes_qk=True,
        keys={"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"},
    ),
    tiny={"mixtral": {"num_local_experts": 4, "sliding_window": 21}},
)
