"""Gemma 3: five sliding layers to each full one, with a RoPE for each kind, and QK norms.

From 4B up it is published in a wrapper with a vision tower. In every layer an image's rows attend
to each other both ways, whatever `use_bidirectional_attention` says: that is for encoders.
"""

from typing import Any

import msgspec

from llama_serve.errors import UnsupportedModelError
from llama_serve.layers.block import Block
from llama_serve.layers.config import FULL, SLIDING, DecoderConfig, LayerPattern
from llama_serve.layers.family import Family, text_half
from llama_serve.layers.loader import Loader
from llama_serve.layers.rope import Rope
from llama_serve.models import gemma2
from llama_serve.weights.checkpoint import ConfigValues, Positive, Size
from llama_serve.weights.gguf_config import SLIDING_KEYS, GgufMapping, GgufValues


class Config(gemma2.Config, frozen=True, kw_only=True):
    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    sliding_window_pattern: LayerPattern = 6
    rope_theta: Positive = 1e6  # These two are the older spelling of rope_parameters.
    rope_local_base_freq: Positive = 1e4
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | str | None = False

    def rope_config(self, kind: str, head_dim: int) -> DecoderConfig:
        """A config of a model whose one RoPE is that of this kind of layer."""
        by_kind = msgspec.convert(self.rope_parameters or {}, dict[str, dict[str, Any] | None])
        return DecoderConfig(
            head_dim=head_dim,
            max_position_embeddings=self.max_position_embeddings,
            rope_theta=self.rope_theta if kind == FULL else self.rope_local_base_freq,
            rope_parameters=by_kind.get(kind),
            rope_scaling=self.rope_scaling if kind == FULL else None,
        )

    def rope_of(self, kind: str, head_dim: int) -> Rope:
        return self.rope_config(kind, head_dim).make_rope(dim=head_dim, is_local=kind == SLIDING)

    @property
    def rope(self) -> Rope:
        return self.rope_of(FULL, self.heads.head_dim)


def block(config: Config, load: Loader, layer: int) -> Block:
    if config.attn_logit_softcapping:  # No published model has it, and transformers ignores it.
        raise UnsupportedModelError("Gemma 3 has no attn_logit_softcapping")
    rope = config.rope_of(config.layer_type(layer), config.heads.head_dim)
    return gemma2.make_block(config, load, layer, rope, is_gemma3=True)


def ropes_from_gguf(file: GgufValues) -> dict[str, Any]:
    """The usual keys describe the full layers' RoPE."""
    return {"rope_parameters": {FULL: file.config["rope_parameters"]}}


def from_gguf(file: GgufValues) -> ConfigValues:
    pattern = {} if file.keys.get("attention.sliding_window") else {"sliding_window_pattern": 1}
    return ropes_from_gguf(file) | gemma2.guess_scale(file.config, layers_of_27b=62) | pattern


GGUF_KEYS = SLIDING_KEYS | {
    "rope_local_base_freq": "rope.freq_base_swa",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPES = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    SLIDING: {"rope_type": "default", "rope_theta": 300.0},
}

FAMILY = Family(
    model_types=("gemma3_text",),
    config=Config,
    block=block,
    ends=gemma2.ends,
    overflows_float16=True,
    wrappers={"gemma3": text_half("gemma3_text")},
    gguf=GgufMapping(
        "gemma3",
        keys=GGUF_KEYS,
        derive=from_gguf,
        shifted_norms=("norm.weight",),
    ),
    tiny={"gemma3_text": gemma2.TINY | {"num_hidden_layers": 6, "rope_parameters": _ROPES}},
)
