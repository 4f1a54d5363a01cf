"""A decoder's shape, in the same words whichever file it came from."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from llama_serve.weights.rope import Rope

Size = Annotated[int, Meta(ge=1)]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"
QKV = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rotary: Rope
    trained_seq_len: int
    windows: tuple[int | None, ...]  # per layer: how many keys a query sees, its own included
    tied_embeddings: bool = False
    qk_norm: bool = False
    biased: frozenset[str] = frozenset()  # such as "self_attn.q_proj"

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model, under Hugging Face's names, which all readers use."""
        hidden, ffn = self.hidden_size, self.ffn_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        parts: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (ffn, hidden),
            "mlp.up_proj": (ffn, hidden),
            "mlp.down_proj": (hidden, ffn),
        }
        if self.qk_norm:
            parts["self_attn.q_norm"] = parts["self_attn.k_norm"] = (self.head_dim,)

        shapes: dict[str, tuple[int, ...]] = {FINAL_NORM: (hidden,)}
        shapes[EMBEDDING] = (self.vocab_size, hidden)
        if not self.tied_embeddings:
            shapes[HEAD] = (self.vocab_size, hidden)
        for layer in range(self.num_layers):
            for part, shape in parts.items():
                shapes[f"model.layers.{layer}.{part}.weight"] = shape
                if part in self.biased:
                    shapes[f"model.layers.{layer}.{part}.bias"] = shape[:1]
        return shapes
