"""Families and configs for models that need no files."""

from llama_serve.models import mistral, qwen3
from llama_serve.models.registry import FAMILIES

# Every family's `tiny` variants, by name.
VARIANTS = {name: family for family in FAMILIES for name in family.tiny}


def shaped(hidden, ffn, heads, kv_heads, head_dim, windows=(None,), qk_norm=False, vocab_size=128):
    """A layer for each of `windows`, of which those that are not None are equal."""
    family, options = (
        (qwen3.FAMILY, {"use_sliding_window": True}) if qk_norm else (mistral.FAMILY, {})
    )
    return family, family.config(
        vocab_size=vocab_size,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_hidden_layers=len(windows),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rms_norm_eps=1e-5,
        max_position_embeddings=4096,
        sliding_window=next(filter(None, windows), None),
        layer_types=["sliding_attention" if window else "full_attention" for window in windows],
        **options,
    )
