"""Replays small steps as CUDA graphs, one for each bucket of row counts, and runs others eagerly.

Every rank sees the same steps, so all capture and replay the same graphs in the same order, as the
all-reduces inside them require.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from llama_serve.backends.cuda.metadata import GRAPH_TABLE_WORDS, Batch, Shape, lay_out
from llama_serve.errors import FatalError, GraphMismatchError, first_line
from llama_serve.parallel.group import Group
from llama_serve.parallel.state_plan import with_plain_states
from llama_serve.parallel.step import Step

Run = Callable[[], Tensor]

TOLERANCE = 0.05  # of the result's length. NCCL may add in another order inside a graph.
HINT = "run with --eager to do without CUDA graphs"


class Graphs:
    """The cuda back end's Replay. It is in no reference cycle, so dropping it frees its graphs.

    That must happen before the process group is destroyed (pytorch/pytorch#115388).
    """

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        group: Group,
        buckets: Sequence[int],
        max_tokens: int,
    ) -> None:
        self._forward = forward
        self._buckets = buckets = buckets[: bisect_left(buckets, max_tokens) + 1]
        self._replays: dict[int, Run] = {}
        if not buckets:
            return
        size = Shape.bucket(buckets[-1]).starts[-1] + GRAPH_TABLE_WORDS
        self._words = torch.zeros(size, dtype=torch.int32, device=group.device)
        self._token_ids = self._words.new_zeros(buckets[-1])
        try:
            self._capture(group.device)
            agrees = self._agrees_with_eager(group.device)
        except (RuntimeError, FatalError) as error:
            raise FatalError(f"cannot capture a step: {first_line(error)}; {HINT}") from None
        if not all(group.all_gather_int(agrees)):
            raise GraphMismatchError(f"a captured step differs from an eager one; {HINT}")

    def __call__(self, step: Step, token_ids: Tensor, words: Tensor) -> Tensor:
        shape, num_tokens = Shape.of(step, self._buckets), len(step.token_ids)
        if not shape.is_bucket:
            return self._forward(shape.batch(token_ids, words))
        self._token_ids[:num_tokens].copy_(token_ids)  # Padding rows keep some earlier ids.
        self._words[: words.shape[0]].copy_(words)
        return self._replays[shape.num_rows]()[:num_tokens]

    def _capture(self, device: torch.device) -> None:
        """Capture each bucket, largest first, so that the others can reuse its memory."""
        recorder = Recorder() if device.type == "cuda" else None
        for shape in map(Shape.bucket, reversed(self._buckets)):
            padding = torch.from_numpy(shape.padding(0))
            self._words[: len(padding)].copy_(padding.to(device))
            run = partial(self._forward, shape.batch(self._token_ids, self._words))
            # With no GPU, running it again on the same buffers stands in for a graph.
            self._replays[shape.num_rows] = recorder.record(run) if recorder else run

    def _agrees_with_eager(self, device: torch.device) -> bool:
        """Run one step both ways. It writes to KV block 0 and state slot 0, which are free yet."""
        step = with_plain_states(Step.of([range(min(self._buckets[-1], 3))], [0], [[0]], []))
        token_ids = torch.from_numpy(step.token_ids).to(device)
        words = torch.from_numpy(lay_out(step, self._buckets)).to(device)
        replayed = self(step, token_ids, words).double().nan_to_num(0, 0, 0)
        # The eager step is padded alike, since cuBLAS's rounding depends on the number of rows.
        hidden = self._forward(Shape.of(step, self._buckets).batch(self._token_ids, words))
        eager = hidden[: len(token_ids)].double().nan_to_num(0, 0, 0)
        return bool((replayed - eager).norm() <= TOLERANCE * eager.norm())


class Recorder:
    """Makes CUDA graphs that share one pool of memory, and so must never run at the same time."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, run: Run) -> Run:
        # Whatever happens on first use must happen outside the graph: Triton's compilation, NCCL's
        # connections, and the workspace that cuBLAS keeps for each stream.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call by any thread, such as NCCL's watchdog, ends the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = run()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
