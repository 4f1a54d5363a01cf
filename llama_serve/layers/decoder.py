"""One rank's slice of a decoder of any family, loaded into a back end.

Every layer reads the whole hidden state and returns this rank's share of a sum, so it costs one
all-reduce however unevenly it is split. In a pipeline, a rank holds only its stage's layers, and
the first stage the embedding and head.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.specs import AttentionSpec
from llama_serve.host import return_freed_memory
from llama_serve.layers.block import Carried, Connection, ForwardPass
from llama_serve.layers.cache import ModelCache, list_windows
from llama_serve.layers.loader import CheckpointStore, Loader, TensorSlice
from llama_serve.layers.lora import LoraOps, LoraStore
from llama_serve.layers.mtp import AnyMtpHead
from llama_serve.layers.source import ModelSource, MtpSource
from llama_serve.weights.checkpoint import HEAD


class Decoder:
    stage_input: Tensor  # where a later pipeline stage finds the hidden states that it starts from
    mtp: AnyMtpHead | None = None

    def __init__(
        self,
        source: ModelSource,
        ops: AnyBackend,
        progress: Callable[[range], Iterable[int]] = iter,
        num_host_layers: int = 0,  # The first layers keep their experts in host memory.
    ) -> None:
        family, config, checkpoint = source.family, source.config, source.checkpoint
        self.config = config
        self.ops = ops
        self.manifest = source.manifest(ops.group.shard)
        self.short_context = source.whole.short_context
        self.has_bidirectional_images = any(
            s.bidirectional_images for s in source.whole.cache_specs
        )
        self.trained_seq_len = source.trained_seq_len
        store, self._layer_ops = CheckpointStore(checkpoint, ops, num_host_layers), ops
        if source.lora:
            is_tied = config.tie_word_embeddings
            store = LoraStore(checkpoint, ops, num_host_layers, source.lora, is_tied)
            self._layer_ops = cast(AnyBackend, LoraOps(ops))
        shard, norm_eps = ops.group.shard, config.rms_norm_eps
        load = Loader(store, shard, norm_eps, checkpoint.has_bias, source.adjust_rope)
        self.ends = family.ends(config, load)
        if isinstance(store, LoraStore) and config.tie_word_embeddings and shard.stage == 0:
            head = TensorSlice(HEAD, (config.vocab_size, config.hidden_size), self.ends.vocabulary)
            self.ends.head = store.tie_head(self.ends.embedding, head)
        self.residuals: list[Connection] = []
        specs: dict[int, AttentionSpec] = {}
        for index in progress(self.manifest.layers):
            for residual in family.block(config, load.for_layer(index), index):
                self.residuals.append(residual)
                if (spec := residual.layer.cache_spec) and spec.writes_cache:
                    specs[index] = spec
            checkpoint.unmap()
            return_freed_memory()
        windows, is_recurrent = (
            list_windows(source.whole.cache_specs),
            bool(source.whole.state_specs),
        )
        self.cache = self._own_cache = ModelCache(
            ops, specs, store.state_specs, windows, is_recurrent
        )

    def load_mtp(self, source: MtpSource) -> None:
        """Add an MTP head, before the cache is allocated. The model must have one stage."""
        store = CheckpointStore(source.checkpoint, self.ops)
        self.mtp = head = source.build(store, self.ops.group.shard)
        source.checkpoint.unmap()
        (spec,) = filter(None, (residual.layer.cache_spec for residual in head.block))
        layer = self.config.num_hidden_layers
        self.cache = self._own_cache.with_mtp({layer: spec}, store.state_specs, head.width)

    def drop_mtp(self) -> None:
        """Undo `load_mtp`."""
        self.mtp, self.cache = None, self._own_cache

    def allocate_stage_input(self, max_tokens: int) -> None:
        self.stage_input = self.ops.stage_input(max_tokens, self.ends.hidden_width)

    def forward(self, batch: object) -> Tensor:
        """A batch's hidden states: [tokens, hidden]. A pipeline's still need `normalize`."""
        ops, ends, step = self._layer_ops, self.ends, self._begin_pass(batch)
        if ops.group.stage == 0:
            carried = Carried(None, step.embed(), ends.embedding_join)
        else:
            carried = Carried(None, ops.read_stage_input(batch, self.stage_input))
        for residual in self.residuals:
            carried = residual(carried, step)
        is_finished = ops.group.num_stages == 1 and not self._gives_streams
        return ends.finish(ops, carried) if is_finished else ends.settle(ops, carried)

    def forward_mtp(self, batch: object, previous: Tensor, fills_only: bool = False) -> Tensor:
        """The MTP head's hidden states. For each token, `previous` has the state before it.

        With `fills_only`, the pass ends once the head's KV is written, and its result is of no use.
        """
        ops, head, step = self._layer_ops, self.mtp, self._begin_pass(batch)
        assert head
        carried = head.join(ops, step.embed(), ops.read_stage_input(batch, previous))
        for residual in head.block[:1] if fills_only else head.block:
            carried = residual(carried, step)
        return carried.update if fills_only else head.finish(ops, carried)

    def normalize(self, states: Tensor) -> Tensor:
        return self.ends.finish(self._layer_ops, Carried(None, states))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in fp32, on rank 0. Every rank must call it."""
        return self._run_lm_head(self.normalize(hidden) if self._gives_streams else hidden)

    def mtp_logits(self, hidden: Tensor) -> Tensor:
        """As `logits`, for rows of `forward_mtp`."""
        assert self.mtp
        return self._run_lm_head(self.mtp.normalize(self._layer_ops, hidden))

    @property
    def _gives_streams(self) -> bool:
        """Whether `forward` leaves the residual streams unmixed, for the MTP head to read."""
        return self.mtp is not None and self.mtp.reads_streams

    def _begin_pass(self, batch: object) -> ForwardPass:
        embed = partial(self._embed, batch)
        return ForwardPass(self._layer_ops, batch, self.cache.layers, self.cache.states, embed)

    def _embed(self, batch: object) -> Tensor:
        ops, ends = self._layer_ops, self.ends
        x = ops.embed(batch, ends.embedding, ends.vocabulary.start)
        # An image's rows must not get the embedding's scale, so it is divided out first.
        return ops.all_reduce(ops.embed_images(batch, x, 1 / ends.embedding_join.scale))

    def _run_lm_head(self, hidden: Tensor) -> Tensor:
        ours = self._layer_ops.linear(hidden, self.ends.head)
        logits = self.ops.gather(ours, self.ends.vocabularies).float()
        if softcap := self.ends.logit_softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits
