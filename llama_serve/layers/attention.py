"""Grouped-query attention with RoPE over the paged KV cache. Ranks split the heads."""

from torch import Tensor

from llama_serve.backends.base import AttentionSpec, QueryScaling
from llama_serve.layers.block import ForwardPass
from llama_serve.layers.config import Heads
from llama_serve.layers.loader import Loader, Split
from llama_serve.layers.rope import Rope
from llama_serve.parallel.sharding import scale as scale_span


class Attention:
    def __init__(
        self,
        load: Loader,
        hidden_size: int,
        heads: Heads,
        rope: Rope,
        *,
        qkv_names: str | tuple[str, str, str] = ("q_proj", "k_proj", "v_proj"),  # or one, if fused
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,  # an RMS norm over each query head and key head, before RoPE
        window: int | None = None,  # how many keys a query sees, its own included
        scale: float | None = None,  # of the scores, if it is not 1 / sqrt(head_dim)
        query_scaling: QueryScaling | None = None,
    ) -> None:
        num_heads, num_kv_heads, head_dim = heads
        if num_heads % num_kv_heads or head_dim % 2 or rope.dim > head_dim:
            raise ValueError(
                f"impossible shape: {num_heads} query heads and {num_kv_heads} KV heads of size "
                f"{head_dim}, of which RoPE turns {rope.dim}"
            )
        ours = load.shard.heads(load.layer, num_heads, num_kv_heads)
        queries = Split(scale_span(ours.query, head_dim), num_heads * head_dim)
        keys = Split(scale_span(ours.kv, head_dim), num_kv_heads * head_dim)
        self.qkv = load.column_parallel(qkv_names, hidden_size, [queries, keys, keys], qkv_bias)
        self.output = load.row_parallel("o_proj", queries, hidden_size, output_bias)
        self.layer = load.layer
        self.frequencies = load.store.frequencies(rope)
        self.cache_spec = AttentionSpec(
            num_heads=len(ours.query),
            num_kv_heads=len(ours.kv),
            head_dim=head_dim,
            window=window,
            query_norm=load.norm("q_norm", head_dim) if qk_norm else None,
            key_norm=load.norm("k_norm", head_dim) if qk_norm else None,
            scale=scale,
            query_scaling=query_scaling,
        )

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        ops, rope_table = step.ops, step.rope_table(self.frequencies)
        qkv = ops.linear(x, self.qkv)
        mixed = ops.attention(step.batch, qkv, rope_table, step.caches[self.layer], self.cache_spec)
        return ops.linear(mixed, self.output)
