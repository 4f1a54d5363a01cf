"""One rank's KV cache: a tensor of blocks for each attention layer.

Layers with the same window form a cache group, and share one block table for each sequence.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.specs import AttentionSpec, LayerCache


def list_windows(specs: Iterable[AttentionSpec]) -> tuple[int | None, ...]:
    """Return the window of each cache group. Full attention's is None, and comes first."""
    return tuple(sorted({spec.window for spec in specs}, key=lambda window: window or 0))


class KvCache:
    def __init__(
        self, ops: AnyBackend, specs: Mapping[int, AttentionSpec], windows: tuple[int | None, ...]
    ) -> None:
        """`specs` are this rank's, by layer. `windows` are the whole model's `list_windows`."""
        self.windows = windows
        self.layers: dict[int, LayerCache] = {}
        self._ops = ops
        self._specs = specs

    def block_bytes(self) -> tuple[int, ...]:
        """The memory that one block of each group takes on this rank."""
        sizes = dict.fromkeys(self.windows, 0)
        for spec in self._specs.values():
            shape = self._ops.cache_shape(spec, 1)
            sizes[spec.window] += math.prod(shape) * self._ops.dtype.itemsize
        return tuple(sizes.values())

    def allocate(self, num_blocks: int | Sequence[int]) -> None:
        """Replace the tensors. `num_blocks` is the size of each group's pool, or of all pools."""
        self.layers.clear()
        for layer, spec in self._specs.items():
            group = self.windows.index(spec.window)
            size = num_blocks if isinstance(num_blocks, int) else num_blocks[group]
            self.layers[layer] = LayerCache(self._ops.cache(spec, size), group)
