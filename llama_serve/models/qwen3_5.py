"""Dense Qwen3.5, Qwen3.6 and Qwen3.8: three Gated DeltaNet layers to each one of gated attention.

They are published in a wrapper with a vision tower. Their RoPE (M-RoPE) has sections for time,
height and width, which differ only within an image.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Self

import msgspec
from msgspec import Meta, structs

from llama_serve.errors import UnsupportedModelError
from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, Ends, Layer, pre_norm_block
from llama_serve.layers.config import FULL, MAX_HEADS, PartialRopeConfig, layer_entry
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.gated_delta import DeltaHeads, DeltaLayout, GatedDeltaNet
from llama_serve.layers.indexer import Indexer
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.layers.mtp import MtpHead, MtpNames
from llama_serve.layers.rope import Rope
from llama_serve.weights.checkpoint import ConfigValues, Positive, Size
from llama_serve.weights.gguf_config import GgufMapping, GgufValues

LINEAR = "linear_attention"
MTP_LAYER = "model.mtp.layers.0"
MTP_NAMES = MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
NumHeads = Annotated[int, Meta(ge=1, le=MAX_HEADS)]
NumTaps = Annotated[int, Meta(ge=1, le=8)]


class Config(PartialRopeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 248_320
    intermediate_size: Size = 12_288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: Positive = 0.25
    attention_bias: bool = False
    layer_types: list[str] | None = None
    full_attention_interval: Size = 4  # counts only without layer_types
    linear_num_key_heads: NumHeads = 16
    linear_num_value_heads: NumHeads = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: NumTaps = 4
    gguf_layout: DeltaLayout | None = None

    @property
    def rope(self) -> Rope:
        sections = self.rope_values.get("mrope_section", (11, 11, 10))
        return self.make_rope(dim=self.rotary_dim, sections=sections)

    @property
    def delta_layout(self) -> DeltaLayout:
        return self.gguf_layout or DeltaLayout()

    @property
    def attention_types(self) -> tuple[str, ...]:
        """What `layer_types` may call a layer that is not recurrent."""
        return (FULL,)

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval > 0
        kind = layer_entry(self.layer_types, "layer_types", layer)
        if kind not in (LINEAR, *self.attention_types):
            raise UnsupportedModelError(f"unknown layer type {kind!r}")
        return kind == LINEAR

    def with_usual_scale(self) -> Self:
        """A random head's output may be near 0, and its norm would then magnify rounding errors."""
        return structs.replace(self, rms_norm_eps=1e-3)

    def shrink(self, vocab_size: int, hidden_size: int, intermediate_size: int) -> Self:
        group = self.linear_num_value_heads // self.linear_num_key_heads
        return structs.replace(
            super().shrink(vocab_size, hidden_size, intermediate_size),
            layer_types=[LINEAR, FULL],
            linear_num_key_heads=2,
            linear_num_value_heads=2 * group,
        )


def delta_net(config: Config, load: Loader, gate_is_sigmoid: bool = False) -> GatedDeltaNet:
    if config.hidden_act not in ("silu", "swish"):
        raise UnsupportedModelError(f"recurrent layers take SiLU, not {config.hidden_act!r}")
    if all(map(config.is_recurrent, range(config.num_hidden_layers))):
        raise UnsupportedModelError("all its layers are recurrent")
    heads = DeltaHeads(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    load /= "linear_attn"
    return GatedDeltaNet(load, config.hidden_size, heads, config.delta_layout, gate_is_sigmoid)


def attention(config: Config, load: Loader, indexer: Indexer | None = None) -> Attention:
    return Attention(
        load / "self_attn",
        config.hidden_size,
        config.heads,
        config.rope,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        output_gate="q_proj",
        indexer=indexer,
    )


def mlp(config: Config, load: Loader) -> MLP:
    return MLP(load / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)


def hybrid_block(config: Config, load: Loader, layer: int, feed_forward: Layer) -> Block:
    load = load.zero_centred
    mixer = delta_net(config, load) if config.is_recurrent(layer) else attention(config, load)
    return pre_norm_block(load, config, mixer, feed_forward)


def ends(config: Config, load: Loader) -> Ends:
    return Ends(config, load.zero_centred)


def mtp(config: Config, load: Loader, feed_forward: Callable[[Loader], Layer]) -> MtpHead:
    layer = load.zero_centred / MTP_LAYER
    block = pre_norm_block(layer, config, attention(config, layer), feed_forward(layer))
    return MtpHead(load.zero_centred / "model.mtp", MTP_NAMES, config.hidden_size, block)


class _Keys(msgspec.Struct):
    value_size: Size = msgspec.field(name="ssm.inner_size")
    num_value_heads: Size = msgspec.field(name="ssm.time_step_rank")
    recurrent: list[bool] | None = msgspec.field(name="attention.recurrent_layers", default=None)


def from_gguf(file: GgufValues) -> ConfigValues:
    """Newer converters merge the projections that share an input."""
    keys = msgspec.convert(file.keys, _Keys)
    is_merged = (
        file.has_in_a_layer(f"{name}.weight") for name in ("attn_qkv_gate", "ssm_beta_alpha")
    )
    return {
        "linear_value_head_dim": keys.value_size // keys.num_value_heads,
        "layer_types": keys.recurrent and [LINEAR if each else FULL for each in keys.recurrent],
        "gguf_layout": (*("joined" if each else "apart" for each in is_merged), True),
    }


GGUF = GgufMapping(
    "qwen35",
    keys={
        "gguf_rotary_dim": "rope.dimension_count",
        "rope_parameters.mrope_section": "rope.dimension_sections",
        "full_attention_interval": "full_attention_interval",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "linear_key_head_dim": "ssm.state_size",
        "linear_conv_kernel_dim": "ssm.conv_kernel",
    },
    names={
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_qkvz": "attn_qkv_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_ba": "ssm_beta_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mtp.pre_fc_norm_embedding": "nextn.enorm",
        "mtp.pre_fc_norm_hidden": "nextn.hnorm",
        "mtp.fc": "nextn.eh_proj",
        "mtp.norm": "nextn.shared_head_norm",
    },
    shifted_norms=(
        *("layernorm.weight", "_norm.weight", "model.norm.weight"),
        *("mtp.norm.weight", "norm_embedding.weight", "norm_hidden.weight"),
    ),
    decoders={"A_log": lambda stored: stored.neg().log()},
    derive=from_gguf,
)

TINY = {"head_dim": 32, "num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
TINY |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
TINY |= {"linear_key_head_dim": 24, "linear_value_head_dim": 24}

FAMILY = Family(
    model_types=("qwen3_5_text",),
    config=Config,
    block=lambda config, load, layer: hybrid_block(config, load, layer, mlp(config, load)),
    ends=ends,
    mtp=lambda config, load: mtp(config, load, partial(mlp, config)),
    wrappers={"qwen3_5": text_half("qwen3_5_text", is_tied=False)},
    gguf=GGUF,
    tiny={
        "qwen3_5_text": TINY | {"linear_num_key_heads": 3, "linear_num_value_heads": 9},
        "qwen3_5_text-biased": TINY
        | {"attention_bias": True, "linear_value_head_dim": 40, "linear_conv_kernel_dim": 2}
        | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]},
    },
    not_in_gguf=("qwen3_5_text-biased",),
)
