"""Layers ask for one matrix at a time, and files may hold many in one tensor. This finds them."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

ALL = slice(None)
_MEMBER = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_HEAD = re.compile(r"(.+_proj)\.(\d+)\.weight")


class View(NamedTuple):
    """A matrix or bias within a stored tensor: `tensor[member]`, transposed or not, then sliced."""

    stored: str
    member: int | None = None  # of a stack, such as an expert
    is_transposed: bool = False
    rows: slice = ALL
    columns: slice = ALL

    def spans_in(self, shape: Sequence[int]) -> list[range] | None:
        """Its rows, and its columns if any. None if a tensor of this shape cannot hold it."""
        if self.member is not None:
            if not shape or self.member >= shape[0]:
                return None
            shape = shape[1:]
        if len(shape) not in ((2,) if self.is_transposed else (1, 2)):
            return None
        sizes = shape[::-1] if self.is_transposed else shape
        parts = self.rows, self.columns
        return [range(size)[part] for size, part in zip(sizes, parts, strict=False)]


def parse_expert(name: str) -> tuple[str, int, str, str] | None:
    """Split an expert's tensor's name: ("....experts", 3, "gate", "weight")."""
    if match := _MEMBER.fullmatch(name):
        return match[1], int(match[2]), match[3], match[4]
    return None


def list_stacks(name: str, shape_of: Callable[[str], Sequence[int] | None]) -> Iterator[View]:
    """Yield the usual places of an expert's or a head's tensor in a stack of all of them."""
    if expert := parse_expert(name):
        module, number, projection, suffix = expert
        yield View(f"{module}.{projection}_proj.{suffix}", number)
        fused = f"{module}.gate_up_proj.{suffix}"  # Each expert has its gate's rows, then its up's.
        if projection != "down" and len(shape := shape_of(fused) or ()) > 1:
            half = shape[1] // 2
            yield View(
                fused, number, rows=slice(half) if projection == "gate" else slice(half, None)
            )
    elif match := _HEAD.fullmatch(name):
        yield View(f"{match[1]}.weight", int(match[2]))
