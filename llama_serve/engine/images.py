"""A prompt's images in the engine: what they add to block hashes and to steps.

The token ids in an image's spans are ordinary ones, and equal for all images. A step replaces their
embeddings by the image's rows, which only rank 0 holds.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from llama_serve.ipc.messages import Job, PromptImage, Rows
from llama_serve.parallel.step import NUM_AXES, Ints, Step

STORED_AS = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}  # numpy's names


class ImageError(Exception):
    """Why the model can never compute a job's images. It ends that job alone."""


class HeldImage(PromptImage, frozen=True, kw_only=True):
    """An image that refers to its rows, which therefore last as long as its job."""

    rows: Rows
    is_bidirectional: bool  # whether, in some layer, a row attends to the later rows of its span


def hold_images(job: Job, kept: Mapping[bytes, Rows], width: int, is_bidirectional: bool) -> Job:
    """Return the job with HeldImages. `width` is the model's hidden size. Raises ImageError."""
    images: list[PromptImage] = []
    for number, image in enumerate(job.images, 1):
        if not (rows := kept.get(image.digest)):
            raise ImageError(f"the engine was not sent the embeddings of image {number}")
        num_rows = sum(stop - start for start, stop in image.spans)
        num_values = len(rows.data) / np.dtype(STORED_AS[rows.dtype]).itemsize
        if num_values != num_rows * width:
            raise ImageError(
                f"image {number} has {num_values:.0f} embedding values, but its {num_rows} tokens "
                f"take {width} each; is the vision tower this model's?"
            )
        fields = msgspec.structs.asdict(image)
        images.append(HeldImage(**fields, rows=rows, is_bidirectional=is_bidirectional))
    return msgspec.structs.replace(job, images=images)


class Span(NamedTuple):
    """Neighbouring positions of a prompt that take an image's rows from `first_row` on."""

    start: int
    stop: int
    image: HeldImage
    first_row: int

    def read(self, positions: range) -> NDArray[np.float32]:
        """Return the rows of some of its positions."""
        rows, num_rows = self.image.rows, sum(stop - start for start, stop in self.image.spans)
        stored = np.frombuffer(rows.data, STORED_AS[rows.dtype]).reshape(num_rows, -1)
        stored = stored[self.first_row + positions.start - self.start :][: len(positions)]
        if rows.dtype == "bfloat16":  # numpy lacks it. It is the upper half of a float32.
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False)


class ImageSpans:
    """Where one request's images lie."""

    def __init__(self, images: Sequence[PromptImage]) -> None:
        self._spans: list[Span] = []
        for image in images:
            assert isinstance(image, HeldImage)
            first_row = 0
            for start, stop in image.spans:
                self._spans.append(Span(start, stop, image, first_row))
                first_row += stop - start
        uncut = (span.stop - span.start for span in self._spans if span.image.is_bidirectional)
        self.max_uncut_tokens = max(uncut, default=0)  # that one step must compute together
        has_grid = any(image.grid for image in images)
        self.rope_shifts = _list_rope_shifts(self._spans) if has_grid else None

    def within(self, start: int, stop: int) -> Iterator[Span]:
        """Yield the spans that begin before `stop` and end after `start`."""
        index = bisect_right(self._spans, start, key=lambda span: span.stop)
        while index < len(self._spans) and self._spans[index].start < stop:
            yield self._spans[index]
            index += 1

    def describe(self, start: int, stop: int) -> bytes:
        """Return all that the KV of these positions depends on, besides token ids."""
        spans = self.within(start, stop)
        described = [(s.image.digest, s.image.grid, s.first_row, s.start, s.stop) for s in spans]
        return msgspec.msgpack.encode(described) if described else b""


def _list_rope_shifts(spans: Sequence[Span]) -> Ints:
    """Return `Step.rope_shifts` by position. The last entry holds for all later positions too.

    An image's rows share one time, from which their heights and widths count up. The text after it
    goes on from the greatest of those, on all three axes.
    """
    shifts = np.zeros((spans[-1].stop + 1, NUM_AXES), np.int32)
    shift = done = 0
    for start, stop, image, _ in spans:
        if image.grid:
            rows = np.arange(stop - start)
            places = np.stack([0 * rows, *np.divmod(rows, image.grid[1])], axis=1)
            shifts[done:start], shifts[start:stop] = shift, shift + places - rows[:, None]
            shift, done = shift + max(image.grid) - len(rows), stop
    shifts[done:] = shift
    return shifts


def with_images(step: Step, sequences: Sequence[ImageSpans | None]) -> Step:
    """Add to a step what the images of its sequences need."""
    num_tokens, edges = len(step.positions), step.token_starts.tolist()
    shifts, lookaheads = np.zeros((num_tokens, NUM_AXES), np.int32), np.zeros(num_tokens, np.int32)
    tokens, rows = [], []
    for images, first, last in zip(sequences, edges, edges[1:], strict=False):
        if not images:
            continue
        positions = step.positions[first:last]
        if images.rope_shifts is not None:
            shifts[first:last] = images.rope_shifts.take(positions, axis=0, mode="clip")
        start, stop = int(positions[0]), int(positions[-1]) + 1
        for span in images.within(start, stop):
            own = range(max(span.start, start), min(span.stop, stop))
            tokens.append(np.arange(own.start, own.stop, dtype=np.int32) + (first - start))
            rows.append(span.read(own))
            if span.image.is_bidirectional:
                assert own.stop == span.stop
                lookaheads[tokens[-1]] = np.arange(len(own))[::-1]
    if shifts.any():
        step = replace(step, rope_shifts=shifts.ravel())
    if lookaheads.any():
        step = replace(step, lookaheads=lookaheads)
    if tokens:
        step = replace(step, image_tokens=np.concatenate(tokens), image_rows=np.concatenate(rows))
    return step
