"""A Step as the reference back end reads it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llama_serve.backends.reference import int8_cache
from llama_serve.backends.specs import AttentionSpec, LayerCache
from llama_serve.parallel.state_plan import StatePlan, read_state_plans
from llama_serve.parallel.step import BLOCK_SIZE, NUM_AXES, Ints, Step

QUERY_ROWS = 256  # at a time, which bounds the mask however long the context is


@dataclass(frozen=True)
class Chunk:
    """Neighbouring tokens of one sequence."""

    rows: slice
    positions: range
    origin: int  # the place of the sequence's position 0 in `Batch.slots`
    lookaheads: Ints  # its part of the Step's

    def find_keys(self, spec: AttentionSpec) -> range:
        """The positions that any of its queries sees."""
        first = max(self.positions.start + 1 - spec.window, 0) if spec.window else 0
        looks_ahead = spec.bidirectional_images and len(self.lookaheads)
        return range(first, self.positions.stop + (self.lookaheads[-1] if looks_ahead else 0))


class Images(NamedTuple):
    """The Step's arrays for images, any of which may be empty."""

    tokens: Tensor
    rows: Tensor
    rope_shifts: Tensor  # [tokens, NUM_AXES]


@dataclass(frozen=True)
class Batch:
    chunks: list[Chunk]
    state_plans: list[tuple[slice, StatePlan]]  # with each sequence's rows
    images: Images | None
    token_ids: Tensor
    positions: Tensor
    rope_variants: Tensor  # [tokens], or empty
    # For each cache group, the slot of every position of every sequence. A sequence's begin at
    # BLOCK_SIZE times the start of its block table.
    slots: Tensor
    places: Tensor  # [tokens], into a group's `slots`

    @classmethod
    def of(cls, step: Step, token_ids: Tensor) -> "Batch":
        origins = step.table_starts[:-1].astype(np.int64) * BLOCK_SIZE
        chunks = []
        for origin, (start, stop) in zip(origins, pairwise(step.token_starts), strict=True):
            for first in range(start, stop, QUERY_ROWS):
                last = min(first + QUERY_ROWS, stop)
                positions = range(step.positions[first], step.positions[last - 1] + 1)
                rows = slice(first, int(last))
                chunks.append(Chunk(rows, positions, int(origin), step.lookaheads[rows]))
        slots = step.block_tables[:, None].astype(np.int64) * BLOCK_SIZE + np.arange(BLOCK_SIZE)
        by_group = slots.reshape(-1, step.table_starts[-1] * BLOCK_SIZE)
        places = origins.repeat(np.diff(step.token_starts)) + step.positions

        def upload(*arrays: NDArray[Any]) -> Iterator[Tensor]:
            return (torch.from_numpy(array).to(token_ids.device) for array in arrays)

        images = None
        if len(step.image_tokens) or len(step.rope_shifts):
            shifts = step.rope_shifts.reshape(-1, NUM_AXES)
            images = Images(*upload(step.image_tokens, step.image_rows, shifts))
        tensors = upload(step.positions, step.rope_variants, by_group, places)
        return cls(chunks, [*read_state_plans(step)], images, token_ids, *tensors)

    def write(self, cache: LayerCache, entries: Tensor, spec: AttentionSpec) -> None:
        slots = self.slots_of(cache)[self.places]
        if cache.scales is not None:
            entries, scales = int8_cache.encode(entries, spec)
            cache.scales[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE] = scales
        cache.blocks[slots] = entries.to(cache.blocks.dtype)

    def read(self, cache: LayerCache, chunk: Chunk, spec: AttentionSpec) -> Tensor:
        """The entries that a chunk's queries see."""
        keys = chunk.find_keys(spec)
        slots = self.slots_of(cache)[chunk.origin :][keys.start : keys.stop]
        if cache.scales is None:
            return cache.blocks[slots]
        scales = cache.scales[slots // BLOCK_SIZE, :, :, slots % BLOCK_SIZE]
        return int8_cache.decode(cache.blocks[slots], scales, spec)

    def slots_of(self, cache: LayerCache) -> Tensor:
        return self.slots[cache.group % len(self.slots)]
