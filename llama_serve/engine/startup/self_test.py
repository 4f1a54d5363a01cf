"""Compares a tuned back end with `reference` on small random inputs, on this rank alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import DRAW, AnyBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.engine.runner import Runner
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.step import BLOCK_SIZE, Step
from llama_serve.quant.format import UNIT

# For logits near 1, on a model that only a wrong kernel could move by much more.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
QUANTIZED_TOLERANCE = 0.4  # Below float32, a product may round its activations to 8 bits.

VOCAB_SIZE = 100
# Steps of these sizes reach every kind of tile and product, and attend over many rounds of keys.
CHUNKS = (300, 60, 1)
INTERPRETED_CHUNKS = (50, 1)  # Triton's interpreter is slow, and compiles nothing that could fail.

# temperature, top_k, top_p, min_p: greedy, unfiltered, each filter, and all of them
SAMPLINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (4, 3, 1, 0),
    (2, 0, 0.1, 0),
    (4, 0, 1, 0.8),
    (0.8, 40, 0.95, 0.05),
]


def compare_with_reference(ops: AnyBackend, like: ModelSource) -> None:
    """Try what serving `like` takes: its kind of attention, its weights' formats, and sampling."""
    reference = ReferenceBackend(ops.group, torch.float32)
    chunks = CHUNKS if ops.name == ops.device.type else INTERPRETED_CHUNKS
    for format in [None, *like.list_formats()]:
        sizes = (3 * UNIT, 5 * UNIT) if format else (72, 100)
        source = ModelSource.random(like.family, like.config.shrink(VOCAB_SIZE, *sizes), ops.dtype)
        if format:
            source = source.quantized((format, format))
        ours, expected = (_logits(Decoder(source, b), chunks) for b in (ops, reference))
        error = (ours - expected).abs().max().item()
        is_rounded = format and ops.dtype != torch.float32
        if not error <= (QUANTIZED_TOLERANCE if is_rounded else TOLERANCES[ops.dtype]):
            raise FatalError(
                f"on {format or 'dense'} weights its logits differ from the reference back end's "
                f"by {error:.3g}"
            )
    if _samples(ops) != _samples(reference):
        raise FatalError("its sampled tokens differ from the reference back end's")


def _logits(model: Decoder, chunks: Sequence[int]) -> Tensor:
    """A prompt in chunks, beside a short one, over pages out of order."""
    num_pages = sum(chunks) // BLOCK_SIZE + 1
    runner = Runner(model, num_pages + 1, max_tokens=max(chunks) + 1)
    tables = [range(num_pages, 0, -1), [0]]
    logits: list[Tensor] = []
    for index, count in enumerate(chunks):
        start = sum(chunks[:index])
        ids = [position % VOCAB_SIZE for position in range(start, start + count)]
        logits += runner.logits(Step.of([ids, [7]], [start, index], tables, range(count + 1)[-16:]))
    return torch.cat(logits)


def _samples(ops: AnyBackend) -> list[int]:
    draws = np.array([(*sampling, key) for key, sampling in enumerate(SAMPLINGS)], DRAW)
    uploaded = torch.from_numpy(draws.view(np.int32)).view(len(draws), -1).to(ops.device)
    logits = torch.randn(len(draws), 1001, generator=torch.Generator().manual_seed(0))
    return ops.sample(logits.to(ops.device), draws, uploaded).tolist()
