"""The real server around a stand-in for a fast GPU: `python -m benchmarks.ceiling_server`.

A step takes the stand-in 8 ms and no CPU time. Rank 0 does all the host work that it would do for a
GPU, except launching kernels, so this measures host overhead.
"""

import argparse
import gc
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.assets import SMALL
from benchmarks.ceiling import MAX_SEQ_LEN, MAX_STREAMS, STEP_S
from llama_serve.backends.base import NO_TOKEN, Draws, Replay
from llama_serve.backends.cuda import metadata
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.backends.specs import AttentionSpec
from llama_serve.backends.transfer import Download
from llama_serve.config.settings import Settings
from llama_serve.engine import loop
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.engine import Engine
from llama_serve.engine.model_state import ModelState
from llama_serve.engine.runner import HEAD_ROWS, Runner
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.startup.capacity import STEP_TOKENS
from llama_serve.ipc.messages import Load, Ready
from llama_serve.launch.rank import start_api_server
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE, Ints, Step
from llama_serve.text.load import read_served_text
from llama_serve.weights.locate import locate

NUM_BLOCKS = MAX_STREAMS * MAX_SEQ_LEN // BLOCK_SIZE
BUCKETS = metadata.list_buckets(MAX_STREAMS)
NUM_CONTROL_TOKENS = 17  # SmolLM2's first ids
HEAD_S = STEP_S / 8  # the part of a step that the head and the sampler take


class DelayedDownload(Download):
    """A step's result, which becomes available at `done_at`."""

    def __init__(self, words: Tensor, done_at: float) -> None:
        super().__init__(words)
        self.done_at = done_at

    def is_done(self) -> bool:
        return time.perf_counter() >= self.done_at

    def wait(self) -> Ints:
        time.sleep(max(self.done_at - time.perf_counter(), 0))
        return super().wait()


class StandIn(ReferenceBackend):
    """A back end that takes STEP_S for each step, in order, and never runs the model.

    It samples uniformly from the allowed tokens, so the n-gram drafter searches without finding a
    match, and a step gives each sequence one token.
    """

    name = "stand-in"

    def __init__(self, vocab_size: int) -> None:
        super().__init__(Group(torch.device("cpu")), torch.bfloat16)
        self._logits = torch.zeros(HEAD_ROWS, vocab_size)
        self._masks: dict[int, NDArray[np.uint32]] = {}  # by row, until the next `sample`
        self._free_at = 0.0

    def matrix(self, parts: Sequence[Any], bias: Tensor | None = None) -> Any:
        return None

    def cache_shape(self, spec: AttentionSpec, num_blocks: int) -> tuple[int, ...]:
        return (0,)

    def capture(self, forward: Callable[[Any], Tensor], max_tokens: int) -> Replay:
        hidden = torch.empty(max_tokens, 0)

        def replay(*_: object) -> Tensor:
            self._queue(STEP_S - HEAD_S)
            return hidden

        return replay

    def lay_out(self, step: Step) -> Ints:
        return metadata.lay_out(step, BUCKETS)

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        """Return zero logits. Only the LM head calls this, since the layers never run."""
        return self._logits[: len(x)]

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        self._masks = dict(zip(rows.tolist(), masks.numpy().view(np.uint32), strict=True))

    def sample(self, logits: Tensor, draws: Draws, uploaded: Tensor) -> Tensor:
        keys = draws["key"]
        tokens = (NUM_CONTROL_TOKENS + keys % (logits.shape[1] - NUM_CONTROL_TOKENS)).astype("i4")
        while self._masks:
            row, mask = self._masks.popitem()
            tokens[row] = _choose_allowed(mask, int(keys[row]))
        return torch.from_numpy(tokens)

    def download(self, words: Tensor) -> DelayedDownload:
        self._queue(HEAD_S)
        return DelayedDownload(words, self._free_at)

    def _queue(self, work_s: float) -> None:
        self._free_at = max(self._free_at, time.perf_counter()) + work_s


def _choose_allowed(mask: NDArray[np.uint32], key: int) -> int:
    """Return the allowed token whose place among those is `key`, modulo their number."""
    ends = np.bitwise_count(mask).cumsum()
    if not (num_allowed := int(ends[-1])):
        return NO_TOKEN
    place = key % num_allowed
    index = int(ends.searchsorted(np.uint64(place), "right"))
    word = int(mask[index])
    return 32 * index + [bit for bit in range(32) if word >> bit & 1][place - int(ends[index])]


@torch.inference_mode()
def serve(settings: Settings) -> None:
    torch.set_num_threads(1)
    pipe, _ = start_api_server(settings)
    folder = locate(SMALL).folder
    pipe.send(Load(SMALL, str(folder)))
    source = open_model(folder)
    vocab_size, step_tokens = source.config.vocab_size, STEP_TOKENS["cuda"]
    runner = Runner(Decoder(source, StandIn(vocab_size)), NUM_BLOCKS, step_tokens)
    state = ModelState(
        runner, Scheduler(CacheManager(NUM_BLOCKS), MAX_STREAMS, "cuda"), TokenBudget(step_tokens)
    )
    compiler = GrammarCompiler(read_served_text(folder, settings), vocab_size)
    pipe.receive()  # Loaded
    ready = Ready(
        backend=StandIn.name,
        dtype="bfloat16",
        num_ranks=1,
        vocab_size=vocab_size,
        max_seq_len=MAX_SEQ_LEN,
        trained_seq_len=source.config.trained_seq_len,
        max_batch_size=MAX_STREAMS,
        kv_cache_tokens=NUM_BLOCKS * BLOCK_SIZE,
    )
    pipe.send(ready)
    gc.freeze()  # as a real rank does
    loop.driver_loop(runner.group, Engine(state), {0: compiler}, pipe, lambda: False, heartbeat_s=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    with suppress(KeyboardInterrupt, EOFError):
        serve(Settings(**vars(parser.parse_args())))
