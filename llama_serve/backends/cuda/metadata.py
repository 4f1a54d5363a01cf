"""A Step as the kernels read it: one int32 array, built on the host with a few numpy calls.

    short tiles | long tiles | positions | RoPE variants | RoPE shifts
    | image tokens | image rows | lookaheads | slots | group stride, state plan, tables

A tile is some neighbouring tokens of one sequence. Decode and draft tokens make short tiles;
prefill makes long ones, as do tokens that look ahead. Every part starts on a 16-byte boundary. The
three for images are there only in a step that has image tokens.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llama_serve.backends.transfer import ALIGNMENT
from llama_serve.parallel.state_plan import MAX_DRAFT_TOKENS
from llama_serve.parallel.step import BLOCK_SIZE, NUM_AXES, Ints, Step

TILE_FIELDS = 4  # first row, number of tokens, first position, start of the block table
SHORT_TILE, LONG_TILE = 4, 128  # tokens at most
MAX_SHORT_TOKENS = 1 + MAX_DRAFT_TOKENS  # A sequence with more in a step gets long tiles.
NO_SLOT = -1  # of a padding row
GRAPH_TABLE_WORDS = 1 << 20  # A step whose block tables are longer runs eagerly,
GRAPH_CONTEXT = 1 << 20  # as does one with a longer sequence.


class Images(NamedTuple):
    """The Step's arrays for its image tokens. The last two may be empty."""

    tokens: Tensor
    rows: Tensor  # flat
    lookaheads: Tensor


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    short_tiles: Tensor  # [tiles * TILE_FIELDS]
    long_tiles: Tensor
    positions: Tensor
    rope_variants: Tensor
    rope_shifts: Tensor
    slots: Tensor  # [tokens]: its block's index in block_tables * BLOCK_SIZE + offset in the block
    # Word 0 is `Step.group_stride`, and `Step.state_plan` follows. Tiles and slots give the first
    # cache group's indices into it.
    block_tables: Tensor
    max_context: int  # No sequence is longer.
    images: Images | None = None


@dataclass(frozen=True)
class Shape:
    """All that the launches of a step depend on. The rest is read on the device."""

    num_rows: int
    num_short_tiles: int
    num_long_tiles: int = 0
    is_bucket: bool = False
    max_context: int = field(default=1, compare=False)
    image_sizes: tuple[int, ...] = ()  # of the parts of Images, in words

    @staticmethod
    @cache
    def bucket(num_rows: int) -> "Shape":
        """Room for any step of short tiles. Spare rows have NO_SLOT, and spare tiles no tokens."""
        return Shape(num_rows, num_rows, is_bucket=True, max_context=GRAPH_CONTEXT)

    @classmethod
    def of(cls, step: Step, buckets: Sequence[int]) -> "Shape":
        num_rows, lengths = len(step.positions), step.token_starts[1:] - step.token_starts[:-1]
        is_long, fit = _has_long_tiles(step, lengths), bisect_left(buckets, num_rows)
        context, num_words = (
            int(step.positions.max()) + 1,
            len(step.block_tables) + len(step.state_plan),
        )
        is_small = fit < len(buckets) and num_words < GRAPH_TABLE_WORDS and context <= GRAPH_CONTEXT
        image_sizes: tuple[int, ...] = ()
        if len(step.image_tokens):
            image_sizes = len(step.image_tokens), step.image_rows.size, len(step.lookaheads)
        elif is_small and not is_long.any():
            return cls.bucket(buckets[fit])
        short, long = -(-lengths[~is_long] // SHORT_TILE), -(-lengths[is_long] // LONG_TILE)
        return cls(num_rows, int(short.sum()), int(long.sum()), False, context, image_sizes)

    @cached_property
    def starts(self) -> list[int]:
        """The offsets of the array's parts."""
        rows = self.num_rows + -self.num_rows % ALIGNMENT
        tiles = self.num_short_tiles * TILE_FIELDS, self.num_long_tiles * TILE_FIELDS
        images = [size + -size % ALIGNMENT for size in self.image_sizes]
        return [0, *accumulate([*tiles, rows, rows, rows * NUM_AXES, *images, rows])]

    def padding(self, table_words: int) -> Ints:
        """The array of a step that reads and writes no KV."""
        *_, slots, tables = self.starts
        words = np.zeros(tables + table_words, np.int32)
        words[slots:tables] = NO_SLOT
        return words

    def batch(self, token_ids: Tensor, words: Tensor) -> Batch:
        """Views of the array, once it is on the device."""
        _, long, positions, variants, shifts, *image_starts, slots, tables = self.starts
        images = None
        if image_starts:
            parts = zip(image_starts, self.image_sizes, strict=True)
            tokens, rows, lookaheads = (words[start : start + size] for start, size in parts)
            images = Images(tokens, rows.view(torch.float32), lookaheads)
        return Batch(
            token_ids[: self.num_rows],
            words[:long],
            words[long:positions],
            words[positions : positions + self.num_rows],
            words[variants : variants + self.num_rows],
            words[shifts : shifts + self.num_rows * NUM_AXES],
            words[slots : slots + self.num_rows],
            words[tables:],
            self.max_context,
            images,
        )


def list_buckets(largest: int) -> list[int]:
    """The row counts that get a graph each.

    >>> list_buckets(40)
    [1, 2, 4, 8, 16, 32, 40]
    """
    smaller = [size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest]
    return [*smaller, largest] if largest else []


def lay_out(step: Step, buckets: Sequence[int] = ()) -> Ints:
    lengths = step.token_starts[1:] - step.token_starts[:-1]
    rows = np.arange(len(step.positions))
    sequence = np.arange(len(lengths)).repeat(lengths)  # Like the arrays below, one per row.
    table = 1 + len(step.state_plan) + step.table_starts[sequence]
    slots = table * BLOCK_SIZE + step.positions

    is_long = _has_long_tiles(step, lengths)[sequence]
    tile_size = np.where(is_long, LONG_TILE, SHORT_TILE)
    opens_tile = (rows - step.token_starts[sequence]) % tile_size == 0
    num_tokens = np.minimum(step.token_starts[sequence + 1] - rows, tile_size)
    tiles = np.array([rows, num_tokens, step.positions, table]).T
    # A prompt's last tiles have the most keys, so they start first.
    short, long = tiles[opens_tile & ~is_long], tiles[opens_tile & is_long][::-1]

    shape = Shape.of(step, buckets)
    tail = np.concatenate([[step.group_stride], step.state_plan, step.block_tables], dtype=np.int32)
    words = shape.padding(len(tail))
    parts = [short.ravel(), long.ravel(), step.positions, step.rope_variants, step.rope_shifts]
    if shape.image_sizes:
        parts += step.image_tokens, step.image_rows.ravel().view(np.int32), step.lookaheads
    for start, part in zip(shape.starts, [*parts, slots, tail], strict=True):
        words[start : start + len(part)] = part
    return words


def _has_long_tiles(step: Step, lengths: Ints) -> NDArray[np.bool_]:
    """For each sequence. Attention is compiled to look ahead only in long tiles."""
    is_long = lengths > MAX_SHORT_TOKENS
    if len(step.lookaheads):
        is_long |= np.maximum.reduceat(step.lookaheads, step.token_starts[:-1]) > 0
    return is_long
