"""Gemma 4: dense (12B, 31B), with experts beside the MLP (26B-A4B), and E2B and E4B.

Its full layers have larger and fewer KV heads than its sliding ones. E2B and E4B add per-layer
embeddings, and their last layers read the KV cache of earlier ones. In the other sizes, an
image's rows attend to each other both ways, but only in the sliding layers.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Annotated, Any, Self

import msgspec
from msgspec import structs

from llama_serve.backends.specs import Join, Routing
from llama_serve.errors import FatalError, UnsupportedModelError
from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, Ends, Layer, Residual, sandwich_block
from llama_serve.layers.config import FULL, SLIDING, Heads, NumExperts, NumLayers
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.layers.moe import MlpBesideMoE, MoE
from llama_serve.layers.per_layer_embedding import PerLayerEmbedding
from llama_serve.layers.rope import Rope
from llama_serve.models import gemma3
from llama_serve.weights.checkpoint import ConfigValues, Positive, Size
from llama_serve.weights.gguf_config import GgufMapping, GgufValues

Count = Annotated[int, msgspec.Meta(ge=0)]
_QUARTER_TURNS = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class Config(gemma3.Config, frozen=True, kw_only=True):
    vocab_size: Size = 262_144
    num_hidden_layers: NumLayers = 30
    sliding_window: Size | None = 512
    # Always 1 in a file, as transformers has no such field. Only `with_usual_scale` sets it.
    query_pre_attn_scalar: Positive = msgspec.field(default=1, name="_query_pre_attn_scalar")
    use_bidirectional_attention: bool | str | None = None
    # The layers' own head sizes and counts. Older files give the full layers' in the next two.
    per_layer_config: dict[str, dict[str, Any]] | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False  # Full layers then take their values from k_proj too.
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # in the layers that share KV
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: bool = False
    num_experts: NumExperts | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def layer_type(self, layer: int) -> str:
        return FULL if layer == self.num_hidden_layers - 1 else super().layer_type(layer)

    def heads_of(self, layer: int) -> Heads:
        own: dict[str, Any] = {}
        if self.per_layer_config is not None:
            own = {int(key): values for key, values in self.per_layer_config.items()}.get(layer, {})
        elif self.layer_type(layer) == FULL:
            own = {"head_dim": self.global_head_dim}
            if self.attention_k_eq_v and self.num_global_key_value_heads:
                own["num_key_value_heads"] = self.num_global_key_value_heads
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnsupportedModelError(f"its per_layer_config sets {min(others)}")
        return structs.replace(self, **msgspec.convert(own, dict[str, Size])).heads

    def rope_of(self, kind: str, head_dim: int) -> Rope:
        """Proportional RoPE has a whole head's frequencies, but only the first pairs turn."""
        by_kind = self.rope_parameters or {FULL: _QUARTER_TURNS}
        config = structs.replace(self, rope_parameters=by_kind).rope_config(kind, head_dim)
        make_rope = partial(config.make_rope, dim=head_dim, is_local=kind == SLIDING)
        if (values := config.rope_values)["rope_type"] != "proportional":
            return make_rope()
        share = msgspec.convert(values.get("partial_rotary_factor", 1), float)
        turned = int(share * head_dim // 2)
        divisors = [1 if pair < turned else math.inf for pair in range(head_dim // 2)]
        factor = by_kind[kind].get("factor", 1)
        return make_rope(rope_type="linear", factor=factor, divisors=divisors)

    def kv_layer(self, layer: int) -> int:
        """The layer whose KV cache this one reads: itself, or the last of its kind to have one."""
        own = range(min(layer + 1, self.num_hidden_layers - self.num_kv_shared_layers))
        for earlier in reversed(own):
            if self.layer_type(earlier) == self.layer_type(layer):
                if self.heads_of(earlier) == self.heads_of(layer):
                    return earlier
                break
        raise ValueError(f"num_kv_shared_layers leaves layer {layer} no KV cache that fits it")

    def shrink(self, vocab_size: int, hidden_size: int, intermediate_size: int) -> Self:
        small = super().shrink(vocab_size, hidden_size, intermediate_size)
        full = {"head_dim": self.heads_of(self.num_hidden_layers - 1).head_dim}
        last = str(small.num_hidden_layers - 1)
        return structs.replace(small, per_layer_config={last: full}, num_kv_shared_layers=0)

    def with_usual_scale(self) -> Self:
        largest = self.heads_of(self.num_hidden_layers - 1)
        return structs.replace(self, query_pre_attn_scalar=largest.head_dim)

    def with_few_experts(self, size: int) -> Self:
        return structs.replace(self, moe_intermediate_size=size, num_experts=3, top_k_experts=3)


def attention(config: Config, load: Loader, layer: int) -> Attention:
    kind, heads = config.layer_type(layer), config.heads_of(layer)
    values = "k_proj" if config.attention_k_eq_v and kind == FULL else "v_proj"
    return Attention(
        load / "self_attn",
        config.hidden_size,
        heads,
        config.rope_of(kind, heads.head_dim),
        qkv_names=("q_proj", "k_proj", values),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        weightless_norms="v",
        window=config.window(layer),
        bidirectional_images=config.use_bidirectional_attention == "vision" and kind == SLIDING,
        scale=config.query_pre_attn_scalar**-0.5,
        kv_layer=config.kv_layer(layer),
    )


def feed_forward(config: Config, load: Loader, layer: int) -> Layer:
    width, activation = config.hidden_size, config.hidden_activation
    is_wide = config.use_double_wide_mlp and config.kv_layer(layer) != layer
    mlp = MLP(load / "mlp", width, config.intermediate_size * (1 + is_wide), activation)
    if not config.enable_moe_block:
        return mlp
    if not (config.num_experts and config.top_k_experts and config.moe_intermediate_size):
        raise ValueError("enable_moe_block needs the number, top k and size of the experts")
    routing = Routing(config.num_experts, config.top_k_experts, has_expert_scales=True)
    moe = MoE(load / "mlp", width, config.moe_intermediate_size, activation, routing)
    return MlpBesideMoE(load, width, mlp, moe)


def block(config: Config, load: Loader, layer: int) -> Block:
    size = config.hidden_size_per_layer_input
    if load.shard.num_stages > 1 and (size or config.num_kv_shared_layers):
        raise FatalError("--pipeline cannot part layers that share KV or per-layer embeddings")
    mlp = feed_forward(config, load, layer)
    *residuals, last = sandwich_block(load, config, attention(config, load, layer), mlp)
    if isinstance(mlp, MlpBesideMoE):
        last = replace(last, norm=None, is_summed=True)
    if size:
        residuals.append(last)
        post_norm = load.norm("post_per_layer_input_norm", config.hidden_size)
        embedding = PerLayerEmbedding(load, config, size, config.hidden_activation)
        last = Residual(None, embedding, Join(post_norm))
    return *residuals, replace(last, join=Join(last.join.norm, gain=load.vector("layer_scalar", 1)))


def ends(config: Config, load: Loader) -> Ends:
    scale, softcap = config.hidden_size**0.5, config.final_logit_softcapping
    return Ends(config, load, embedding_scale=scale, logit_softcap=softcap)


class _Keys(msgspec.Struct):
    is_sliding: list[bool] = msgspec.field(name="attention.sliding_window_pattern")
    kv_heads: Size | list[Size] = msgspec.field(name="attention.head_count_kv")
    sliding_dim: Size = msgspec.field(name="attention.key_length_swa")
    feed_forward_length: Size | list[Size]


def from_gguf(file: GgufValues) -> ConfigValues:
    keys = msgspec.convert(file.keys, _Keys)
    counts = keys.kv_heads if isinstance(keys.kv_heads, list) else repeat(keys.kv_heads)
    dims = [keys.sliding_dim if each else file.config["head_dim"] for each in keys.is_sliding]
    layers = enumerate(zip(dims, counts, strict=False))
    first_full = [*keys.is_sliding, False].index(False)
    # No key says how images attend. As in llama.cpp, only E2B's and E4B's are causal.
    is_causal = bool(file.config["hidden_size_per_layer_input"])
    return gemma3.ropes_from_gguf(file) | {
        "use_bidirectional_attention": None if is_causal else "vision",
        "per_layer_config": {
            str(i): {"head_dim": d, "num_key_value_heads": n} for i, (d, n) in layers
        },
        "attention_k_eq_v": not file.has_tensor(f"blk.{first_full}.attn_v.weight"),
        "use_double_wide_mlp": isinstance(keys.feed_forward_length, list),
    }


_TINY: dict[str, Any] = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 19}
_TINY |= {"final_logit_softcapping": 3.0}  # If a file has none, llama.cpp takes 30.
_TINY |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 701}

FAMILY = Family(
    model_types=("gemma4_text", "gemma4_unified_text"),
    config=Config,
    block=block,
    ends=ends,
    overflows_float16=True,
    defaults={
        "gemma4_unified_text": {"hidden_size_per_layer_input": 0, "sliding_window": 1024}
        | {"max_position_embeddings": 262_144, "use_bidirectional_attention": "vision"}
    },
    renames={"router.proj": "mlp.gate", "router": "mlp.gate", "experts": "mlp.experts"},
    wrappers={name: text_half(f"{name}_text") for name in ("gemma4", "gemma4_unified")},
    gguf=GgufMapping(
        "gemma4",
        keys=gemma3.GGUF_KEYS
        | {
            "num_kv_shared_layers": "attention.shared_kv_layers",
            "hidden_size_per_layer_input": "embedding_length_per_layer_input",
            "num_experts": "expert_count",
            "top_k_experts": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
        },
        defaults={"hidden_size_per_layer_input": 0},
        switches={"enable_moe_block": "mlp.gate.weight"},
        by_layer=("attention.head_count_kv", "feed_forward_length"),
        derive=from_gguf,
        names={
            "mlp.experts.gate_proj": "ffn_gate_exps",
            "mlp.experts.up_proj": "ffn_up_exps",
            "layer_scalar": "layer_output_scale.weight",
            "mlp.gate.per_expert_scale": "ffn_down_exps.scale",
        },
    ),
    tiny={
        "gemma4_text": _TINY | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        "gemma4_text-moe": _TINY
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
        | {"moe_intermediate_size": 96, "num_hidden_layers": 2},
        "gemma4_text-e2b": _TINY
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    },
)
