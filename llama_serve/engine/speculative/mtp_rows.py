"""Where an MTP head finds the hidden state before each token. Rank 0 plans, and all ranks follow.

Each rank has a table of hidden states, whose rows are:

    zeros, for position 0 | the tokens of even steps | those of odd steps | one for each KV block

A block's row has the state at its last token that is known to be right. So a sequence goes on from
its block's row, and so does a prefix cache hit, which ends with a block.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from llama_serve.engine.request import Row, Status
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.parallel.step import BLOCK_SIZE, Ints, Step

ZEROS = 0


class MtpPlan(NamedTuple):
    """What `Step.mtp_plan` holds. The arrays name rows of the table."""

    is_drafting: bool  # whether the head runs alone, and not after the model
    first_row: int  # from which the step's own hidden states are kept
    previous: Ints  # [tokens]
    copied: Ints  # Before anything else, these rows
    copies: Ints  # are copied to these.

    @classmethod
    def of(cls, step: Step) -> "MtpPlan":
        words, stop = step.mtp_plan, 2 + len(step.positions)
        middle = (stop + len(words)) // 2
        return cls(bool(words[0]), int(words[1]), words[2:stop], words[stop:middle], words[middle:])


class HiddenRows:
    def __init__(self, num_blocks: int, max_tokens: int) -> None:
        self.first_block = 1 + 2 * max_tokens
        self.size = self.first_block + num_blocks
        # A step's rows must last until it is collected, which may be after the next is submitted.
        self._next_start, self._last_start = 1, 1 + max_tokens
        self._copies: dict[int, int] = {}  # for the next plan: by block, the row that it takes
        self._drafted: dict[int, int] = {}  # by job id, its first row in the latest drafting step

    def plan_step(self, scheduled: ScheduledStep) -> Step:
        """Return a step of the model with its plan."""
        step, start = scheduled.step, self._next_start
        self._next_start, self._last_start = self._last_start, start
        blocks = _list_blocks(step)
        drafts = {row for row, (_, draft) in _pair_rows(scheduled) if draft}
        kept = {block: start + row for row, block in enumerate(blocks) if row not in drafts}
        previous = [*range(start - 1, start - 1 + len(blocks))]
        for row, position, block in _list_starts(step):
            previous[row] = self.first_block + block if position else ZEROS
            if position and position % BLOCK_SIZE == 0:  # Another sequence may fill that block now.
                previous[row] = kept.get(block, previous[row])
        step = self._add_plan(step, False, start, previous)
        self._copies = kept
        return step

    def keep_accepted(self, scheduled: ScheduledStep, start: int, tokens: Sequence[int]) -> None:
        """Note the tokens that were sampled in a step whose `MtpPlan.first_row` was `start`."""
        if not any(draft for _, draft in scheduled.sampled):
            return
        blocks, is_accepted = _list_blocks(scheduled.step), True
        for index, (row, (request, draft)) in enumerate(_pair_rows(scheduled)):
            is_accepted = not draft or (is_accepted and draft[-1] == tokens[index - 1])
            if draft and is_accepted and request.status is Status.RUNNING:
                self._copies[blocks[row]] = start + row

    def plan_drafting(self, step: Step, job_ids: Sequence[int]) -> Step:
        """Return a step of the head alone with its plan. It extends the one before by a token."""
        start, previous, drafted = self._next_start, [], {}
        lengths = np.diff(step.token_starts).tolist()
        for job_id, (row, _, block), n in zip(job_ids, _list_starts(step), lengths, strict=True):
            drafted[job_id] = start + row
            previous += [self.first_block + block]
            previous += (self._drafted[job_id] + index for index in range(n - 1))
        self._drafted = drafted
        return self._add_plan(step, True, start, previous)

    def _add_plan(self, step: Step, is_drafting: bool, start: int, previous: list[int]) -> Step:
        copies, self._copies = self._copies, {}
        targets = (self.first_block + block for block in copies)
        words = [is_drafting, start, *previous, *copies.values(), *targets]
        return replace(step, mtp_plan=np.array(words, np.int32))


def _pair_rows(scheduled: ScheduledStep) -> Iterator[tuple[int, Row]]:
    """Yield each sampled row's index among the step's tokens, and the row."""
    return zip(scheduled.step.logit_rows.tolist(), scheduled.sampled, strict=False)


def _list_blocks(step: Step) -> list[int]:
    """Return each token's KV block."""
    tables = step.table_starts[:-1].repeat(np.diff(step.token_starts))
    blocks: list[int] = step.block_tables[tables + step.positions // BLOCK_SIZE].tolist()
    return blocks


def _list_starts(step: Step) -> Iterator[tuple[int, int, int]]:
    """Yield each sequence's first row, its position, and the KV block of the token before it."""
    rows = step.token_starts[:-1]
    positions = step.positions[rows]
    blocks = step.block_tables[step.table_starts[:-1] + (positions - 1).clip(0) // BLOCK_SIZE]
    return zip(rows.tolist(), positions.tolist(), blocks.tolist(), strict=True)
