"""Qwen3.5-35B-A3B, Qwen3.6-35B-A3B and their kin: Qwen3.5 with experts, one of them shared."""

from dataclasses import replace
from functools import partial
from typing import Self

from msgspec import structs

from llama_serve.backends.specs import Routing
from llama_serve.layers.block import Block
from llama_serve.layers.config import NumExperts, NumLayers
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import GatedMLP
from llama_serve.layers.moe import MoE
from llama_serve.models import qwen3_5
from llama_serve.weights.checkpoint import Size


class Config(qwen3_5.Config, frozen=True, kw_only=True):
    hidden_size: Size = 2048
    num_hidden_layers: NumLayers = 40
    num_key_value_heads: Size | None = 2
    num_experts: NumExperts = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def with_few_experts(self, size: int) -> Self:
        sizes = {"moe_intermediate_size": size, "shared_expert_intermediate_size": size}
        small = super().with_few_experts(size)
        return structs.replace(small, num_experts=3, num_experts_per_tok=3, **sizes)


def moe(config: Config, load: Loader, renormalizes: bool = True) -> MoE:
    load, width, activation = load / "mlp", config.hidden_size, config.hidden_act
    routing = Routing(config.num_experts, config.num_experts_per_tok, renormalizes=renormalizes)
    shared_size = config.shared_expert_intermediate_size
    shared = GatedMLP(load, "shared_expert", width, shared_size, activation)
    return MoE(load, width, config.moe_intermediate_size, activation, routing, shared=shared)


def block(config: Config, load: Loader, layer: int) -> Block:
    return qwen3_5.hybrid_block(config, load, layer, moe(config, load))


GGUF = replace(
    qwen3_5.GGUF,
    architecture="qwen35moe",
    keys={
        **qwen3_5.GGUF.keys,
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    },
    names={
        **qwen3_5.GGUF.names,
        **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
        **{f"mlp.shared_expert.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")},
        "mlp.gate": "ffn_gate_inp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
)

TINY = qwen3_5.TINY | {"num_experts": 5, "num_experts_per_tok": 2}
TINY |= {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 100}

FAMILY = Family(
    model_types=("qwen3_5_moe_text",),
    config=Config,
    block=block,
    ends=qwen3_5.ends,
    mtp=lambda config, load: qwen3_5.mtp(config, load, partial(moe, config)),
    wrappers={"qwen3_5_moe": text_half("qwen3_5_moe_text", is_tied=False)},
    gguf=GGUF,
    tiny={"qwen3_5_moe_text": TINY},
)
