"""Grouped-query attention with RoPE over the paged KV cache. Ranks split the heads."""

from typing import Literal

from torch import Tensor

from llama_serve.backends.specs import SIGMOID, AttentionSpec, Norm, QueryScaling
from llama_serve.layers.block import ForwardPass
from llama_serve.layers.config import Heads
from llama_serve.layers.indexer import Indexer
from llama_serve.layers.loader import Loader, Place, Split
from llama_serve.layers.rope import Rope
from llama_serve.parallel.sharding import scale as scale_span


class Attention:
    def __init__(
        self,
        load: Loader,
        hidden_size: int,
        heads: Heads,
        rope: Rope | None,
        *,
        qkv_names: str | tuple[str, str, str] = ("q_proj", "k_proj", "v_proj"),  # or one, if fused
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,  # an RMS norm over each query head and key head, before RoPE
        weightless_norms: str = "",  # which of "q", "k" and "v" get such a norm with no weights
        window: int | None = None,  # how many keys a query sees, its own included
        bidirectional_images: bool = False,  # whether an image's rows see its later rows too
        scale: float | None = None,  # of the scores, if it is not 1 / sqrt(head_dim)
        query_scaling: QueryScaling | None = None,
        softcap: float | None = None,  # of the scores
        sinks: bool = False,  # a learnt score for each head, which takes a share of the softmax
        # The heads' outputs are multiplied by the sigmoid of this module's projection. In q_proj,
        # each head's gate follows its query.
        output_gate: Literal["gate_proj", "q_proj"] | None = None,
        indexer: Indexer | None = None,  # which makes the attention sparse
        kv_layer: int | None = None,  # the layer whose KV cache it reads, if not its own
    ) -> None:
        num_heads, num_kv_heads, head_dim = heads
        rotary_dim = rope.dim if rope else 0
        if num_heads % num_kv_heads or head_dim % 2 or rotary_dim > head_dim:
            raise ValueError(
                f"impossible shape: {num_heads} query heads and {num_kv_heads} KV heads of size "
                f"{head_dim}, of which RoPE turns {rotary_dim}"
            )
        self.kv_layer = load.layer if kv_layer is None else kv_layer
        writes_cache = self.kv_layer == load.layer
        ours = load.shard.heads(self.kv_layer, num_heads, num_kv_heads)
        queries = Split(scale_span(ours.query, head_dim), num_heads * head_dim)
        keys = Split(scale_span(ours.kv, head_dim), num_kv_heads * head_dim)
        self.gate = None
        if output_gate == "q_proj":
            halves = [scale_span(range(at, at + 1), head_dim) for at in scale_span(ours.query, 2)]
            places = [Place("q_proj", 2 * queries.total, half) for half in halves]
            kv = [Place(name, keys.total, keys.span) for name in ("k_proj", "v_proj")]
            self.qkv = load.stacked(hidden_size, places[0::2] + kv, qkv_bias)
            self.gate = load.stacked(hidden_size, places[1::2], qkv_bias)
        elif writes_cache:
            self.qkv = load.column_parallel(qkv_names, hidden_size, [queries, keys, keys], qkv_bias)
        else:
            self.qkv = load.column_parallel("q_proj", hidden_size, [queries], qkv_bias)
            load.skip("k_proj", "v_proj", "k_norm")
        if output_gate == "gate_proj":
            self.gate = load.column_parallel("gate_proj", hidden_size, [queries])
        self.output = load.row_parallel("o_proj", queries, hidden_size, output_bias)
        self.frequencies = load.frequencies(rope) if rope else None
        self.indexer = indexer

        def norm(part: str, has_weights: bool) -> Norm | None:
            if has_weights:
                return load.norm(f"{part}_norm", head_dim)
            return load.norm(None, head_dim) if part in weightless_norms else None

        self.cache_spec = AttentionSpec(
            num_heads=len(ours.query),
            num_kv_heads=len(ours.kv),
            head_dim=head_dim,
            window=window,
            query_norm=norm("q", qk_norm),
            key_norm=norm("k", qk_norm and writes_cache),
            value_norm=norm("v", has_weights=False),
            scale=scale,
            query_scaling=query_scaling,
            softcap=softcap,
            sinks=load.vector("sinks", num_heads, ours.query) if sinks else None,
            writes_cache=writes_cache,
            indexer=indexer.spec if indexer else None,
            bidirectional_images=bidirectional_images,
        )

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        ops, cache = step.ops, step.caches[self.kv_layer]
        rope_table = step.rope_table(self.frequencies) if self.frequencies else None
        qkv = ops.linear(x, self.qkv)
        selection = None
        if self.indexer and rope_table is not None:
            selection = self.indexer(x, step, rope_table, cache)
        mixed = ops.attention(step.batch, qkv, rope_table, cache, self.cache_spec, selection)
        if self.gate is not None:
            mixed = ops.act_and_mul(ops.linear(x, self.gate), SIGMOID, mixed)
        return ops.linear(mixed, self.output)
