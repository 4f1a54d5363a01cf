"""Works out what a start would allocate, with a start's own sizing functions and no weights.

It keeps a start's order: vision towers, each model's weights and draft model, MTP heads, caches.
It differs in three estimates of what a start measures: a GPU's activations, a tower's worker, and
the host memory of the server's own processes. On CPUs it adds the buffers that steps fill later.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import CacheCost, find_largest
from llama_serve.engine.startup import draft, memory, mtp, tower_memory
from llama_serve.engine.startup.backend import choose_backend
from llama_serve.engine.startup.cache_shares import CacheRequest, count_cache_bytes, divide
from llama_serve.engine.startup.capacity import (
    USEFUL_CONTEXT_TOKENS,
    Capacity,
    count_step_tokens,
    plan_capacity,
)
from llama_serve.engine.startup.footprint import Footprint, as_loaded, estimate_dtype, read_cost
from llama_serve.engine.startup.host_overhead import estimate_step_bytes
from llama_serve.engine.startup.memory import BEFORE_WARM_UP, GpuMemory, Room, spell_size
from llama_serve.engine.startup.shares import Choice, choose_shares, list_shards
from llama_serve.engine.startup.tower_memory import Need
from llama_serve.errors import FatalError, NoRoomError
from llama_serve.layers.cache import ModelCache
from llama_serve.layers.source import ONE_RANK, ModelSource, MtpSource
from llama_serve.parallel.group import HOST, Group
from llama_serve.parallel.sharding import Shard
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.weights.quantize_on_load import CHOICES

PROCESS_BYTES = 224 * 2**20  # of host memory, for a rank or the API server before any model


@dataclass(frozen=True)
class Candidate:
    """A model as it is stored, with all that a start would try to load beside it."""

    settings: Settings
    source: ModelSource
    head: MtpSource | None = None
    draft: ModelSource | None = None
    tower_weights: int = 0
    tokenizer_bytes: int = 0  # on rank 0, where that is a CPU rank


@dataclass(frozen=True)
class Machine:
    """The memory that is free before a server starts."""

    num_ranks: int
    host_bytes: int
    gpus: Sequence[GpuMemory] = ()  # one for each rank; none for models on the CPU

    def list_rooms(self, settings: Settings) -> list[Room]:
        if self.gpus:
            return [Room.on_gpu(settings, gpu, BEFORE_WARM_UP) for gpu in self.gpus]
        each = max(self.free.host, 0) // self.num_ranks
        return [Room(each, each)] * self.num_ranks

    @property
    def free(self) -> Need:
        """What the server's own processes leave."""
        host = self.host_bytes - (self.num_ranks + 1) * PROCESS_BYTES
        return Need(host, self.gpus[0].free if self.gpus else 0)

    def beside(self, worker: Need) -> "Machine":
        first = [replace(gpu, free=gpu.free - worker.gpu) for gpu in self.gpus[:1]]
        return Machine(self.num_ranks, self.host_bytes - worker.host, [*first, *self.gpus[1:]])


@dataclass(frozen=True)
class Forecast:
    """One model's shares, what each of its ranks holds, and its limits if it fits."""

    choice: Choice
    parts: dict[int, Footprint]  # by rank
    capacity: Capacity | None = None
    problem: str = ""
    notes: tuple[str, ...] = ()  # on its tower, draft model, head and context
    working_bytes: dict[int, int] = field(default_factory=dict)  # by rank, on CPUs

    @property
    def context(self) -> int:
        return self.capacity.max_seq_len if self.capacity else 0

    def count_kv_bytes(self, rank: int) -> int:
        return self.parts[rank].cost.count_bytes(self.capacity.pools) if self.capacity else 0

    def count_state_bytes(self, rank: int) -> int:
        states = self.parts[rank].cost.states
        return states.count_bytes(self.capacity.num_state_slots) if states and self.capacity else 0

    def count_total_bytes(self, rank: int) -> int:
        caches = self.count_kv_bytes(rank) + self.count_state_bytes(rank)
        return self.parts[rank].fixed + caches + self.working_bytes.get(rank, 0)


def forecast(
    models: Sequence[Candidate], machine: Machine, may_come: bool = False
) -> list[Forecast]:
    """Size models that load together on one kind of device. `may_come` is as in Neighbours."""
    loads = [_Load(model, bool(machine.gpus)) for model in models]
    for load in loads:
        machine = machine.beside(load.add_tower(loads, machine))
    machine = machine.beside(Need(sum(model.tokenizer_bytes for model in models)))
    rooms = machine.list_rooms(models[0].settings)
    for load in sorted(loads, key=lambda load: load.settings.tensor_split is None):
        load.add_weights(loads, rooms)
        load.add_draft(_count_left(loads, rooms))
    for load in loads:
        load.add_head(loads, rooms, may_come)
    return _size_caches(loads, rooms, may_come)


def list_cures(
    models: Sequence[Candidate], machine: Machine, may_come: bool = False
) -> Iterator[str]:
    """Yield each change of one flag that would make all the `models` fit, and what it gives."""

    def find_context(**changes: Any) -> int:
        changed = [
            replace(model, settings=msgspec.structs.replace(model.settings, **changes))
            for model in models
        ]
        return min(each.context for each in forecast(changed, machine, may_come))

    sources = [model.source for model in models]
    if context := find_context(max_seq_len=None, kv_cache_tokens=None):
        yield f"no --max_seq_len or --kv_cache_tokens, which gives a context of {context}"
    changes: list[tuple[str, object]] = [("kv_dtype", "int8"), ("max_batch_size", 1)]
    changes += [("quantize", choice) for choice in CHOICES]
    if machine.gpus and any(source.whole.expert_stacks for source in sources):
        num_layers = max(source.config.num_hidden_layers for source in sources)
        useful = min(USEFUL_CONTEXT_TOKENS, *(source.trained_seq_len for source in sources))
        wanted = min(model.settings.max_seq_len or useful for model in models)
        too_few = find_largest(num_layers - 1, lambda n: find_context(n_cpu_moe=n) < wanted)
        changes.append(("n_cpu_moe", too_few + 1))
    for flag, value in changes:
        if context := find_context(**{flag: value}):
            yield f"--{flag} {value}, which gives a context of {context}"


class _Load:
    """What one model holds so far. Each `add_` method stands for one phase of a start."""

    def __init__(self, model: Candidate, is_gpu: bool) -> None:
        self.settings, self.source = model.settings, as_loaded(model.settings, model.source)
        self.choice = Choice(())
        self.parts: dict[int, Footprint] = {}  # by rank
        self.draft_bytes = 0
        self.problem = ""
        self.notes: list[str] = []
        self.model, self._is_gpu = model, is_gpu

    def add_tower(self, loads: Sequence["_Load"], machine: Machine) -> Need:
        """Return what the tower's worker takes."""
        settings, num_weights = self.settings, self.model.tower_weights
        if not num_weights:
            return Need(0)
        is_on_gpu = self._is_gpu and settings.mmproj_device != "cpu"
        need = tower_memory.estimate_tower(num_weights, settings, self.source, is_on_gpu, is_on_gpu)
        if settings.mmproj_device == "auto" and (
            settings.mmproj_is_optional or not settings.mmproj
        ):
            rooms = machine.list_rooms(settings)
            decoders = [
                tower_memory.estimate_shards(
                    m.settings, m.source, m.model.draft, rooms, len(rooms), is_on_gpu
                )
                for m in loads
            ]
            try:
                tower_memory.require_fit([need, *decoders], machine.free, is_on_gpu)
            except NoRoomError as error:
                self.notes.append(f"text alone: {error}")
                return Need(0)
        size, where = (need.gpu, "the first GPU") if is_on_gpu else (need.host, "host memory")
        self.notes.append(f"its vision tower takes {spell_size(size)} of {where}")
        return need

    def add_weights(self, loads: Sequence["_Load"], rooms: Sequence[Room]) -> None:
        left = _count_left(loads, rooms)
        for load in loads:
            for rank, request in load.list_requests().items():
                left[rank] = left[rank].after(request.min_bytes)
        self.choice = choose_shares(self.settings, self.source, left, self.model.draft)
        self.parts = self._measure_shards(self.settings, self.source)

    def add_draft(self, left: Sequence[Room]) -> None:
        if not self.model.draft:
            return
        settings = draft.keep_experts(self.settings)
        source = as_loaded(settings, self.model.draft)
        own = self._measure(settings, source, ONE_RANK)
        free = left[0].most if self._is_gpu else sum(room.most for room in left) // len(left)
        room, block_bytes = free - own.weights, sum(own.cost.block_bytes)
        if part := self.parts.get(0):
            room -= draft.count_target_bytes(settings, part, self._is_gpu)
        if num_blocks := draft.size_cache(settings, source, room, block_bytes):
            self.draft_bytes = own.weights + num_blocks * block_bytes
            self.notes.append(
                f"its draft model takes {spell_size(self.draft_bytes)} more on rank 0, with a KV "
                f"cache of {num_blocks * BLOCK_SIZE} tokens"
            )
        elif settings.draft_model:
            self.problem = "rank 0 has no room for --draft_model"
        else:
            self.notes.append("without its draft model: rank 0 has no room for it")

    def add_head(self, loads: Sequence["_Load"], rooms: Sequence[Room], may_come: bool) -> None:
        if not self.model.head or self.draft_bytes:
            return
        contexts, without = (
            [each.context for each in _size_caches(loads, rooms, may_come)],
            self.parts,
        )
        if not all(contexts):
            return
        try:
            mtp.require_place_for_head(self.settings.pipeline, 0 in without)
            self.parts = self._measure_with(as_loaded(self.settings, self.model.head))
            sized = _size_caches(loads, rooms, may_come)
            mtp.require_contexts_kept([each.context for each in sized], contexts)
            self.notes.append("with its MTP head, which the rows include")
        except FatalError as error:
            self.parts = without
            self.notes.append(f"without its MTP head: {error}")

    def list_requests(self) -> dict[int, CacheRequest]:
        """Return what its caches can use, by rank."""
        settings, trained_seq_len = self.settings, self.source.trained_seq_len
        group = Group(torch.device("cuda") if self._is_gpu else HOST, num_stages=settings.pipeline)
        return {
            rank: CacheRequest.of(settings, trained_seq_len, part.cost, group)
            for rank, part in self.parts.items()
        }

    def count_working_bytes(self, max_batch_size: int) -> dict[int, int]:
        """Return each CPU rank's memory for its largest step and, on rank 0, for the tokenizer."""
        if self._is_gpu:
            return {}
        group = Group(HOST, num_stages=self.settings.pipeline)
        num_tokens = count_step_tokens(group, max_batch_size)
        return {
            rank: estimate_step_bytes(self.source, part.manifest, num_tokens)
            + (self.model.tokenizer_bytes if rank == 0 else 0)
            for rank, part in self.parts.items()
        }

    @cached_property
    def _host_ops(self) -> AnyBackend:
        return choose_backend(self.settings, Group(HOST), self.source)

    def _measure_with(self, head: MtpSource) -> dict[int, Footprint]:
        """Return the parts with a head's weights, its layer's KV and its hidden states."""
        hidden_bytes = head.width * estimate_dtype(self.settings, self.source).itemsize
        parts = {}
        for rank, own in self._measure_shards(draft.keep_experts(self.settings), head).items():
            part, (layer_bytes,) = self.parts[rank], own.cost.block_bytes
            block_bytes = (layer_bytes + hidden_bytes, *(0 for _ in part.cost.windows[1:]))
            cost = CacheCost.add_up([part.cost, replace(own.cost, block_bytes=block_bytes)])
            parts[rank] = replace(part, weights=part.weights + own.weights, cost=cost)
        return parts

    def _measure_shards(self, settings: Settings, source: ModelSource) -> dict[int, Footprint]:
        shards = list_shards(self.choice.shares, settings.pipeline)
        return {rank: self._measure(settings, source, shard) for rank, shard in shards.items()}

    def _measure(self, settings: Settings, source: ModelSource, shard: Shard) -> Footprint:
        if self._is_gpu:
            return Footprint.estimate(settings, source, shard, is_gpu=True)
        # The cpu back end pads heads to the width of this processor's vectors.
        ops = self._host_ops
        part = Footprint.of(settings, source, shard, ops.dtype, ops.quantized_input_unit, False)
        specs = {i: spec for i, spec in enumerate(part.manifest.cache_specs) if spec.writes_cache}
        windows, is_recurrent = part.cost.windows, bool(part.cost.states)
        cache = ModelCache(ops, specs, part.manifest.state_specs, windows, is_recurrent)
        return replace(part, cost=read_cost(cache))


def _count_left(loads: Sequence[_Load], rooms: Sequence[Room]) -> list[Room]:
    """Return what the weights and the draft models leave of each rank's room."""
    left = [rooms[0].after(sum(load.draft_bytes for load in loads)), *rooms[1:]]
    for load in loads:
        for rank, part in load.parts.items():
            left[rank] = left[rank].after(part.fixed)
    return left


def _size_caches(loads: Sequence[_Load], rooms: Sequence[Room], may_come: bool) -> list[Forecast]:
    requests, rooms = [load.list_requests() for load in loads], _count_left(loads, rooms)
    rooms = rooms if rooms[0].is_gpu else _divide_host_memory(rooms, requests)
    affordable: list[list[tuple[int, ...]]] = [[] for _ in loads]
    for rank, room in enumerate(rooms):
        if own := {index: each[rank] for index, each in enumerate(requests) if rank in each}:
            held = [*own.values()]
            sizes = divide(count_cache_bytes(held, room, may_come), held)
            for (index, request), size in zip(own.items(), sizes, strict=True):
                affordable[index].append(request.fit(size))
    return [
        _settle(load, next(iter(asked.values())), pools, rooms)
        for load, asked, pools in zip(loads, requests, affordable, strict=True)
    ]


def _divide_host_memory(
    rooms: Sequence[Room], requests: Sequence[dict[int, CacheRequest]]
) -> list[Room]:
    """Pool what the weights have left, and divide it as `memory.read_room` does."""
    free, divided = sum(room.most for room in rooms), []
    totals = [sum(request.max_bytes for request in each.values()) for each in requests]
    for rank in range(len(rooms)):
        needs = [each[rank].max_bytes if rank in each else 0 for each in requests]
        size = int(free * memory.find_host_fraction(needs, totals))
        divided.append(Room(size, size))
    return divided


def _settle(
    load: _Load,
    request: CacheRequest,
    affordable: Sequence[tuple[int, ...]],  # on each of the model's ranks
    rooms: Sequence[Room],
) -> Forecast:
    sized = Forecast(load.choice, load.parts, problem=load.problem, notes=tuple(load.notes))
    fullest = min(sized.parts, key=lambda rank: rooms[rank].most)
    if (lack := -rooms[fullest].most) > 0:
        return replace(sized, problem=f"rank {fullest} lacks {spell_size(lack)} for the weights")
    if sized.problem:
        return sized
    pools = tuple(map(min, zip(*affordable, strict=True)))
    try:
        capacity = plan_capacity(
            request.settings, request.trained_seq_len, pools, request.cost.windows
        )
    except FatalError as error:  # `list_cures` has better advice than the error's own.
        return replace(sized, problem=str(error).partition("; ")[0])
    if capacity.max_seq_len > request.trained_seq_len:
        note = f"--max_seq_len is beyond the model's {request.trained_seq_len} tokens"
        sized = replace(sized, notes=(*sized.notes, note))
    working_bytes = load.count_working_bytes(capacity.max_batch_size)
    return replace(sized, capacity=capacity, working_bytes=working_bytes)
