"""What one rank keeps between steps: attention layers' KV blocks, and recurrent layers' states.

Layers with the same window form a cache group, and share one block table for each sequence. All
recurrent layers share one numbering of state slots.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.specs import AttentionSpec, LayerCache, LayerState, StateSpec
from llama_serve.parallel.state_plan import DRAFT_LOG_ROWS


def list_windows(specs: Iterable[AttentionSpec]) -> tuple[int | None, ...]:
    """Return the window of each cache group. Full attention's is None, and comes first."""
    return tuple(sorted({spec.window for spec in specs}, key=lambda window: window or 0))


def count_log_bytes(specs: Iterable[StateSpec]) -> int:
    """The memory that the draft log takes for these layers."""
    return torch.float32.itemsize * DRAFT_LOG_ROWS * sum(spec.log_width for spec in specs)


class ModelCache:
    def __init__(
        self,
        ops: AnyBackend,
        specs: Mapping[int, AttentionSpec],
        state_specs: Sequence[StateSpec],
        windows: tuple[int | None, ...],
        is_recurrent: bool,
        hidden_width: int = 0,  # of the hidden state that an MTP head keeps for each block
    ) -> None:
        """The specs are this rank's. `windows` and `is_recurrent` are true of the whole model."""
        self.windows = windows
        self.is_recurrent = is_recurrent
        self.state_specs = state_specs
        self.layers: dict[int, LayerCache] = {}
        self.states: dict[StateSpec, LayerState] = {}
        self._ops = ops
        self._specs = specs
        self._hidden_width = hidden_width

    def with_mtp(
        self, specs: Mapping[int, AttentionSpec], state_specs: Sequence[StateSpec], width: int
    ) -> "ModelCache":
        """The same cache with an MTP head's layer, and with its hidden states of this `width`."""
        specs, state_specs = {**self._specs, **specs}, [*self.state_specs, *state_specs]
        return ModelCache(self._ops, specs, state_specs, self.windows, self.is_recurrent, width)

    def block_bytes(self) -> tuple[int, ...]:
        """The memory that one block of each group takes on this rank."""
        ops, sizes = self._ops, dict.fromkeys(self.windows, 0)
        sizes[self.windows[0]] += self._hidden_width * ops.dtype.itemsize
        for spec in self._specs.values():
            num_values = math.prod(ops.cache_shape(spec, 1))
            sizes[spec.window] += spec.count_block_bytes(ops.dtype, ops.kv_dtype, num_values)
        return tuple(sizes.values())

    def slot_bytes(self) -> int:
        return torch.float32.itemsize * sum(map(self._ops.state_size, self.state_specs))

    def tensors(self) -> list[Tensor]:
        parts = chain(*self.layers.values(), *self.states.values())
        return [part for part in parts if isinstance(part, Tensor)]

    def list_pools(self, sizes: int | Sequence[int]) -> Sequence[int]:
        """Return the size of each group's pool, and then of the state pool if there is one."""
        num_pools = len(self.windows) + self.is_recurrent
        return [sizes] * num_pools if isinstance(sizes, int) else sizes

    def allocate(self, sizes: int | Sequence[int]) -> None:
        """Replace the tensors. `sizes` is as `list_pools` gives it, or one size for all pools."""
        self.layers.clear()
        self.states.clear()
        pools = self.list_pools(sizes)
        for layer, spec in self._specs.items():
            group = self.windows.index(spec.window)
            self.layers[layer] = self._ops.cache(spec, pools[group], group)
        for state_spec in self.state_specs:
            # A smaller pool is a profile run's, which has no drafts.
            num_log_rows = DRAFT_LOG_ROWS if pools[-1] > 1 else 1
            self.states[state_spec] = self._ops.state(state_spec, pools[-1], num_log_rows)
