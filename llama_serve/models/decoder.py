"""One rank's slice of a Llama-style decoder.

Each layer is a mixer and a feed-forward part. Both read the whole hidden state and return this
rank's share of a sum, so a layer costs two all-reduces however unevenly it is split.

In a pipeline, a rank holds only its stage's layers, and the first stage the embedding and head.
"""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from llama_serve.backends.base import AnyBackend, AttentionSpec
from llama_serve.host import return_freed_memory
from llama_serve.models.loader import Loader, layers_of
from llama_serve.parallel.sharding import scale
from llama_serve.weights.checkpoint import Checkpoint


class Attention:
    cache: Tensor

    def __init__(self, load: Loader, layer: int) -> None:
        config, self.ops = load.config, load.ops
        heads = load.shard.heads(layer, config.num_heads, config.num_kv_heads)
        queries, keys = scale(heads.query, config.head_dim), scale(heads.kv, config.head_dim)
        self.qkv = load.rows(q_proj=queries, k_proj=keys, v_proj=keys)
        self.output = load.columns("o_proj", queries)
        self.spec = AttentionSpec(
            num_heads=len(heads.query),
            num_kv_heads=len(heads.kv),
            head_dim=config.head_dim,
            window=config.windows[layer],
            query_norm=load.norm("q_norm") if config.qk_norm else None,
            key_norm=load.norm("k_norm") if config.qk_norm else None,
        )

    def block_bytes(self) -> int:
        return math.prod(self.ops.cache_shape(self.spec, 1)) * self.ops.dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        self.cache = self.ops.cache(self.spec, num_blocks)

    def __call__(self, x: Tensor, batch: object, rope_table: Tensor) -> Tensor:
        qkv = self.ops.linear(x, self.qkv)
        mixed = self.ops.attention(batch, qkv, rope_table, self.cache, self.spec)
        return self.ops.linear(mixed, self.output)


class FeedForward:
    def __init__(self, load: Loader, layer: int) -> None:
        self.ops = load.ops
        units = load.shard.ffn(layer, load.config.ffn_size)
        self.gate_up = load.rows(gate_proj=units, up_proj=units)
        self.down = load.columns("down_proj", units)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.act_and_mul(self.ops.linear(x, self.gate_up)), self.down)


class Layer:
    def __init__(self, load: Loader, layer: int) -> None:
        self.mixer_norm = load.norm("input_layernorm")
        self.mixer = Attention(load.within("self_attn"), layer)
        self.feed_forward_norm = load.norm("post_attention_layernorm")
        self.feed_forward = FeedForward(load.within("mlp"), layer)


class Decoder:
    stage_input: Tensor  # where a later stage finds the hidden states that it starts from

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: AnyBackend,
        progress: Callable[[range], Iterable[int]] = iter,
    ) -> None:
        self.config = config = checkpoint.config
        self.ops = ops
        load = Loader(checkpoint, ops)
        self.vocabularies = load.shard.vocabularies(config.vocab_size)
        self.vocabulary = self.vocabularies[ops.group.rank]
        if ops.group.stage == 0:
            self.embedding = self.head = load.within("model").rows(embed_tokens=self.vocabulary)
            if not config.tied_embeddings:
                self.head = load.rows(lm_head=self.vocabulary)
        self.norm = load.norm("model.norm")
        self.frequencies = ops.vector(config.rotary.frequencies(config.head_dim))
        self.layers = []
        for layer in progress(layers_of(config, load.shard)):
            self.layers.append(Layer(load.within(f"model.layers.{layer}"), layer))
            checkpoint.unmap()
            return_freed_memory()

    def block_bytes(self) -> int:
        """The memory that one block of the KV cache takes on this rank."""
        return sum(layer.mixer.block_bytes() for layer in self.layers)

    def allocate_cache(self, num_blocks: int) -> None:
        for layer in self.layers:
            layer.mixer.allocate_cache(num_blocks)

    def allocate_stage_input(self, max_tokens: int) -> None:
        self.stage_input = self.ops.stage_input(max_tokens, self.config.hidden_size)

    def forward(self, batch: object) -> Tensor:
        """A batch's hidden states: [tokens, hidden]. A pipeline's still need `normalize`."""
        ops = self.ops
        rope_table = ops.rope_table(batch, self.frequencies, self.config.rotary.amplitude)
        if ops.group.stage == 0:
            x = ops.all_reduce(ops.embed(batch, self.embedding, self.vocabulary.start))
        else:
            x = ops.read_stage_input(batch, self.stage_input)
        residual = None
        for layer in self.layers:
            x, residual = ops.add_norm(x, residual, layer.mixer_norm)
            x = ops.all_reduce(layer.mixer(x, batch, rope_table))
            x, residual = ops.add_norm(x, residual, layer.feed_forward_norm)
            x = ops.all_reduce(layer.feed_forward(x))
        x, residual = ops.add_norm(x, residual, self.norm)
        return x if ops.group.num_stages == 1 else residual

    def normalize(self, states: Tensor) -> Tensor:
        return self.ops.add_norm(states, None, self.norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in fp32, on rank 0. Every rank must call it."""
        return self.ops.gather(self.ops.linear(hidden, self.head), self.vocabularies).float()
