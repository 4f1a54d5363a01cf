"""The Step and the Commands that rank 0 sends to workers, and their encoding as int32 arrays."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

BLOCK_SIZE = 16  # tokens in a block of the KV cache
NUM_AXES = 3  # of a position in M-RoPE: time, height and width


def count_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class Command(IntEnum):
    RUN = 0
    WAIT = 1  # a heartbeat, so that an idle worker's wait never times out
    STOP = 2
    FINISH = 3  # to a pipeline's first stage: run the LM head for the oldest step in flight
    LOAD = 4  # Begin to read a model's weights, in a thread beside the steps.
    WARM_UP = 5  # That thread has ended on rank 0: warm the model up, unless it failed.
    UNLOAD = 6  # It travels as an Unload.


@dataclass(frozen=True)
class Unload:
    model: int


_NO_INTS, _NO_ROWS = np.empty(0, np.int32), np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Step:
    """The input of one forward pass: the new tokens of several sequences, concatenated."""

    token_ids: Ints  # [tokens]; -1 - r is a placeholder for row r of the previous step's sample
    positions: Ints  # [tokens]
    token_starts: Ints  # [sequences + 1], into token_ids and positions
    # For each cache group in turn, every sequence's block table. If there is only one group's, all
    # groups use it. The entry of a block wholly behind a sliding window may be any block's id.
    block_tables: Ints
    table_starts: Ints  # [sequences + 1], into one group's part of block_tables
    logit_rows: Ints  # indices of the tokens that need logits
    # [tokens]: which set of RoPE frequencies each token takes. Empty means the first for all.
    rope_variants: Ints = field(default_factory=lambda: _NO_INTS)
    # [tokens * NUM_AXES]: what M-RoPE adds to a token's position on each axis. Empty means zeros.
    rope_shifts: Ints = field(default_factory=lambda: _NO_INTS)
    # [tokens]: how many of the next tokens each sees, in layers with `bidirectional_images`. Only
    # image tokens do, and each sees to the end of its span, within the step. Empty means zeros.
    lookaheads: Ints = field(default_factory=lambda: _NO_INTS)
    # The indices of the tokens whose embeddings are `image_rows`.
    image_tokens: Ints = field(default_factory=lambda: _NO_INTS)
    # For recurrent layers, as state_plan.py describes it.
    state_plan: Ints = field(default_factory=lambda: _NO_INTS)
    # For a model with an MTP head, as engine/speculative/mtp_rows.py describes it.
    mtp_plan: Ints = field(default_factory=lambda: _NO_INTS)
    states: Ints = field(default_factory=lambda: _NO_INTS)  # fp32, between stages
    model: int = 0  # the decoder's id
    # [image tokens, hidden]. It is not encoded: the embedding's all-reduce takes it to the others.
    image_rows: NDArray[np.float32] = field(default_factory=lambda: _NO_ROWS)

    @property
    def group_stride(self) -> int:
        """The distance in `block_tables` from one cache group's tables to the next group's."""
        size = int(self.table_starts[-1])
        return size if size < len(self.block_tables) else 0

    @classmethod
    def of(
        cls,
        token_ids: Sequence[Sequence[int]],
        first_positions: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        logit_rows: Sequence[int],
        model: int = 0,
    ) -> "Step":
        """Build a step from one entry per sequence in each of the first three arguments.

        `block_tables` may go on with other cache groups' tables, which must have the same lengths.
        """
        lengths = [*map(len, token_ids)]
        starts = np.array([0, *accumulate(lengths)], np.int32)
        offsets = (
            np.array(first_positions, np.int32) - starts[:-1]
        )  # position minus row, by sequence
        blocks = array("i")  # Extending it by another array is one memcpy.
        for table in block_tables:
            blocks.extend(table)
        return cls(
            token_ids=np.array([token for ids in token_ids for token in ids], np.int32),
            positions=np.arange(starts[-1], dtype=np.int32) + offsets.repeat(lengths),
            token_starts=starts,
            block_tables=np.array(blocks, np.int32),
            table_starts=np.array(
                [0, *accumulate(map(len, block_tables[: len(lengths)]))], np.int32
            ),
            logit_rows=np.array(logit_rows, np.int32),
            model=model,
        )


Message = Step | Command | Unload
HEADER_SIZE = len(fields(Step))  # the command, the model, then each encoded array's length


def encode(message: Message) -> Ints:
    """Return a header of HEADER_SIZE words, followed by a step's arrays."""
    if isinstance(message, Command):
        return np.array([message] + [0] * (HEADER_SIZE - 1), np.int32)
    if isinstance(message, Unload):
        return np.array([Command.UNLOAD, message.model] + [0] * (HEADER_SIZE - 2), np.int32)
    *arrays, model, _ = vars(message).values()
    return np.concatenate([[Command.RUN, model, *map(len, arrays)], *arrays], dtype=np.int32)


def encoded_size(header: Ints) -> int:
    """Return the length in words of the whole message that starts with `header`."""
    return HEADER_SIZE + sum(map(int, header[2:HEADER_SIZE]))


def decode(data: Ints) -> Message:
    command, model, *lengths = data[:HEADER_SIZE].tolist()
    if command == Command.UNLOAD:
        return Unload(model)
    if command != Command.RUN:
        return Command(command)
    edges = accumulate(lengths, initial=HEADER_SIZE)
    values: list[Any] = [data[start:stop] for start, stop in pairwise(edges)]
    return Step(*[*values, model])
