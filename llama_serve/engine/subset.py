"""What stands in for a model on the ranks that it does not take, and how it does without rank 0.

Rank 0 schedules and samples for every model. If it holds no shard, the model's first rank gathers
the logits and sends them to it. Images' rows and the previous step's tokens go the other way.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend, Replay
from llama_serve.backends.transfer import Upload
from llama_serve.engine.runner import HEAD_ROWS, Runner
from llama_serve.layers.cache import ModelCache, list_windows
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.step import Step
from llama_serve.parallel.subsets import Subgroup


class AbsentDecoder(Decoder):
    """What sizing and scheduling must know of a model. It has no layers, and so an empty cache."""

    def __init__(self, source: ModelSource, ops: AnyBackend) -> None:
        whole = source.whole
        self.config = source.config
        self.ops = ops
        self.short_context = whole.short_context
        self.has_bidirectional_images = any(s.bidirectional_images for s in whole.cache_specs)
        self.trained_seq_len = source.trained_seq_len
        windows = list_windows(whole.cache_specs)
        self.cache = ModelCache(ops, {}, [], windows, is_recurrent=bool(whole.state_specs))


class OutsideRunner(Runner):
    """Runs nothing. On rank 0 it samples from the logits that a RelayRunner sends."""

    group: Subgroup

    def execute(self, step: Step) -> None:
        pass

    def logits(self, step: Step, upload: Upload | None = None) -> Iterator[Tensor]:
        group, upload = self.group, upload or Upload()
        ids_key, rows_key = upload.add(step.token_ids), upload.add(step.image_rows.ravel())
        upload.send(group.device)
        if len(step.image_tokens):
            group.from_rank_0(upload[rows_key].view(torch.float32))
        if step.token_ids.min() < 0:
            self._fill_placeholders(upload[ids_key])
        return self._receive_logits(step)

    def _receive_logits(self, step: Step) -> Iterator[Tensor]:
        group = self.group
        empty = partial(torch.empty, dtype=torch.float32, device=group.device)
        for start in range(0, len(step.logit_rows), HEAD_ROWS):
            num_rows = min(len(step.logit_rows) - start, HEAD_ROWS)
            yield group.to_rank_0(empty((num_rows, self.model.config.vocab_size)))
        if not len(step.logit_rows):
            group.to_rank_0(empty(1))

    def _capture(self, max_tokens: int) -> Replay:
        return lambda step, token_ids, layout: token_ids  # Nothing calls it.


class RelayRunner(Runner):
    """Runs on the first rank of a model that rank 0 has no shard of."""

    group: Subgroup

    def execute(self, step: Step) -> None:
        group = self.group
        if num_rows := len(step.image_tokens):
            rows = torch.empty(num_rows * self.model.config.hidden_size, device=group.device)
            group.from_rank_0(rows)
            step = replace(step, image_rows=rows.view(num_rows, -1).cpu().numpy())
        for logits in self.logits(step):
            group.to_rank_0(logits.contiguous())
        if not len(step.logit_rows):  # Rank 0 times each step, so it must still learn of its end.
            group.to_rank_0(torch.zeros(1, device=group.device))
