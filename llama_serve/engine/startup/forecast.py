"""Works out what a start would allocate, with a start's own sizing functions and no weights.

It differs from a start in two estimates: a GPU's activations, which a start measures, and the host
memory of the server's own processes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch

from llama_serve.backends.packed import BLOCK
from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import find_largest
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.backend import choose_backend
from llama_serve.engine.startup.cache_shares import CacheRequest, count_cache_bytes, divide
from llama_serve.engine.startup.memory import Capacity, Footprint, Room, spell_size
from llama_serve.engine.startup.shares import Choice, choose_shares, list_shards
from llama_serve.errors import FatalError
from llama_serve.layers.cache import ModelCache
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.group import HOST, Group
from llama_serve.weights.quantize_on_load import CHOICES

PROCESS_BYTES = 224 * 2**20  # of host memory, for a rank or the API server before any model

Models = Sequence[tuple[Settings, ModelSource]]


@dataclass(frozen=True)
class Forecast:
    """One model's shares, what each of its ranks holds, and its limits if it fits."""

    choice: Choice
    parts: dict[int, Footprint]  # by rank
    capacity: Capacity | None = None
    problem: str = ""

    def count_kv_bytes(self, rank: int) -> int:
        return self.parts[rank].cost.count_bytes(self.capacity.pools) if self.capacity else 0

    def count_state_bytes(self, rank: int) -> int:
        states = self.parts[rank].cost.states
        return states.count_bytes(self.capacity.num_state_slots) if states and self.capacity else 0


def estimate_host_rooms(available_bytes: int, num_ranks: int) -> list[Room]:
    """Return the rooms of the ranks of a server that has yet to start, on a CPU."""
    each = max(available_bytes - (num_ranks + 1) * PROCESS_BYTES, 0) // num_ranks
    return [Room(each, each)] * num_ranks


def forecast(models: Models, rooms: Sequence[Room], may_come: bool = False) -> list[Forecast]:
    """Size models that load together on one kind of device. `may_come` is as in Neighbours."""
    is_gpu, forecasts = rooms[0].is_gpu, []
    for settings, source in models:
        if settings.quantize:
            source = source.quantized(CHOICES[settings.quantize])
        choice = choose_shares(settings, source, rooms)
        parts = _measure(settings, source, choice, is_gpu)
        rooms = [room.after(parts[r].fixed) if r in parts else room for r, room in enumerate(rooms)]
        forecasts.append(Forecast(choice, parts))

    group = Group(torch.device("cuda") if is_gpu else HOST, num_stages=models[0][0].pipeline)
    requests = [  # by model, and then by rank
        {
            rank: CacheRequest.of(settings, source.trained_seq_len, part.cost, group)
            for rank, part in each.parts.items()
        }
        for (settings, source), each in zip(models, forecasts, strict=True)
    ]
    rooms = rooms if is_gpu else _divide_host_memory(rooms, requests)
    affordable: list[list[tuple[int, ...]]] = [[] for _ in models]
    for rank, room in enumerate(rooms):
        if own := {index: each[rank] for index, each in enumerate(requests) if rank in each}:
            held = [*own.values()]
            sizes = divide(count_cache_bytes(held, room, may_come), held)
            for (index, request), size in zip(own.items(), sizes, strict=True):
                affordable[index].append(request.fit(size))
    return [
        _settle(each, next(iter(asked.values())), pools, rooms)
        for each, asked, pools in zip(forecasts, requests, affordable, strict=True)
    ]


def list_cures(models: Models, rooms: Sequence[Room], may_come: bool = False) -> Iterator[str]:
    """Yield each change of one flag that would make all the `models` fit, and what it gives."""

    def find_context(**changes: Any) -> int:
        changed = [(msgspec.structs.replace(own, **changes), source) for own, source in models]
        outcomes = forecast(changed, rooms, may_come)
        return min(each.capacity.max_seq_len if each.capacity else 0 for each in outcomes)

    if context := find_context(max_seq_len=None, kv_cache_tokens=None):
        yield f"no --max_seq_len or --kv_cache_tokens, which gives a context of {context}"
    changes: list[tuple[str, object]] = [("kv_dtype", "int8"), ("max_batch_size", 1)]
    changes += [("quantize", choice) for choice in CHOICES]
    if rooms[0].is_gpu and any(source.whole.expert_stacks for _, source in models):
        num_layers = max(source.config.num_hidden_layers for _, source in models)
        useful = min(memory.USEFUL_CONTEXT_TOKENS, *(s.trained_seq_len for _, s in models))
        wanted = min(settings.max_seq_len or useful for settings, _ in models)
        too_few = find_largest(num_layers - 1, lambda n: find_context(n_cpu_moe=n) < wanted)
        changes.append(("n_cpu_moe", too_few + 1))
    for flag, value in changes:
        if context := find_context(**{flag: value}):
            yield f"--{flag} {value}, which gives a context of {context}"


def _measure(
    settings: Settings, source: ModelSource, choice: Choice, is_gpu: bool
) -> dict[int, Footprint]:
    shards = list_shards(choice.shares, settings.pipeline).items()
    if is_gpu:
        dtype = memory.estimate_dtype(settings, source)
        return {r: Footprint.of(settings, source, s, dtype, BLOCK, is_gpu) for r, s in shards}
    # The cpu back end pads heads to the width of this processor's vectors.
    ops, parts = choose_backend(settings, Group(HOST), source), {}
    for rank, shard in shards:
        part = Footprint.of(settings, source, shard, ops.dtype, ops.quantized_input_unit, is_gpu)
        specs = {i: spec for i, spec in enumerate(part.manifest.cache_specs) if spec.writes_cache}
        windows, is_recurrent = part.cost.windows, bool(part.cost.states)
        cache = ModelCache(ops, specs, part.manifest.state_specs, windows, is_recurrent)
        parts[rank] = replace(part, cost=memory.read_cost(cache))
    return parts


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
    sized: Forecast,
    request: CacheRequest,
    affordable: Sequence[tuple[int, ...]],  # on each of the model's ranks
    rooms: Sequence[Room],
) -> Forecast:
    fullest = min(sized.parts, key=lambda rank: rooms[rank].most)
    if (lack := -rooms[fullest].most) > 0:
        return replace(sized, problem=f"rank {fullest} lacks {spell_size(lack)} for the weights")
    pools = tuple(map(min, zip(*affordable, strict=True)))
    try:
        capacity = memory.plan_capacity(
            request.settings, request.trained_seq_len, pools, request.cost.windows
        )
    except FatalError as error:  # `list_cures` has better advice than the error's own.
        return replace(sized, problem=str(error).partition("; ")[0])
    return replace(sized, capacity=capacity)
