"""Computes a step's token masks, in threads if there are many: a grammar's takes about 0.1 ms."""

import os
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from llama_serve.host import usable_cores

MAX_THREADS = 8
MIN_SHARED_MASKS = 16  # For fewer, waking threads on a busy host loses more time than it saves.
# As much as the main thread has, so that a grammar that works alone also works in a batch.
STACK_BYTES = 8 << 20

Mask = NDArray[np.int32]  # one bit for each token, which is set if the token is allowed


class PendingMask(NamedTuple):
    """The mask of a grammar's next token, not yet computed."""

    matcher: LLMatcher
    num_words: int


def compute_masks(masks: Sequence[Mask | PendingMask]) -> list[Mask]:
    """Return the masks, with the pending ones computed. Those must be of one vocabulary."""
    pending = [mask for mask in masks if isinstance(mask, PendingMask)]
    computed = iter(_compute(pending) if pending else ())
    return [next(computed) if isinstance(mask, PendingMask) else mask for mask in masks]


def _compute(pending: Sequence[PendingMask]) -> Mask:
    """Return one row for each. A matcher that has failed, now or before, bans every token."""
    words = np.empty((len(pending), pending[0].num_words), np.int32)
    tasks = [(mask.matcher, row) for row, mask in enumerate(pending)]
    if len(tasks) >= MIN_SHARED_MASKS and (threads := _start_threads()):
        fill_next_token_bitmask_par(threads, tasks, words)
    else:
        for matcher, row in tasks:
            fill_next_token_bitmask(matcher, words, row)
    words[[row for matcher, row in tasks if matcher.is_error()]] = 0
    return words


@cache
def _start_threads() -> LLExecutor | None:
    if (num_threads := min(usable_cores(), MAX_THREADS)) < 2:
        return None
    os.environ["RUST_MIN_STACK"] = str(STACK_BYTES)  # llguidance has no argument for it.
    return LLExecutor(num_threads)
