"""Drafts from a model's own MTP head (layers/mtp.py), which all of the model's ranks run.

Every step of the model also writes the head's KV, into the same blocks. The head's entry at a
position is made from that position's token and the hidden state before it, so like the model's own
it depends on no later token. It therefore follows the prefix cache, preemption and rejected drafts.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from llama_serve.backends.base import Replay
from llama_serve.backends.transfer import Upload
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.images import with_images
from llama_serve.engine.request import Row
from llama_serve.engine.runner import Runner
from llama_serve.engine.sampling.sampler import Sampler
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.engine.speculative.mtp_rows import HiddenRows, MtpPlan
from llama_serve.engine.speculative.proposer import Guess, Proposer, draw_guesses
from llama_serve.ipc.messages import Logprobs
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.step import Step


class MtpRunner(Runner):
    """Runs the head after each step of the model, and alone in a drafting step."""

    def __init__(self, model: Decoder, num_blocks: int | Sequence[int], max_tokens: int) -> None:
        self._rows = HiddenRows(model.cache.list_pools(num_blocks)[0], max_tokens)
        self._submitted: deque[tuple[ScheduledStep, int]] = deque()  # with first rows
        super().__init__(model, num_blocks, max_tokens)

    def submit(self, scheduled: ScheduledStep) -> None:
        super().submit(self._with_plan(scheduled))

    def submit_layers(self, scheduled: ScheduledStep) -> Callable[[], None]:
        return super().submit_layers(self._with_plan(scheduled))

    def collect(self) -> tuple[list[int], dict[int, Logprobs]]:
        tokens, logprobs = super().collect()
        self._rows.keep_accepted(*self._submitted.popleft(), tokens)
        return tokens, logprobs

    def execute(self, step: Step) -> None:
        if len(step.mtp_plan) and MtpPlan.of(step).is_drafting:
            self.draft_logits(step, Upload())
        else:
            super().execute(step)

    def draft(self, step: Step, rows: Sequence[Row]) -> list[Guess | None]:
        """On rank 0, run the head on each row's last token and draft, and sample what follows."""
        self.group.send(
            step := self._rows.plan_drafting(step, [row.request.job.id for row in rows])
        )
        sampler = Sampler(rows, self.model.config.vocab_size, upload := Upload())
        return draw_guesses(sampler, self.model.ops, self.draft_logits(step, upload))

    def draft_logits(self, step: Step, upload: Upload) -> Tensor:
        hidden, logit_rows = self._run_layers(step, upload)
        return self.model.mtp_logits(hidden.index_select(0, logit_rows))

    def _capture(self, max_tokens: int) -> Replay:
        return _Passes(self.model, super()._capture(max_tokens), self._rows, max_tokens)

    def _with_plan(self, scheduled: ScheduledStep) -> ScheduledStep:
        step = self._rows.plan_step(scheduled)
        self._submitted.append((scheduled, MtpPlan.of(step).first_row))
        return replace(scheduled, step=step)


class _Passes:
    """A Replay that carries out a step's MtpPlan, on this rank's table of hidden states."""

    def __init__(self, model: Decoder, forward: Replay, rows: HiddenRows, max_tokens: int) -> None:
        assert model.mtp
        ops, width = model.ops, model.mtp.width
        self._table = torch.empty(rows.size, width, dtype=ops.dtype, device=ops.device)
        self._table[: rows.first_block + 1] = 0  # Warm-up steps read block 0's row unwritten.
        self._previous = ops.stage_input(max_tokens, width)
        head = partial(model.forward_mtp, previous=self._previous)
        self._forward = forward
        self._fill = ops.capture(partial(head, fills_only=True), max_tokens)
        self._draft = ops.capture(head, max_tokens)

    def __call__(self, step: Step, token_ids: Tensor, layout: Tensor) -> Tensor:
        if not len(step.mtp_plan):
            return self._forward(step, token_ids, layout)
        plan, table, upload = MtpPlan.of(step), self._table, Upload()
        keys = [*map(upload.add, (plan.previous, plan.copied, plan.copies))]
        upload.send(table.device)
        previous, copied, copies = (upload[key] for key in keys)
        table.index_copy_(0, copies.long(), table.index_select(0, copied))
        own = table[plan.first_row :][: len(previous)]
        if plan.is_drafting:
            self._previous[: len(own)] = table.index_select(0, previous)
            own.copy_(hidden := self._draft(step, token_ids, layout))
        else:
            own.copy_(hidden := self._forward(step, token_ids, layout))
            self._previous[: len(own)] = table.index_select(0, previous)
            self._fill(step, token_ids, layout)
        return hidden


class MtpProposer(Proposer):
    """Each pass runs a draft from its start, since Qwen4's head has state that must not change."""

    def __init__(self, runner: MtpRunner) -> None:
        self._runner = runner

    def bind(self, cache: CacheManager) -> None:
        self._cache = cache

    def propose(self, rows: Sequence[Row]) -> list[Guess | None]:
        if not (with_slots := [row for row in rows if self._reserve(row)]):
            return [None] * len(rows)
        requests = [request for request, _ in with_slots]
        token_ids = [[request.tokens[-1], *draft] for request, draft in with_slots]
        positions = [len(request.tokens) - 1 for request in requests]
        last_rows = [stop - 1 for stop in accumulate(map(len, token_ids))]
        tables, model = self._cache.tables(requests), requests[0].job.model
        step = Step.of(token_ids, positions, tables, last_rows, model)
        step = self._cache.complete_read_only(step, requests)
        if any(images := [request.images for request in requests]):
            step = with_images(step, images)
        guesses = dict(zip(requests, self._runner.draft(step, with_slots), strict=True))
        return [guesses.get(request) for request, _ in rows]

    def _reserve(self, row: Row) -> bool:
        """Give a row's draft KV slots, if that leaves each other running request a free block."""
        num_tokens = len(row.request.tokens) + len(row.draft_tokens)
        if num_tokens > self._cache.count_room(row.request, self._cache.num_requests - 1):
            return False
        self._cache.reserve(row.request, num_tokens)
        return True
