"""Runs a test case on a back end and on `reference`, and measures how far the two differ."""

import random
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.backends.transfer import Upload
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import NUM_AXES, Step, count_blocks
from llama_serve.quant.format import FORMATS, Weights
from llama_serve.quant.rounding import quantize

Forward = Callable[[Any], Tensor]  # from a back end's Batch to activations
Schedule = Sequence[Sequence[int]]  # for each step, how many tokens each sequence adds

LIMITS = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 0.04}  # of `relative_error`
INT8_INPUTS_LIMIT = 0.05  # of a matmul that `rounds_activations`
NUM_INPUTS = 509  # how many different rows of input a step's tokens stand for


class Bench:
    """One back end, and random values that are the same on every bench with this `dtype`.

    The values are exact in `dtype`, so results differ only by an op's own rounding.
    """

    def __init__(self, ops: AnyBackend, dtype: torch.dtype) -> None:
        self.ops = ops
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, scale: float | Tensor = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.dtype).float()

    def inputs(self, rows: Tensor) -> Forward:
        """Embeds each token as one of NUM_INPUTS `rows`, in the back end's form of activations."""
        table = self.ops.matrix([rows])
        return lambda batch: self.ops.embed(batch, table, 0)

    def replay(self, forward: Forward, schedule: Schedule, num_rope_variants: int = 1) -> Tensor:
        run = capture(self.ops, forward, max(map(sum, schedule)))
        steps = make_steps(schedule, NUM_INPUTS, num_rope_variants)
        return torch.cat([to_host(run(step)) for step in steps])


@dataclass(frozen=True, kw_only=True)
class Case:
    """One use of an op. cases.py has a subclass for each op, and the table of their instances."""

    # Whether it has a real model's size, for `check` without --quick.
    is_large: bool = field(default=False, repr=False)
    graph_tokens: int = 0  # Steps of up to this many tokens must run as CUDA graphs, with padding.

    def run(self, bench: Bench) -> list[Tensor]:
        """The results to compare, each [rows, width], in fp32 on the host."""
        raise NotImplementedError

    def limit(self, ops: AnyBackend) -> float:
        return LIMITS[ops.dtype]

    def error(self, ops: AnyBackend) -> float:
        found, expected = (self.run(Bench(each, ops.dtype)) for each in (ops, truth()))
        return float(np.max([*map(relative_error, found, expected)]))  # It keeps a NaN.

    def __str__(self) -> str:
        return describe(self) or "the only case"


def describe(values: Any, hidden: Container[str] = ()) -> str:
    """Those of a dataclass's fields that differ from their defaults, in words."""
    pairs = (
        (f, getattr(values, f.name)) for f in fields(values) if f.repr and f.name not in hidden
    )
    shown = {f.name: v for f, v in pairs if isinstance(v, Tensor) or v != f.default}
    return ", ".join(
        ("no " if value is None or value is False else "")
        + name.replace("_", " ")
        + (f" {value}" if type(value) in (int, float, str) else "")
        for name, value in shown.items()
    )


def truth() -> AnyBackend:
    """`reference` in fp32 on the CPU, so that a faulty GPU cannot agree with itself."""
    return ReferenceBackend(Group(torch.device("cpu")), torch.float32)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The worst value's error, as a share of its own size plus its row's RMS.

    The RMS counts up to 1, so that a row's few huge values cannot excuse errors in the rest.
    """
    assert found.shape == expected.shape, f"shape {found.shape}, not {expected.shape}"
    rms = expected.square().mean(dim=1, keepdim=True).sqrt().clamp(1e-20, 1)
    return ((found - expected).abs() / (expected.abs() + rms)).max().item()


def rounds_activations(ops: AnyBackend) -> bool:
    """Whether the back end's quantized matmuls take int8 inputs, at a cost of 1% of their RMS."""
    return ops.name == "cpu" and ops.dtype != torch.float32


def stored_as(format_name: str, values: Tensor) -> Weights:
    if format_name == "act-order":  # Each matrix gets an order of its own.
        order = values[0].argsort(stable=True).int()
        ordered = quantize(values[:, order], FORMATS["UINT4 g128"])
        return replace(ordered, order=order, num_ordered_inputs=len(order))
    return values if format_name == "dense" else quantize(values, FORMATS[format_name])


def to_host(values: Tensor) -> Tensor:
    return values.to("cpu", torch.float32, copy=True)


def capture(ops: AnyBackend, forward: Forward, max_tokens: int) -> Callable[[Step], Tensor]:
    """Prepare `forward` to run on steps, with no model or Runner around it."""
    replay = ops.capture(forward, max_tokens)

    def run(step: Step) -> Tensor:
        upload = Upload()
        token_ids, layout = upload.add(step.token_ids), upload.add(ops.lay_out(step))
        upload.send(ops.device)
        return replay(step, upload[token_ids], upload[layout])[: len(step.token_ids)]

    return run


def make_tables(schedule: Schedule) -> list[list[int]]:
    """Each sequence's block table, scattered. Block 0 stays unused, as masked loads point to it."""
    count = count_cache_blocks(schedule)
    blocks = random.Random(0).sample(range(1, count), count - 1)
    lengths = map(sum, zip(*schedule, strict=True))
    return [[blocks.pop() for _ in range(count_blocks(length))] for length in lengths]


def count_cache_blocks(schedule: Schedule) -> int:
    return 1 + sum(count_blocks(sum(counts)) for counts in zip(*schedule, strict=True))


def make_steps(schedule: Schedule, vocab_size: int, num_rope_variants: int = 1) -> Iterator[Step]:
    """Steps of random tokens, the same on each call and in each process.

    Each token takes a random RoPE variant, except in every third step, which names none.
    """
    rng, tables = random.Random(0), make_tables(schedule)
    lengths = [0] * len(tables)
    for number, counts in enumerate(schedule, 1):
        running = [index for index, count in enumerate(counts) if count]
        step = Step.of(
            [rng.choices(range(vocab_size), k=counts[index]) for index in running],
            [lengths[index] for index in running],
            [tables[index] for index in running],
            logit_rows=range(sum(counts)),
        )
        if num_rope_variants > 1 and number % 3:
            variants = rng.choices(range(num_rope_variants), k=sum(counts))
            step = replace(step, rope_variants=np.array(variants, np.int32))
        yield step
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]


def add_images(step: Step, rows: Tensor | None = None) -> Step:
    """Give each sequence's tokens two images, if there is room, and random RoPE shifts.

    One image has all of the first two thirds but the first token, and the other the last quarter.
    Their rows are the first of `rows`. Without those, the step is as ranks other than 0 get it.
    """
    spans = [
        span
        for start, stop in pairwise(step.token_starts.tolist())
        for span in (
            range(start + 1, start + (stop - start) * 2 // 3),
            range(stop - (stop - start) // 4, stop),
        )
    ]
    tokens = np.array([token for span in spans for token in span], np.int32)
    shifts = np.random.default_rng(0).integers(-50, 50, len(step.positions) * NUM_AXES, np.int32)
    step = replace(step, rope_shifts=shifts)
    if not len(tokens):
        return step
    lookaheads = np.zeros_like(step.positions)
    lookaheads[tokens] = [span.stop - 1 - token for span in spans for token in span]
    step = replace(step, image_tokens=tokens, lookaheads=lookaheads)
    return step if rows is None else replace(step, image_rows=rows[: len(tokens)].numpy())
