"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE."""

from llama_serve.layers.attention import Attention
from llama_serve.layers.block import Block, pre_norm_block
from llama_serve.layers.config import PartialRopeConfig
from llama_serve.layers.family import Family
from llama_serve.layers.loader import Loader
from llama_serve.layers.mlp import MLP
from llama_serve.layers.rope import Rope
from llama_serve.weights.checkpoint import Size
from llama_serve.weights.gguf_config import GgufMapping


class Config(PartialRopeConfig, frozen=True, kw_only=True):
    vocab_size: Size = 32_064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    rms_norm_eps: float = 1e-5
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    sliding_window: Size | None = None

    @property
    def rope(self) -> Rope:
        # Phi-3's first releases called LongRoPE "su", and then "yarn".
        given = self.rope_values["rope_type"]
        rope_type = "longrope" if given in ("su", "yarn") else given
        return self.make_rope(dim=self.rotary_dim, rope_type=rope_type)


def block(config: Config, load: Loader, layer: int) -> Block:
    attention = Attention(
        load / "self_attn",
        config.hidden_size,
        config.heads,
        config.rope,
        qkv_names="qkv_proj",
        window=config.sliding_window,
    )
    mlp = MLP(
        load / "mlp",
        config.hidden_size,
        config.intermediate_size,
        config.hidden_act,
        gate_up_names="gate_up_proj",
    )
    return pre_norm_block(load, config, attention, mlp)


FAMILY = Family(
    model_types=("phi3",),
    config=Config,
    block=block,
    gguf=GgufMapping(
        "phi3",
        keys={
            "gguf_rotary_dim": "rope.dimension_count",
            "sliding_window": "attention.sliding_window",
        },
    ),
    tiny={
        "phi3": {"num_key_value_heads": 6, "sliding_window": 21},
        # The contract test's prompts are shorter and longer than this original context, and one of
        # its replies grows past it.
        "phi4-mini": {
            "hidden_size": 96,
            "tie_word_embeddings": True,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 34,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
            },
        },
    },
)
