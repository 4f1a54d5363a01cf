"""From a GGUF file's metadata to the values that the model's config.json would hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
from torch import Tensor

from llama_serve.errors import UnsupportedModelError
from llama_serve.files.gguf_header import Header
from llama_serve.weights.checkpoint import MAX_LAYERS, ConfigValues, Positive, Size

# Tensors that hold no weights but a factor for each RoPE frequency, and their config values.
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}

SLIDING_KEYS = {
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
}
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


class GgufValues(NamedTuple):
    """What a family's `derive` may read."""

    keys: Mapping[str, Any]  # the metadata, without the architecture's prefix
    config: ConfigValues  # as far as the rest of the mapping gives it
    has_tensor: Callable[[str], bool]  # by llama.cpp's name

    def has_in_a_layer(self, name: str) -> bool:
        layers = range(min(self.config["num_hidden_layers"], MAX_LAYERS))
        return any(self.has_tensor(f"blk.{layer}.{name}") for layer in layers)


@dataclass(frozen=True)
class GgufMapping:
    """How llama.cpp's converter writes one family, beyond what it does for all of them.

    Metadata keys are given without the architecture's prefix. A config field within
    `rope_parameters` is given as "rope_parameters.NAME".
    """

    architecture: str  # the value of general.architecture
    # Whether the converter reorders the rows of q_proj and k_proj, as it does for Llama.
    permutes_qk: bool = False
    # Config fields, and the keys that hold them. As in llama.cpp, a key that is 0 counts as unset.
    keys: Mapping[str, str] = field(default_factory=dict)
    # Config fields that llama.cpp assumes otherwise than transformers does, when no key sets them.
    defaults: ConfigValues = field(default_factory=dict)
    # Boolean config fields that no key states. Each is true if the first layer has this tensor.
    switches: Mapping[str, str] = field(default_factory=dict)
    # Keys that change the maths in a way that the family lacks, unless they have these values.
    requires: Mapping[str, object] = field(default_factory=dict)
    # Modules that the gguf package cannot name, as {"self_attn.q_proj": "attn_q"}.
    # A layer's single tensor may be named too, as {"self_attn.sinks": "attn_sinks.weight"}.
    names: Mapping[str, str] = field(default_factory=dict)
    # The converter adds 1 to the norms whose names end like this.
    shifted_norms: tuple[str, ...] = ()
    # By the last part of a vector's name, a function that undoes what else the converter did to it.
    decoders: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    by_layer: tuple[str, ...] = ()  # common keys that may differ by layer, which `derive` reads
    # Config fields that take more than one key to work out.
    derive: Callable[[GgufValues], ConfigValues] = lambda file: {}


def _key(name: str, default: Any = msgspec.NODEFAULT) -> Any:
    return msgspec.field(name=name, default=default)


class _CommonKeys(msgspec.Struct, kw_only=True):
    """The keys that every architecture has, with llama.cpp's defaults."""

    context_length: Size
    embedding_length: Size
    feed_forward_length: Size | None = None  # if any layer has a dense MLP
    block_count: Size  # with the layers for multi-token prediction (MTP)
    nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    num_heads: Size = _key("attention.head_count")
    num_kv_heads: Size | None = _key("attention.head_count_kv", None)
    key_length: Size | None = _key("attention.key_length", None)
    norm_eps: float = _key("attention.layer_norm_rms_epsilon")
    rotary_dim: Size | None = _key("rope.dimension_count", None)
    rope_theta: Positive = _key("rope.freq_base", 10_000.0)
    scaling: str = _key("rope.scaling.type", "linear")
    factor: float = _key("rope.scaling.factor", 0.0)
    older_factor: float = _key("rope.scale_linear", 0.0)
    original_length: int = _key("rope.scaling.original_context_length", 0)
    attention_factor: float = _key("rope.scaling.attn_factor", 1.0)

    @property
    def head_dim(self) -> int:
        return self.key_length or self.embedding_length // self.num_heads


def read_config_values(
    header: Header, mapping: GgufMapping, rope_factors: Mapping[str, list[float]]
) -> dict[str, Any]:
    """`rope_factors` has the file's ROPE_TENSORS, by config name. Raises ValidationError too."""
    stored = {
        key.removeprefix(f"{mapping.architecture}."): _shared_by_layers(value)
        for key, value in header.metadata.items()
        if not key.startswith("tokenizer.")
    }
    firsts = {k: v[0] for k in mapping.by_layer if isinstance(v := stored.get(k), list) and v}
    keys = msgspec.convert(stored | firsts, _CommonKeys)
    is_long_rope = "long_factor" in rope_factors
    _refuse_other_maths(stored, keys, mapping, is_long_rope)

    factor = keys.factor or keys.older_factor or 1.0
    rope = {
        "rope_type": "default" if keys.scaling == "none" or factor == 1 else keys.scaling,
        "rope_theta": keys.rope_theta,
        "factor": factor,
        "original_max_position_embeddings": keys.original_length or keys.context_length,
        **rope_factors,
    }
    if is_long_rope:
        rope |= {"rope_type": "longrope", "attention_factor": keys.attention_factor}
    values = {
        "hidden_size": keys.embedding_length,
        "num_hidden_layers": keys.block_count - keys.nextn_predict_layers,
        "num_nextn_predict_layers": keys.nextn_predict_layers,
        "num_attention_heads": keys.num_heads,
        "num_key_value_heads": keys.num_kv_heads or keys.num_heads,
        "head_dim": keys.head_dim,
        "max_position_embeddings": keys.context_length,
        "original_max_position_embeddings": rope["original_max_position_embeddings"],
        "rms_norm_eps": keys.norm_eps,
        "rope_parameters": rope,
    }
    if keys.feed_forward_length:
        values["intermediate_size"] = keys.feed_forward_length
    own = {name: stored[key] for name, key in mapping.keys.items() if stored.get(key)}
    for name, value in {**mapping.defaults, **own}.items():
        parent, _, name = name.rpartition(".")
        (rope if parent else values)[name] = value
    if rope["rope_type"] == "yarn":
        rope |= {name: stored[key] for name, key in _YARN_KEYS.items() if key in stored}
    return {**values, **mapping.derive(GgufValues(stored, values, header.tensors.__contains__))}


def _shared_by_layers(value: Any) -> Any:
    """Some converters write a size once for each layer, even where all layers have the same."""
    is_uniform = isinstance(value, list) and value and value.count(value[0]) == len(value)
    return value[0] if is_uniform and type(value[0]) is int else value


def _refuse_other_maths(
    stored: Mapping[str, Any], keys: _CommonKeys, mapping: GgufMapping, is_long_rope: bool
) -> None:
    """Refuses what would be computed wrongly, where the tensors would not give it away.

    A family that lists one of these keys in its mapping computes the feature, and so is let pass.
    """
    is_known_scaling = is_long_rope or keys.scaling in ("none", "linear", "yarn")
    sliding_dim = stored.get("attention.key_length_swa", keys.head_dim)
    features = {
        "expert_count": ("a mixture of experts", stored.get("expert_count")),
        "expert_weights_scale": (
            "a scale on its experts' weights",
            stored.get("expert_weights_scale") not in (None, 0, 1),
        ),
        "expert_group_count": (
            "groups of experts",
            stored.get("expert_group_count") not in (None, 0, 1),
        ),
        "attention.causal": (
            "attention that is not causal",
            stored.get("attention.causal") is False,
        ),
        "rope.dimension_count": (
            "a partial rotary embedding",
            keys.rotary_dim not in (None, keys.head_dim),
        ),
        "rope.freq_base_swa": (
            "another RoPE base in its sliding layers",
            stored.get("rope.freq_base_swa", keys.rope_theta) != keys.rope_theta,
        ),
        "rope.dimension_count_swa": (
            "a partial rotary embedding in its sliding layers",
            stored.get("rope.dimension_count_swa", sliding_dim) != sliding_dim,
        ),
        "rope.scaling.type": (f"rotary scaling {keys.scaling!r}", not is_known_scaling),
        "rope.scaling.attn_factor": (
            "a rotary attention factor",
            keys.attention_factor != 1 and not is_long_rope,
        ),
        "prism.hadamard.version": ("Hadamard-rotated weights", "prism.hadamard.version" in stored),
    }
    for key, (feature, is_used) in features.items():
        if is_used and key not in mapping.keys.values():
            raise UnsupportedModelError(f"it uses {feature}, which is not supported")
    for key, value in mapping.requires.items():
        if stored.get(key, value) != value:
            raise UnsupportedModelError(f"its {key} is not {value}, which is not supported")
