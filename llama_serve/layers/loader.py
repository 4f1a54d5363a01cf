"""How a layer asks for its weights: by name and whole shape. It gets this rank's slice.

The same requests either load a checkpoint into a back end (`CheckpointStore`), or are only written
down (manifest.py). So a layer's constructor is the one statement of its tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend, Table
from llama_serve.backends.specs import (
    Activation,
    ExpertMlps,
    Norm,
    Router,
    Routing,
    Stack,
    StateSpec,
)
from llama_serve.layers.rope import Rope
from llama_serve.parallel.sharding import Shard
from llama_serve.quant.format import Weights, join_columns
from llama_serve.quant.ngram_table import TableShape
from llama_serve.weights.checkpoint import Checkpoint, Shape

Matrix = Any  # in a back end's own form: only for passing to its ops
Spec = TypeVar("Spec", bound=StateSpec)


class Split(NamedTuple):
    """This rank's `span` of a dimension of size `total`."""

    span: range
    total: int


class Place(NamedTuple):
    """A run of the outputs of a projection."""

    module: str
    num_outputs: int
    rows: range


class TensorSlice(NamedTuple):
    name: str
    shape: Shape  # of the whole tensor
    rows: range
    columns: range | None = None  # None for all of them
    num_tiles: int = 1  # `columns` are those of each of so many equal parts of the width

    @property
    def column_runs(self) -> list[range]:
        width = self.shape[1]
        columns, stride = self.columns or range(width), width // self.num_tiles
        if len(columns) == stride:
            return [range(width)]
        return [range(at + columns.start, at + columns.stop) for at in range(0, width, stride)]


class Frequencies(NamedTuple):
    """A Rope, as a back end's `rope_table` takes it."""

    rope: Rope
    values: Tensor
    axes: Tensor | None = None


class Store(Protocol):
    """Where a Loader's requests go."""

    def matrix(self, parts: Sequence[TensorSlice], biases: Sequence[TensorSlice]) -> Matrix:
        """`parts` stacked along their outputs, with `biases` likewise if there are any."""

    def vector(self, parts: Sequence[TensorSlice], scale: float = 1, offset: float = 0) -> Tensor:
        """Small tensors end to end, in fp32: (values + offset) * scale."""

    def ones(self, width: int) -> Tensor: ...

    def constant(self, values: Tensor) -> Tensor: ...

    def keep_unrounded(self, name: str) -> None:
        """Note that --quantize must leave this matrix alone."""

    def state(self, spec: StateSpec) -> None:
        """Note that a layer needs state slots."""

    def ngram_table(self, module: str, shape: TableShape) -> Table: ...

    def skip(self, prefix: str) -> None:
        """Note that a file may have tensors of this prefix, which are of no use."""

    def stack(
        self, experts: Sequence[Sequence[TensorSlice]], top_k: int, layer: int | None = None
    ) -> Stack:
        """A matrix of these parts for each expert. A token goes through `top_k` of them.

        Given its `layer`, the stack may be kept in host memory.
        """

    def router_weight(self, routing: Routing, weight: TensorSlice) -> Tensor: ...

    def frequencies(self, rope: Rope) -> Frequencies: ...


@dataclass(frozen=True)
class Loader:
    """Names are relative to a module. `load / "mlp"` is the Loader of that submodule."""

    store: Store
    shard: Shard
    norm_eps: float
    has_bias: Callable[[str, bool], bool]  # as Checkpoint.has_bias
    adjust_rope: Callable[[Rope], Rope]  # as ModelSource.adjust_rope
    layer: int = 0  # The ranks take turns at the larger shares, layer by layer.
    prefix: str = ""
    norm_offset: float = 0.0

    def __truediv__(self, module: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def for_layer(self, layer: int) -> "Loader":
        return replace(self, layer=layer) / f"model.layers.{layer}"

    @property
    def root(self) -> "Loader":
        return replace(self, prefix="")

    @property
    def zero_centred(self) -> "Loader":
        """The same, for norms that multiply by 1 + weight."""
        return replace(self, norm_offset=1.0)

    @property
    def one_centred(self) -> "Loader":
        return replace(self, norm_offset=0.0)

    def frequencies(self, rope: Rope) -> Frequencies:
        return self.store.frequencies(self.adjust_rope(rope))

    def keep_unrounded(self, *modules: str) -> None:
        """Keep --quantize from these projections, which are small and steer the rest."""
        for module in modules:
            self.store.keep_unrounded(f"{self.prefix}{module}.weight")

    def constant(self, values: Tensor) -> Tensor:
        """A small fp32 tensor that is in no file."""
        return self.store.constant(values)

    def state(self, spec: Spec) -> Spec:
        """Give `spec` a state in each of a model's state slots, and return it."""
        self.store.state(spec)
        return spec

    def ngram_table(self, module: str, shape: TableShape) -> Table:
        return self.store.ngram_table(self.prefix + module, shape)

    def skip(self, *modules: str) -> None:
        """Allow a file to have these modules, which the model has no use for."""
        for module in modules:
            self.store.skip(f"{self.prefix}{module}.")

    def vector(self, name: str, size: int, *spans: range, scale: float = 1) -> Tensor:
        """A small tensor in fp32, or this rank's `spans` of it."""
        parts = [TensorSlice(self.prefix + name, (size,), span) for span in spans or [range(size)]]
        return self.store.vector(parts, scale)

    def filters(self, name: str, channels: int, num_taps: int, runs: Sequence[range]) -> Tensor:
        """Some channels of a depthwise convolution, in fp32: [taps, channels]."""
        name, shape = f"{self.prefix}{name}.weight", (channels, 1, num_taps)
        values = self.store.vector([TensorSlice(name, shape, run) for run in runs])
        return values.view(-1, num_taps).T.contiguous()

    def norm(self, name: str | None, width: int, scale: float = 1.0) -> Norm:
        """An RMS norm, of which every rank holds a copy. `scale` is folded into its weights.

        Without a name, it has no weights.
        """
        if name is None:
            return Norm(self.store.ones(width), self.norm_eps)
        weight = TensorSlice(f"{self.prefix}{name}.weight", (width,), range(width))
        return Norm(self.store.vector([weight], scale, self.norm_offset), self.norm_eps)

    def replicated(self, name: str, inputs: int, outputs: int, bias: bool = False) -> Matrix:
        """A projection that every rank computes whole."""
        return self.column_parallel(name, inputs, [Split(range(outputs), outputs)], bias)

    def part(
        self, name: str, shape: Shape, rows: Sequence[range], columns: range | None = None
    ) -> Matrix:
        """Some runs of a matrix's rows, stacked."""
        name = f"{self.prefix}{name}.weight"
        return self.store.matrix([TensorSlice(name, shape, run, columns) for run in rows], [])

    def by_head(self, name: str, heads: range, inputs: int, outputs: int) -> Stack:
        """A matrix `name.N` for each of this rank's heads. A reader finds them in a stack too."""
        names = [f"{self.prefix}{name}.{head}.weight" for head in heads]
        parts = [[TensorSlice(each, (outputs, inputs), range(outputs))] for each in names]
        return self.store.stack(parts, top_k=len(heads))

    def column_parallel(
        self, names: str | Sequence[str], inputs: int, outputs: Sequence[Split], bias: bool = False
    ) -> Matrix:
        """Projections of which each rank computes some outputs, merged into one matmul.

        `names` has a module for each of `outputs`, or is one fused module that stacks them all.
        """
        if isinstance(names, str):
            total, start, places = sum(split.total for split in outputs), 0, []
            for span, size in outputs:
                places.append(Place(names, total, range(start + span.start, start + span.stop)))
                start += size
        else:
            places = [Place(n, size, span) for n, (span, size) in zip(names, outputs, strict=True)]
        return self.stacked(inputs, places, bias)

    def stacked(self, inputs: int, places: Sequence[Place], bias: bool = False) -> Matrix:
        """Any runs of outputs of projections that have one input, merged into one matmul."""
        parts, biases = [], []
        for name, size, rows in places:
            parts.append(TensorSlice(f"{self.prefix}{name}.weight", (size, inputs), rows))
            biases.append(TensorSlice(f"{self.prefix}{name}.bias", (size,), rows))
        is_biased = any(self.has_bias(self.prefix + name, bias) for name, *_ in places)
        return self.store.matrix(parts, biases if is_biased else [])

    def row_parallel(
        self, name: str, inputs: Split, outputs: int, bias: bool = False, num_tiles: int = 1
    ) -> Matrix:
        """A projection of which each rank takes some inputs. The ranks' results must be summed.

        The inputs may come in several tiles, each of which is split alike.
        """
        module, rows, shape = (
            self.prefix + name,
            range(outputs),
            (outputs, num_tiles * inputs.total),
        )
        part = TensorSlice(f"{module}.weight", shape, rows, inputs.span, num_tiles)
        adds_bias = self.has_bias(module, bias) and self.shard.rank == 0  # once in the sum
        biases = [TensorSlice(f"{module}.bias", (outputs,), rows)] if adds_bias else []
        return self.store.matrix([part], biases)

    def router(self, name: str, inputs: int, routing: Routing) -> Router:
        """A router of experts. Every rank holds a copy in fp32, so all make the same choice."""
        load, count = self / name, routing.num_experts
        weight = TensorSlice(f"{load.prefix}weight", (count, inputs), range(count))
        wanted = {
            "e_score_correction_bias": routing.has_bias,
            "bias": routing.has_logit_bias,
            "per_expert_scale": routing.has_expert_scales,
        }
        extras = (load.vector(extra, count) if has else None for extra, has in wanted.items())
        return Router(routing, self.store.router_weight(routing, weight), *extras)

    def experts(
        self, width: int, units: Split, routing: Routing, activation: Activation, bias: bool
    ) -> ExpertMlps:
        """The gate and up projections of all experts, column parallel, and the down, row parallel.

        They are named one by one, as `N.gate_proj`. A reader finds them in a stack too.
        """
        (span, size), store = units, self.store
        stack = partial(store.stack, top_k=routing.top_k, layer=self.layer)

        def slices(suffix: str, names: str, *place: Any) -> list[list[TensorSlice]]:
            return [
                [TensorSlice(f"{self.prefix}{e}.{n}_proj.{suffix}", *place) for n in names.split()]
                for e in range(routing.num_experts)
            ]

        gate_up = stack(slices("weight", "gate up", (size, width), span))
        down = stack(slices("weight", "down", (width, size), range(width), span))
        if not bias:
            return ExpertMlps(gate_up, down, activation)
        gate_up_bias = store.vector([*chain(*slices("bias", "gate up", (size,), span))])
        down_bias = None
        if self.shard.rank == 0:  # once in the sum
            down_bias = store.vector([*chain(*slices("bias", "down", (width,), range(width)))])
        return ExpertMlps(gate_up, down, activation, gate_up_bias, down_bias)


class CheckpointStore:
    """Carries slices from a checkpoint into a back end's own form."""

    def __init__(self, checkpoint: Checkpoint, ops: AnyBackend, num_host_layers: int = 0) -> None:
        """The experts of the first `num_host_layers` layers stay in host memory."""
        self._num_host_layers = num_host_layers
        self._checkpoint = checkpoint
        self._ops = ops
        self._frequencies: dict[Rope, Frequencies] = {}
        self.state_specs: list[StateSpec] = []

    def matrix(self, parts: Sequence[TensorSlice], biases: Sequence[TensorSlice]) -> Matrix:
        bias = torch.cat([*map(self._read_vector, biases)]) if biases else None
        return self._ops.matrix([*map(self._read, parts)], bias)

    def vector(self, parts: Sequence[TensorSlice], scale: float = 1, offset: float = 0) -> Tensor:
        values = torch.cat([*map(self._read_vector, parts)]).float()
        return self._ops.vector((values + offset) * scale)

    def ones(self, width: int) -> Tensor:
        return self._ops.vector(torch.ones(width))

    def constant(self, values: Tensor) -> Tensor:
        return self._ops.vector(values)

    def keep_unrounded(self, name: str) -> None:
        pass

    def state(self, spec: StateSpec) -> None:
        self.state_specs.append(spec)

    def ngram_table(self, module: str, shape: TableShape) -> Table:
        return self._ops.ngram_table(self._checkpoint.ngram_table(module, shape))

    def skip(self, prefix: str) -> None:
        pass

    def stack(
        self, experts: Sequence[Sequence[TensorSlice]], top_k: int, layer: int | None = None
    ) -> Stack:
        is_on_host = layer is not None and layer < self._num_host_layers
        keep = self._ops.host_stack if is_on_host else self._ops.stack
        return keep(lambda expert: [*map(self._read, experts[expert])], len(experts))

    def router_weight(self, routing: Routing, weight: TensorSlice) -> Tensor:
        stored = self._checkpoint.read(weight.name)
        return self._ops.vector(stored if isinstance(stored, Tensor) else stored.dequantize())

    def frequencies(self, rope: Rope) -> Frequencies:
        """Layers with equal RoPE get the same object, and so share one table in each step."""
        if rope not in self._frequencies:
            axes = rope.axes().to(self._ops.device) if rope.sections else None
            self._frequencies[rope] = Frequencies(rope, self._ops.vector(rope.frequencies()), axes)
        return self._frequencies[rope]

    def _read(self, part: TensorSlice) -> Weights:
        checkpoint = self._checkpoint
        if part.num_tiles > 1:
            runs = (part._replace(columns=run, num_tiles=1) for run in part.column_runs)
            return join_columns([*map(self._read, runs)])
        return checkpoint.read(part.name, part.rows, part.columns)

    def _read_vector(self, part: TensorSlice) -> Tensor:
        """Files differ in whether they keep dimensions of size 1, so the tensor is read whole."""
        stored = self._checkpoint.read(part.name)
        values = stored if isinstance(stored, Tensor) else stored.dequantize()
        return values.reshape(part.shape)[part.rows.start : part.rows.stop].flatten()
