"""Qwen3-30B-A3B, Qwen3-235B-A22B and Qwen3-Coder: Qwen3 with a mixture of experts."""

from typing import Self

from msgspec import convert, structs

from llama_serve.backends.specs import Routing
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import NumExperts, NumLayers
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.layers.moe import MoE
from llama_serve.models import qwen3
from llama_serve.weights.checkpoint import Size
from llama_serve.weights.gguf_config import GgufMapping


class Config(qwen3.Config, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144  # of the layers that have no experts
    num_hidden_layers: NumLayers = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: NumExperts = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1  # Every so many layers, one has experts.
    mlp_only_layers: list[int] | None = []

    def window(self, layer: int) -> int | None:
        """Unlike in dense Qwen3, all layers have the window or none has."""
        window: int | None = convert(self.sliding_window or None, Size | None)
        return window if self.use_sliding_window else None

    def with_few_experts(self, size: int) -> Self:
        counts = {"num_experts": 3, "num_experts_per_tok": 3}
        return structs.replace(self, moe_intermediate_size=size, **counts)


def block(config: Config, load: Loader, layer: int) -> Block:
    width, activation = config.hidden_size, config.hidden_act
    attention = qwen3.attention(config, load, layer)
    if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
        mlp = MLP(load / "mlp", width, config.intermediate_size, activation)
        return pre_norm_block(load, config, attention, mlp)
    routing = Routing(
        config.num_experts, config.num_experts_per_tok, renormalizes=config.norm_topk_prob
    )
    moe = MoE(load / "mlp", width, config.moe_intermediate_size, activation, routing)
    return pre_norm_block(load, config, attention, moe)


_TINY = {"head_dim": 16, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}

FAMILY = Family(
    model_types=("qwen3_moe",),
    config=Config,
    block=block,
    aliases={"num_local_experts": "num_experts"},
    gguf=GgufMapping(
        "qwen3moe",
        keys={
            "num_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
        },
        defaults={"norm_topk_prob": True},
    ),
    tiny={
        "qwen3_moe": _TINY | {"norm_topk_prob": True},
        "qwen3_moe-mixed": _TINY
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": 9},
    },
    not_in_gguf=("qwen3_moe-mixed",),
)
