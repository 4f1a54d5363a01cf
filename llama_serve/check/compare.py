"""What all comparisons share: the truth, their steps, and how an error is measured and judged."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.check.rig import Rig
from llama_serve.check.table import Result
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE, Step

Schedule = Sequence[Sequence[int]]  # for each step, how many tokens each sequence adds


class Case(NamedTuple):
    label: str
    error: float
    limit: float


def judge(cases: Callable[..., Iterable[Case]], arguments: Sequence[object], rig: Rig) -> Result:
    """Name each case that is over its limit, or else the one that comes nearest."""
    found = list(cases(rig, *arguments))
    failed = [case for case in found if not case.error <= case.limit]  # NaN fails too.
    shown = failed or sorted(found, key=lambda case: case.error)[-1:]
    detail = "; ".join(f"error {c.error:.2g}, limit {c.limit:.2g} ({c.label})" for c in shown)
    return Result("FAILED" if failed else "ok", detail)


def truth() -> AnyBackend:
    """On the processor, so that a faulty GPU cannot agree with itself."""
    return ReferenceBackend(Group(torch.device("cpu")), torch.float32)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The worst value's error, as a share of its own size plus its row's RMS."""
    assert found.shape == expected.shape, f"shape {found.shape}, not {expected.shape}"
    scale = expected.abs() + expected.square().mean(dim=1, keepdim=True).sqrt()
    return ((found - expected).abs() / scale.clamp(min=1e-20)).max().item()


def rounds_activations(ops: AnyBackend) -> bool:
    """Whether its quantized products take int8 inputs, which costs about 1% of their RMS."""
    return ops.name == "cpu" and ops.dtype != torch.float32


def count_blocks(schedule: Schedule) -> int:
    return sum(_table_lengths(schedule))


def make_steps(schedule: Schedule, vocab_size: int) -> Iterator[Step]:
    """Random tokens on scattered pages, the same on each call and in each process."""
    rng = random.Random(0)
    pages = rng.sample(range(count_blocks(schedule)), count_blocks(schedule))
    tables = [[pages.pop() for _ in range(length)] for length in _table_lengths(schedule)]
    lengths = [0] * len(tables)
    for counts in schedule:
        running = [index for index, count in enumerate(counts) if count]
        yield Step.of(
            [rng.choices(range(vocab_size), k=counts[index]) for index in running],
            [lengths[index] for index in running],
            [tables[index] for index in running],
            logit_rows=range(sum(counts)),
        )
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]


def _table_lengths(schedule: Schedule) -> list[int]:
    return [-(-sum(counts) // BLOCK_SIZE) for counts in zip(*schedule, strict=True)]
