"""GLM-4.7-Flash: GLM-4's experts with latent attention. llama.cpp calls it `deepseek2`."""

from dataclasses import replace
from typing import Literal, Self

import msgspec
from msgspec import structs

from llama_serve.errors import UnsupportedModelError
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import NumExperts, NumLayers, layer_entry
from llama_serve.layers.family import Family
from llama_serve.layers.latent_attention import LatentAttention, LatentHeads
from llama_serve.layers.loader import Loader
from llama_serve.layers.mtp import MtpHead
from llama_serve.layers.rope import Rope
from llama_serve.models import glm4_moe
from llama_serve.weights.checkpoint import ConfigValues, Size
from llama_serve.weights.gguf_config import GgufValues


class Config(glm4_moe.Config, frozen=True, kw_only=True):
    vocab_size: Size = 154_880
    hidden_size: Size = 2048
    intermediate_size: Size = 10_240
    num_hidden_layers: NumLayers = 47
    num_attention_heads: Size = 20
    num_key_value_heads: Size | None = 20
    max_position_embeddings: Size = 202_752
    moe_intermediate_size: Size = 1536
    n_routed_experts: NumExperts = 64
    num_experts_per_tok: Size = 4
    routed_scaling_factor: float = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    q_lora_rank: Size | None = 768
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 192
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 256
    rope_interleave: bool = True

    @property
    def latent_heads(self) -> LatentHeads:
        sizes = self.q_lora_rank, self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim
        return LatentHeads(self.heads.num_heads, *sizes)

    @property
    def rope(self) -> Rope:
        return self.make_rope(dim=self.qk_rope_head_dim)

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return super().is_dense(layer)
        return layer_entry(self.mlp_layer_types, "mlp_layer_types", layer) == "dense"

    def shrink(self, vocab_size: int, hidden_size: int, intermediate_size: int) -> Self:
        small = super().shrink(vocab_size, hidden_size, intermediate_size)
        return structs.replace(small, num_attention_heads=2, mlp_layer_types=None)

    def with_usual_scale(self) -> Self:
        """The scale follows the size of a query, and the scores' spread that of the latent."""
        return structs.replace(self, qk_nope_head_dim=self.kv_lora_rank)


def block(config: Config, load: Loader, layer: int) -> Block:
    if config.rope.rope_type != "default" or not config.rope_interleave:
        raise UnsupportedModelError("latent attention takes only unscaled, interleaved RoPE")
    heads, bias = config.latent_heads, config.attention_bias
    attention = LatentAttention(load / "self_attn", config.hidden_size, heads, config.rope, bias)
    mlp = glm4_moe.feed_forward(config, load / "mlp", layer)
    return pre_norm_block(load, config, attention, mlp)


def mtp(config: Config, load: Loader) -> MtpHead:
    load, sparse = load.for_layer(load.layer), structs.replace(config, mlp_layer_types=None)
    return MtpHead(load, glm4_moe.MTP_NAMES, config.hidden_size, block(sparse, load, load.layer))


class _Keys(msgspec.Struct):
    query_dim: Size = msgspec.field(name="attention.key_length_mla")
    rope_dim: Size = msgspec.field(name="rope.dimension_count")


def from_gguf(file: GgufValues) -> ConfigValues:
    last = file.config["num_hidden_layers"] - 1
    if not all(file.has_tensor(f"blk.{last}.{n}") for n in ("exp_probs_b.bias", "attn_k_b.weight")):
        raise UnsupportedModelError(
            "of the architecture deepseek2, only GLM-4.7-Flash's form loads"
        )
    keys = msgspec.convert(file.keys, _Keys)
    return {"qk_nope_head_dim": keys.query_dim - keys.rope_dim}


_TINY = {"num_key_value_heads": 6, "kv_lora_rank": 64, "qk_nope_head_dim": 32}
_TINY |= {"qk_rope_head_dim": 8, "v_head_dim": 24, "num_nextn_predict_layers": 0}
_TINY |= {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96}

FAMILY = Family(
    model_types=("glm4_moe_lite",),
    config=Config,
    block=block,
    mtp=mtp,
    aliases={"num_local_experts": "n_routed_experts"},
    find_view=lambda config, name: config.latent_heads.find_view(name),
    gguf=replace(
        glm4_moe.GGUF,
        architecture="deepseek2",
        keys={
            **glm4_moe.GGUF.keys,
            "q_lora_rank": "attention.q_lora_rank",
            "kv_lora_rank": "attention.kv_lora_rank",
            "qk_rope_head_dim": "rope.dimension_count",
            "v_head_dim": "attention.value_length_mla",
        },
        defaults={**glm4_moe.GGUF.defaults, "q_lora_rank": None, "routed_scaling_factor": 1.0},
        derive=from_gguf,
    ),
    tiny={
        "glm4_moe_lite": _TINY
        | {"q_lora_rank": 40, "num_hidden_layers": 2, "first_k_dense_replace": 1},
        "glm4_moe_lite-biased": _TINY
        | {"q_lora_rank": None, "attention_bias": True, "num_hidden_layers": 1},
    },
    not_in_gguf=("glm4_moe_lite-biased",),
)
