"""GLM-4.5, 4.5-Air, 4.6 and 4.7: partial RoPE, and sigmoid-routed experts beside shared ones."""

from typing import Annotated, Self

from msgspec import Meta, structs

from llama_serve.backends.specs import Routing
from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, Layer, pre_norm_block
from llama_serve.layers.config import NumExperts, NumLayers, PartialRopeConfig
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.layers.moe import MoE
from llama_serve.layers.mtp import MtpHead, MtpNames
from llama_serve.weights.checkpoint import Positive, Size
from llama_serve.weights.gguf_config import GgufMapping

MTP_NAMES = MtpNames("enorm", "hnorm", "eh_proj", "shared_head.norm")


class Config(PartialRopeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 151_552
    intermediate_size: Size = 10_944  # of the first layers, which have no experts
    num_hidden_layers: NumLayers = 46
    num_attention_heads: Size = 96
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: Positive = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: int = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: NumExperts = 128
    n_shared_experts: Annotated[int, Meta(ge=0)] = 1
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Size = 1
    topk_group: Size = 1

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace

    def with_few_experts(self, size: int) -> Self:
        counts = {"n_routed_experts": 3, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
        return structs.replace(self, moe_intermediate_size=size, first_k_dense_replace=1, **counts)


def feed_forward(config: Config, load: Loader, layer: int) -> Layer:
    width, size, activation = config.hidden_size, config.moe_intermediate_size, config.hidden_act
    if config.is_dense(layer):
        return MLP(load, width, config.intermediate_size, activation)
    routing = Routing(
        config.n_routed_experts,
        config.num_experts_per_tok,
        is_sigmoid=True,
        renormalizes=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        has_bias=True,
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )
    shared_size = size * config.n_shared_experts
    shared = MLP(load / "shared_experts", width, shared_size, activation) if shared_size else None
    return MoE(load, width, size, activation, routing, shared=shared)


def block(config: Config, load: Loader, layer: int) -> Block:
    attention = Attention(
        load / "self_attn",
        config.hidden_size,
        config.heads,
        config.rope,
        qkv_bias=config.attention_bias,
        qk_norm=config.use_qk_norm,
    )
    return pre_norm_block(load, config, attention, feed_forward(config, load / "mlp", layer))


def mtp(config: Config, load: Loader) -> MtpHead:
    """The head is stored as one more hidden layer."""
    load = load.for_layer(load.layer)
    return MtpHead(load, MTP_NAMES, config.hidden_size, block(config, load, load.layer))


GGUF = GgufMapping(
    "glm4moe",
    keys={
        "gguf_rotary_dim": "rope.dimension_count",
        "first_k_dense_replace": "leading_dense_block_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        "n_routed_experts": "expert_count",
        "n_shared_experts": "expert_shared_count",
        "num_experts_per_tok": "expert_used_count",
        "norm_topk_prob": "expert_weights_norm",
        "routed_scaling_factor": "expert_weights_scale",
        "n_group": "expert_group_count",
        "topk_group": "expert_group_used_count",
    },
    defaults={"first_k_dense_replace": 0, "n_shared_experts": 0, "norm_topk_prob": False},
    names={
        **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
        "shared_head.norm": "nextn.shared_head_norm",
    },
    switches={"use_qk_norm": "self_attn.q_norm.weight"},
    requires={"expert_gating_func": 2},  # sigmoid
)
_TINY = {"head_dim": 16, "moe_intermediate_size": 96, "num_experts_per_tok": 3}
# transformers saves no layer for multi-token prediction, and llama.cpp expects this many.
_TINY |= {"num_nextn_predict_layers": 0}

FAMILY = Family(
    model_types=("glm4_moe",),
    config=Config,
    block=block,
    mtp=mtp,
    aliases={"num_local_experts": "n_routed_experts"},
    gguf=GGUF,
    tiny={
        "glm4_moe": _TINY
        | {"n_routed_experts": 5, "attention_bias": True, "routed_scaling_factor": 1.8},
        "glm4_moe-grouped": _TINY
        | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
        | {"use_qk_norm": True, "norm_topk_prob": False},
    },
)
