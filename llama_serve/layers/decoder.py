"""One rank's slice of a decoder of any family, loaded into a back end.

Every layer reads the whole hidden state and returns this rank's share of a sum, so it costs one
all-reduce however unevenly it is split. In a pipeline, a rank holds only its stage's layers, and
the first stage the embedding and head.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.specs import PLAIN_SUM, AttentionSpec
from llama_serve.host import return_freed_memory
from llama_serve.layers.block import ForwardPass, Residual
from llama_serve.layers.kv_cache import KvCache, list_windows
from llama_serve.layers.loader import CheckpointStore, Loader
from llama_serve.layers.source import ModelSource


class Decoder:
    stage_input: Tensor  # where a later pipeline stage finds the hidden states that it starts from

    def __init__(
        self,
        source: ModelSource,
        ops: AnyBackend,
        progress: Callable[[range], Iterable[int]] = iter,
    ) -> None:
        family, config, checkpoint = source.family, source.config, source.checkpoint
        self.config = config
        self.ops = ops
        self.manifest = source.manifest(ops.group.shard)
        self.short_context = source.whole.short_context
        store = CheckpointStore(checkpoint, ops)
        load = Loader(store, ops.group.shard, config.rms_norm_eps, checkpoint.has_bias)
        self.ends = family.ends(config, load)
        self.residuals: list[Residual] = []
        specs: dict[int, AttentionSpec] = {}
        for index in progress(self.manifest.layers):
            for residual in family.block(config, load.for_layer(index), index):
                self.residuals.append(residual)
                if (spec := residual.layer.cache_spec) and spec.writes_cache:
                    specs[index] = spec
            checkpoint.unmap()
            return_freed_memory()
        self.cache = KvCache(ops, specs, list_windows(source.whole.cache_specs))

    def allocate_stage_input(self, max_tokens: int) -> None:
        self.stage_input = self.ops.stage_input(max_tokens, self.config.hidden_size)

    def forward(self, batch: object) -> Tensor:
        """A batch's hidden states: [tokens, hidden]. A pipeline's still need `normalize`."""
        ops, ends = self.ops, self.ends

        def embed() -> Tensor:
            return ops.all_reduce(ops.embed(batch, ends.embedding, ends.vocabulary.start))

        step = ForwardPass(ops, batch, self.cache.layers, embed)
        # `x` is what the hidden state has yet to gain, by `join`. The next norm's kernel adds it.
        if ops.group.stage == 0:
            x, join = embed(), ends.embedding_join
        else:
            x, join = ops.read_stage_input(batch, self.stage_input), PLAIN_SUM
        hidden = None
        for residual in self.residuals:
            x, hidden = ops.add_norm(x, hidden, residual.norm, join)
            x, join = residual.layer(x, step), residual.join
            x = x if residual.is_summed else ops.all_reduce(x)
        x, hidden = ops.add_norm(x, hidden, ends.norm, join)
        return x if ops.group.num_stages == 1 else hidden

    def normalize(self, states: Tensor) -> Tensor:
        return self.ops.rms_norm(states, self.ends.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in fp32, on rank 0. Every rank must call it."""
        ours = self.ops.linear(hidden, self.ends.head)
        logits = self.ops.gather(ours, self.ends.vocabularies).float()
        if softcap := self.ends.logit_softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits
