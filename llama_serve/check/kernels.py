"""Each operation of the back-end interface, beside the reference back end's.

A back end keeps activations in a form of its own, so every input comes from its `embed`. All
inputs are exact in the dtype under test: what is left to differ is the operation's own rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import DRAW, AnyBackend, AttentionSpec, Norm
from llama_serve.check.compare import (
    Case,
    Schedule,
    count_blocks,
    make_steps,
    relative_error,
    rounds_activations,
    truth,
)
from llama_serve.check.drive import Forward, capture
from llama_serve.check.rig import Rig
from llama_serve.engine.startup.self_test import SAMPLINGS
from llama_serve.layers.rope import Rope
from llama_serve.quant.format import FORMATS, Weights, quantize

LIMITS = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 0.04}
INT8_INPUTS_LIMIT = 0.05
NUM_INPUTS = 509  # different rows that a step's tokens stand for

# By situation: a window, then a full and a quick schedule.
ATTENTION: dict[str, tuple[int | None, Schedule, Schedule]] = {
    "prefill": (None, [[300, 1, 16, 77]], [[70, 1]]),
    "decode": (None, [range(1, 200, 5), *[[1] * 40] * 3], [[63, 2], [1, 1], [1, 0]]),
    "mixed": (None, [[130, 31, 0, 64], [1, 200, 45, 5]], [[3, 2, 0], [1, 50, 2]]),
    "window": (37, [[300, 20], [90, 17], [1, 1]], [[70], [2]]),
    # Many short tiles make few splits, each of several rounds of keys, as in a full batch.
    "long": (None, [[2000, 9], [2100, 0], [1, 1], [4, 0], [48, 48], [1, 0]], [[140], [1]]),
}
HEADS = [(9, 3, 64), (4, 4, 96), (8, 2, 128), (4, 1, 256)]  # queries, KV heads, size
QUICK_HEADS = [(2, 1, 64), (1, 1, 256)]


def embed(rig: Rig) -> Iterator[Case]:
    """The table is a rank's slice, so some ids fall on either side of it."""

    def build(table: Weights, ops: AnyBackend) -> Forward:
        return partial(ops.embed, table=ops.matrix([table]), first_id=100)

    for name in ["dense", *FORMATS]:
        table = _weights(_random(rig, 300, rig.target.size(4096, 96)), name)
        yield _compare(rig, name, partial(build, table), [[40], [1]])


def rope_table(rig: Rig) -> Iterator[Case]:
    def build(head_dim: int, ops: AnyBackend) -> Forward:
        frequencies = ops.vector(Rope(dim=head_dim).frequencies())
        return lambda batch: ops.rope_table(batch, frequencies, 1.2)

    length = rig.target.size(2000, 20)
    for *_, size in rig.target.size(HEADS, QUICK_HEADS):
        yield _compare(rig, f"head size {size}", partial(build, size), [[length, 3]] * 4)


def linear(rig: Rig, formats: Sequence[str]) -> Iterator[Case]:
    """A matrix of several parts, one in each of `formats`: of a real shape, and of a ragged one."""

    def build(parts: list[Weights], bias: Tensor | None, ops: AnyBackend) -> Callable[..., Tensor]:
        return partial(ops.linear, matrix=ops.matrix(parts, bias))

    is_rounded = rounds_activations(rig.backend()) and set(formats) != {"dense"}
    # Only at 200 rows does a GPU's tall tile get several blocks of inputs, and so run its pipeline.
    real = *rig.target.size((4096, 2048), (256, 32)), False, rig.target.size((1, 200, 300), (1, 70))
    ragged = *rig.target.size((2080, 333), (96, 19)), True, (5, 40)
    for inputs, outputs, has_bias, heights in (real, ragged):
        parts = [_weights(_random(rig, outputs, inputs) / 32, name) for name in formats]
        bias = _random(rig, len(parts) * outputs) if has_bias else None
        x = _random(rig, NUM_INPUTS, inputs)
        for rows in heights:
            label = f"{rows} x {inputs} x {len(parts) * outputs}"
            case = _compare(rig, label, _fed(x, partial(build, parts, bias)), [[rows]])
            yield case._replace(limit=INT8_INPUTS_LIMIT) if is_rounded else case


def add_norm(rig: Rig) -> Iterator[Case]:
    def build(weight: Tensor, ops: AnyBackend) -> Callable[[Tensor], Tensor]:
        norm = Norm(ops.vector(weight), eps=4.0)  # large enough to show

        def thrice(x: Tensor) -> Tensor:
            """Each call's norm and sum go into the next, so that all of them count."""
            residual = None
            for _ in range(3):
                x, residual = ops.add_norm(x, residual, norm)
            return x

        return thrice

    for width in rig.target.size((576, 4096, 8192), (72,)):
        operation = partial(build, 1 + _random(rig, width) / 4)
        inputs = _random(rig, NUM_INPUTS, width)
        yield _compare(rig, f"width {width}", _fed(inputs, operation), [[33], [1]])


def act_and_mul(rig: Rig) -> Iterator[Case]:
    for width in rig.target.size((1001, 14_336), (150,)):
        inputs = _random(rig, NUM_INPUTS, 2 * width) * 4
        yield _compare(
            rig, f"width {width}", _fed(inputs, lambda ops: ops.act_and_mul), [[33], [1]]
        )


def attention(rig: Rig, situation: str) -> Iterator[Case]:
    window, full, quick = ATTENTION[situation]
    schedule = rig.target.size(full, quick)

    def build(heads: Sequence[int], qkv: Tensor, weights: Tensor, ops: AnyBackend) -> Forward:
        num_heads, num_kv_heads, size = heads
        query_norm, key_norm = (Norm(ops.vector(w), 1e-6) if size >= 128 else None for w in weights)
        spec = AttentionSpec(num_heads, num_kv_heads, size, window, query_norm, key_norm)
        cache = ops.cache(spec, count_blocks(schedule)).fill_(torch.nan)  # as unwritten pages may
        table, frequencies = ops.matrix([qkv]), ops.vector(Rope(dim=size).frequencies())

        def forward(batch: Any) -> Tensor:
            turns = ops.rope_table(batch, frequencies, 1.0)
            return ops.attention(batch, ops.embed(batch, table, 0), turns, cache, spec)

        return forward

    for heads in rig.target.size(HEADS, QUICK_HEADS):
        num_heads, num_kv_heads, size = heads
        qkv = _random(rig, NUM_INPUTS, (num_heads + 2 * num_kv_heads) * size)
        operation = partial(build, heads, qkv, 1 + _random(rig, 2, size) / 4)
        yield _compare(rig, f"head size {size}", operation, schedule)


def sample(rig: Rig) -> Iterator[Case]:
    """The same tokens must be drawn. The error is the share of rows where they are not."""
    ops = rig.backend()
    repeats, vocab_size = rig.target.size((2, 128_256), (1, 1000))
    batches = {
        "temperature {}, top_k {}, top_p {}, min_p {}".format(*s): [s] * 5 for s in SAMPLINGS
    }
    for label, settings in (batches | {"mixed": SAMPLINGS * 2}).items():
        batch = settings * repeats
        draws = np.array([(*s, row * 0x9E3779B9 % 2**32) for row, s in enumerate(batch)], DRAW)
        words = torch.from_numpy(draws.view(np.int32)).view(len(batch), -1)
        logits = torch.randn(len(batch), vocab_size) * 2
        logits[0] = logits[1, ::2] = -torch.inf  # every token banned, and half of them
        expected = truth().sample(logits.clone(), draws, words)
        found = ops.sample(logits.to(ops.device), draws, words.to(ops.device)).cpu()
        yield Case(label, (found != expected).float().mean().item(), 0)


def _compare(
    rig: Rig, label: str, build: Callable[[AnyBackend], Forward], schedule: Schedule
) -> Case:
    def outputs(ops: AnyBackend) -> Tensor:
        forward = build(ops)  # It owns the KV cache, so it must outlive the replays.
        run = capture(ops, forward, max(map(sum, schedule)))
        steps = make_steps(schedule, NUM_INPUTS)
        return torch.cat([run(step).to("cpu", torch.float32, copy=True) for step in steps])

    error = relative_error(outputs(rig.backend()), outputs(truth()))
    return Case(label, error, LIMITS[rig.target.dtype])


def _fed(
    inputs: Tensor, build: Callable[[AnyBackend], Callable[[Tensor], Tensor]]
) -> Callable[[AnyBackend], Forward]:
    """Give an operation the rows of `inputs` that a step's tokens name."""

    def build_forward(ops: AnyBackend) -> Forward:
        table, operation = ops.matrix([inputs]), build(ops)
        return lambda batch: operation(ops.embed(batch, table, 0))

    return build_forward


def _random(rig: Rig, *shape: int) -> Tensor:
    return torch.randn(shape).to(rig.target.dtype).float()


def _weights(values: Tensor, format_name: str) -> Weights:
    return values if format_name == "dense" else quantize(values, FORMATS[format_name])
