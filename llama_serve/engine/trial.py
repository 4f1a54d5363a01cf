"""Compares a tuned back end with `reference` on small random inputs, on this rank alone."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import DRAW, AnyBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.engine.runner import Runner
from llama_serve.errors import FatalError
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.step import Step
from llama_serve.quantized import UNIT
from llama_serve.weights.checkpoint import Checkpoint
from llama_serve.weights.config import ModelConfig
from llama_serve.weights.quantizing import QuantizingCheckpoint
from llama_serve.weights.synthetic import RandomCheckpoint

# For logits near 1, on a model that only a wrong kernel could move by much more.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
QUANTIZED_TOLERANCE = 0.4  # Below float32, a product may round its activations to 8 bits.

# temperature, top_k, top_p, min_p: greedy, unfiltered, each filter, and all of them
SAMPLINGS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (4, 3, 1, 0),
    (2, 0, 0.1, 0),
    (4, 0, 1, 0.8),
    (0.8, 40, 0.95, 0.05),
]


def compare_with_reference(ops: AnyBackend, like: Checkpoint) -> None:
    """Try what serving `like` takes: its kind of attention, its weights' formats, and sampling."""
    reference = ReferenceBackend(ops.group, torch.float32)
    for format in [None, *like.list_formats()]:
        checkpoint: Checkpoint = RandomCheckpoint(_shrink(like.config, format), ops.dtype)
        if format:
            checkpoint = QuantizingCheckpoint(checkpoint, (format, format))
        ours, expected = (_logits(Decoder(checkpoint, backend)) for backend in (ops, reference))
        error = (ours - expected).abs().max().item()
        is_rounded = format and ops.dtype != torch.float32
        if not error <= (QUANTIZED_TOLERANCE if is_rounded else TOLERANCES[ops.dtype]):
            raise FatalError(
                f"on {format or 'dense'} weights its logits differ from the reference back end's "
                f"by {error:.3g}"
            )
    if _samples(ops) != _samples(reference):
        raise FatalError("its sampled tokens differ from the reference back end's")


def _shrink(config: ModelConfig, format: str | None) -> ModelConfig:
    return dataclasses.replace(
        config,
        vocab_size=100,
        hidden_size=3 * UNIT if format else 72,
        ffn_size=5 * UNIT if format else 100,
        num_layers=2,
        num_heads=2 * config.num_heads // config.num_kv_heads,
        num_kv_heads=2,
        windows=(None, 24),
    )


def _logits(model: Decoder) -> Tensor:
    runner = Runner(model, num_blocks=4, max_tokens=64)
    tables = [[2, 0, 3], [1]]
    prefill = Step.of([range(40), range(50, 55)], [0, 0], tables, logit_rows=range(45))
    decode = Step.of([[7], [8]], [40, 5], tables, logit_rows=range(2))
    return torch.cat([*runner.logits(prefill), *runner.logits(decode)])


def _samples(ops: AnyBackend) -> list[int]:
    draws = np.array([(*sampling, key) for key, sampling in enumerate(SAMPLINGS)], DRAW)
    uploaded = torch.from_numpy(draws.view(np.int32)).view(len(draws), -1).to(ops.device)
    logits = torch.randn(len(draws), 1001, generator=torch.Generator().manual_seed(0))
    return ops.sample(logits.to(ops.device), draws, uploaded).tolist()
