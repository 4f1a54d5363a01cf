"""Chooses each rank's share of a model: as --tensor_split says, or on GPUs by their free memory.

A share of 0 leaves a rank out of the model.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import CacheCost
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.cache_shares import CacheRequest, count_cache_bytes
from llama_serve.engine.startup.draft import estimate_draft_bytes
from llama_serve.engine.startup.footprint import Footprint, as_loaded
from llama_serve.engine.startup.memory import BEFORE_WARM_UP, Room
from llama_serve.errors import FatalError
from llama_serve.layers.source import ModelSource
from llama_serve.logs import count
from llama_serve.parallel.group import Group
from llama_serve.parallel.sharding import Shard

log = logging.getLogger(__name__)

Shares = tuple[float, ...]  # one for each rank

ALIKE = 0.99  # GPUs whose free memory is this close get equal shares, without a search.
# A step waits for the largest shard, so equal shares stay if they give this much of the most KV.
GOOD_ENOUGH = 0.9
BALANCING_ROUNDS = 5
NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]{0,20})?|\.[0-9]{1,20}")


class Choice(NamedTuple):
    shares: Shares
    warning: str = ""  # why --tensor_split is ignored
    note: str = ""  # what the free memory has decided


def agree_on_shares(
    name: str,
    settings: Settings,
    source: ModelSource,
    world: Group,
    draft: ModelSource | None = None,
    promised_bytes: int = 0,  # to the caches of models that are read, but not yet warm
) -> Shares:
    """Return the shares that rank 0 chooses from all ranks' memory. Every rank must call this."""
    torch.cuda.empty_cache()  # What torch holds idle is free for this model.
    own = memory.read_room(settings, world, BEFORE_WARM_UP).after(promised_bytes)
    sizes = zip(world.all_gather_int(own.most), world.all_gather_int(own.usual), strict=True)
    rooms, data = [Room(most, usual, own.is_gpu) for most, usual in sizes], b""
    if world.world_rank == 0:
        on_several_machines = world.num_local_ranks < world.world_size
        choice = choose_shares(settings, source, rooms, draft, on_several_machines)
        if choice.warning:
            log.warning("WARNING: %s: %s", name, choice.warning)
        if choice.note:
            log.info("%s: %s", name, choice.note)
        data = msgspec.msgpack.encode(choice.shares)
    return msgspec.msgpack.decode(world.share(data), type=Shares)


def choose_shares(
    settings: Settings,
    source: ModelSource,
    rooms: Sequence[Room],
    draft: ModelSource | None = None,
    on_several_machines: bool = False,
) -> Choice:
    """`rooms` has each rank's memory for weights and caches. One machine's CPU ranks pool theirs.

    Rank 0 keeps room for a `draft` model, if both then fit. An MTP head needs no such care, since
    the same shares divide it.
    """
    if draft and rooms[0].is_gpu and len(rooms) > 1 and settings.tensor_split is None:
        size = estimate_draft_bytes(settings, as_loaded(settings, draft), source, rooms)
        beside = [rooms[0].after(size), *rooms[1:]]
        choice = _follow_memory(settings, source, beside)
        if beside[0].most >= 0 and fits(settings, source, beside, choice.shares):
            return choice
    if settings.tensor_split is None:
        return _follow_memory(settings, source, rooms)
    try:
        asked = read_tensor_split(settings.tensor_split, len(rooms), settings.pipeline)
    except FatalError as error:
        choice = _follow_memory(settings, source, rooms)
        return choice._replace(warning=f"ignoring --tensor_split: {error}")
    if (rooms[0].is_gpu or on_several_machines) and not fits(settings, source, rooms, asked):
        choice = _follow_memory(settings, source, rooms)
        if fits(settings, source, rooms, choice.shares):
            cause = f"the model does not fit that way, but does with {spell(choice.shares)}"
            return choice._replace(warning=f"ignoring --tensor_split: {cause}")
    return Choice(asked)


def read_tensor_split(text: str, num_ranks: int, num_stages: int) -> Shares:
    """Return the shares in the flag's value. As in llama-server, ranks past its end get 0."""
    items = re.findall(r"[^,/\s]+", text)
    example = spell((3,) * (num_ranks - 1) + (1,))
    if not all(map(NUMBER.fullmatch, items)) or not any(map(float, items)):
        raise FatalError(f"give a share of 0 or more for each rank, not all 0, as in {example}")
    shares = [*map(float, items)] + [0.0] * (num_ranks - len(items))
    if any(shares[num_ranks:]):
        raise FatalError(
            f"it has {len(items)} shares for {count(num_ranks, 'rank')}; give one for each, as in "
            f"{example}, or use --ranks {len(items)}"
        )
    if num_stages > 1 and not all(shares[:num_ranks]):
        raise FatalError(f"with --pipeline every rank needs a share above 0, as in {example}")
    return tuple(shares[:num_ranks])


def spell(shares: Shares) -> str:
    """Return the shares as a value of --tensor_split."""
    return ",".join(f"{share:g}" for share in shares)


def list_shards(shares: Shares, num_stages: int) -> dict[int, Shard]:
    """Return the shard of each rank that has a share."""
    held = tuple(filter(None, shares))
    ranks, size = (rank for rank, share in enumerate(shares) if share), len(held) // num_stages
    return {r: Shard(i % size, size, i // size, num_stages, held) for i, r in enumerate(ranks)}


def fits(settings: Settings, source: ModelSource, rooms: Sequence[Room], shares: Shares) -> bool:
    """Whether each rank has room for its weights, and for the context that the flags ask for."""
    return _Search(settings, source, rooms).measure(shares).score > 0


def _follow_memory(settings: Settings, source: ModelSource, rooms: Sequence[Room]) -> Choice:
    if not rooms[0].is_gpu or _are_alike(rooms):
        return Choice((1.0,) * len(rooms))
    search = _Search(settings, source, rooms)
    ranks = sorted(range(len(rooms)), key=lambda rank: (-rooms[rank].most, rank))
    best, chosen = search.divide_among(ranks)
    while settings.pipeline == 1 and not _are_alike([rooms[rank] for rank in ranks]):
        ranks.pop()
        if (without := search.divide_among(ranks))[0].score > best.score:
            best, chosen = without
    if len(set(chosen.shares)) == 1:
        return Choice(chosen.shares)
    note = f"the shares follow the GPUs' free memory: --tensor_split {spell(chosen.shares)}"
    for rank in (rank for rank, share in enumerate(chosen.shares) if not share):
        note += f"; rank {rank} is left out, since it would leave less room for the KV cache"
    return Choice(chosen.shares, note=note)


def _are_alike(rooms: Sequence[Room]) -> bool:
    sizes = [room.most for room in rooms], [room.usual for room in rooms]
    return all(max(min(each), 0) >= ALIKE * max(each) for each in sizes)


@dataclass(frozen=True)
class _Division:
    shares: Shares
    parts: dict[int, Footprint]  # by rank
    score: int  # the KV cache's blocks, or minus the bytes that the fullest rank lacks


class _Search:
    """Sizes one model on some ranks under different shares, each by a dry run of every rank."""

    def __init__(self, settings: Settings, source: ModelSource, rooms: Sequence[Room]) -> None:
        self._settings, self._source, self._rooms = settings, source, rooms
        self._is_gpu = rooms[0].is_gpu

    def divide_among(self, ranks: Sequence[int]) -> tuple[_Division, _Division]:
        """Return the division with the most KV, and the one to use, which may be the equal one."""
        tried = [self.measure(tuple(float(rank in ranks) for rank in range(len(self._rooms))))]
        for _ in range(BALANCING_ROUNDS):
            shares = self._rebalance(tried[-1])
            if any(shares == each.shares for each in tried):
                break
            tried.append(self.measure(shares))
        equal, best = tried[0], max(tried, key=lambda each: each.score)
        return best, equal if equal.score >= GOOD_ENOUGH * best.score > 0 else best

    def measure(self, shares: Shares) -> _Division:
        settings, source = self._settings, self._source
        parts, scores = {}, []
        for rank, shard in list_shards(shares, settings.pipeline).items():
            part = parts[rank] = Footprint.estimate(settings, source, shard, self._is_gpu)
            room, request = self._rooms[rank].after(part.fixed), self._request(part.cost)
            num_bytes = min(count_cache_bytes([request], room), room.most)
            if num_bytes < request.min_bytes:
                scores.append(num_bytes - request.min_bytes)
            else:
                scores.append(request.fit(num_bytes)[0])
        return _Division(shares, parts, min(scores))

    def _rebalance(self, division: _Division) -> Shares:
        """Return new shares in percent, each scaled by how its GPU's memory compares with its need.

        That need is for the cache that would fit if the ranks could pool their memory.
        """
        parts, rooms = division.parts, [self._rooms[rank] for rank in division.parts]
        pooled = Room(sum(r.most for r in rooms), sum(r.usual for r in rooms), is_gpu=True)
        pooled = pooled.after(sum(part.fixed for part in parts.values()))
        request = self._request(CacheCost.add_up([part.cost for part in parts.values()]))
        num_bytes = count_cache_bytes([request], pooled)
        pools, shares = request.fit(num_bytes), [0.0] * len(self._rooms)
        for (rank, part), room in zip(parts.items(), rooms, strict=True):
            size = room.usual if num_bytes <= pooled.usual else room.most
            need = part.fixed + part.cost.count_bytes(pools)
            shares[rank] = division.shares[rank] * max(size, 1) / need
        return tuple(share and max(round(100 * share / sum(shares), 1), 0.1) for share in shares)

    def _request(self, cost: CacheCost) -> CacheRequest:
        device = torch.device("cuda" if self._is_gpu else "cpu")
        group = Group(device, num_stages=self._settings.pipeline)
        return CacheRequest.of(self._settings, self._source.trained_seq_len, cost, group)
