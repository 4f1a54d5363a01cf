"""Layers ask for experts one by one, and many files stack them. This finds one in a stack."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from llama_serve.weights.checkpoint import Shape

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Stacked(NamedTuple):
    """A place for one expert's matrix in a tensor of [experts, outputs, inputs]."""

    module: str  # the stack's name, without any ".weight"
    expert: int
    part: int = 0  # of each expert's outputs. A fused stack has the gate's, and then the up's.
    num_parts: int = 1

    def rows_in(self, shape: Shape) -> range | None:
        """Its rows among its expert's, or None if a tensor of this shape cannot hold it."""
        if len(shape) != 3 or self.expert >= shape[0] or shape[1] % self.num_parts:
            return None
        count = shape[1] // self.num_parts
        return range(self.part * count, (self.part + 1) * count)


def list_stacks(name: str) -> Iterator[Stacked]:
    """Yield the places where a file may have stacked this tensor, if it is an expert's."""
    if match := _EXPERT.fullmatch(name):
        experts, expert, projection = match[1], int(match[2]), match[3]
        yield Stacked(f"{experts}.{projection}_proj", expert)
        if projection != "down":
            yield Stacked(f"{experts}.gate_up_proj", expert, int(projection == "up"), 2)
