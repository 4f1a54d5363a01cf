"""Qwen3-Next and Qwen3-Coder-Next: the maths of Qwen3.5's mixtures, with other fused modules."""

from dataclasses import replace
from functools import partial

from llama_serve.layers.block import Block
from llama_serve.layers.config import NumExperts, NumLayers
from llama_serve.layers.family import Family
from llama_serve.layers.gated_delta import DeltaLayout
from llama_serve.layers.loader import Loader
from llama_serve.layers.mtp import MtpHead
from llama_serve.layers.rope import Rope
from llama_serve.models import qwen3_5, qwen3_5_moe
from llama_serve.weights.checkpoint import ConfigValues, Size
from llama_serve.weights.gguf_config import GgufValues


class Config(qwen3_5_moe.Config, frozen=True, kw_only=True):
    vocab_size: Size = 151_936
    intermediate_size: Size = 5632  # of the layers that have no experts
    num_hidden_layers: NumLayers = 48
    num_experts: NumExperts = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1  # Every so many layers, one has experts.
    mlp_only_layers: list[int] | None = []

    @property
    def rope(self) -> Rope:
        """It takes no images, so its positions have one axis."""
        return self.make_rope(dim=self.rotary_dim)

    @property
    def delta_layout(self) -> DeltaLayout:
        return self.gguf_layout or DeltaLayout("by_head", "by_head")


def block(config: Config, load: Loader, layer: int) -> Block:
    if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
        return qwen3_5.hybrid_block(config, load, layer, qwen3_5.mlp(config, load))
    moe = qwen3_5_moe.moe(config, load, config.norm_topk_prob)
    return qwen3_5.hybrid_block(config, load, layer, moe)


def mtp(config: Config, load: Loader) -> MtpHead:
    moe = partial(qwen3_5_moe.moe, config, renormalizes=config.norm_topk_prob)
    return qwen3_5.mtp(config, load, moe)


def from_gguf(file: GgufValues) -> ConfigValues:
    """The first converters kept in_proj_qkvz as it is. None reorders the value heads."""
    qkvz = "by_head" if file.has_in_a_layer("ssm_in.weight") else "apart"
    return {**qwen3_5.from_gguf(file), "gguf_layout": (qkvz, "by_head", False)}


FAMILY = Family(
    model_types=("qwen3_next",),
    config=Config,
    block=block,
    ends=qwen3_5.ends,
    mtp=mtp,
    gguf=replace(
        qwen3_5_moe.GGUF,
        architecture="qwen3next",
        names={
            **qwen3_5_moe.GGUF.names,
            "linear_attn.in_proj_qkvz": "ssm_in",
            "linear_attn.in_proj_ba": "ssm_ba",
        },
        derive=from_gguf,
    ),
    tiny={
        "qwen3_next": qwen3_5_moe.TINY,
        "qwen3_next-mixed": qwen3_5_moe.TINY | {"mlp_only_layers": [0], "norm_topk_prob": False},
    },
    not_in_gguf=("qwen3_next-mixed",),
)
