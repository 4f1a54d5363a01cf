"""Chooses the size of a model's caches, and the request limits that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import MIN_STATE_SLOTS, CacheCost, Sizes, count_least_blocks
from llama_serve.engine.startup.memory import OOM_HINT
from llama_serve.errors import FatalError, NoRoomError
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE, count_blocks

DEFAULT_BATCH_SIZE = 64
BATCH_SLOT_SHARE = 3 / 4  # of the state slots, by default; the rest are left for snapshots
STEP_TOKENS = {"cpu": 576, "cuda": 2048}  # the largest token budget, by device type
# Smaller in a pipeline, where the later stages are idle while the first chunk of a prefill runs.
PIPELINE_STEP_TOKENS = {"cpu": 128, "cuda": 1024}
USEFUL_CONTEXT_TOKENS = 4096  # what a model cannot do without, unless a flag gives the context
MAX_POSITIONS = 2**31 - 1  # A position is an int32.


@dataclass(frozen=True)
class Capacity:
    """A model's KV cache size, and the request limits that follow from it."""

    pools: Sizes
    max_seq_len: int
    max_batch_size: int
    num_state_slots: int = 0

    @property
    def all_pools(self) -> Sizes:
        return (*self.pools, self.num_state_slots) if self.num_state_slots else self.pools

    @property
    def num_blocks(self) -> int:
        """The size of the first pool, which is the cache's size for --kv_cache_tokens."""
        return self.pools[0]


def plan_capacity(
    settings: Settings,
    trained_seq_len: int,
    affordable: Sizes,
    windows: Sequence[int | None] = (None,),
) -> Capacity:
    """Choose the KV cache size and the limits that no flag sets. Refuse flags that do not fit."""
    affordable, slots = affordable[: len(windows)], affordable[len(windows) :]
    default_batch_size = _fit_batch_to_slots(settings, *slots) if slots else DEFAULT_BATCH_SIZE
    affordable_blocks = affordable[0]
    num_blocks, limit = affordable_blocks, "free memory"
    remedy = f"raise --memory_fraction, or {OOM_HINT}"
    if settings.kv_cache_tokens:
        num_blocks, limit = count_blocks(settings.kv_cache_tokens), "--kv_cache_tokens"
        if num_blocks > affordable_blocks:
            raise NoRoomError(
                f"--kv_cache_tokens {settings.kv_cache_tokens} does not fit in memory, which "
                f"allows {affordable_blocks * BLOCK_SIZE}; {remedy}"
            )
        remedy = "lower --max_seq_len or raise --kv_cache_tokens"
    room = num_blocks * BLOCK_SIZE
    # If all layers slide, a pool that holds a window and a chunk serves a context of any length.
    if not settings.kv_cache_tokens and count_least_blocks(windows, MAX_POSITIONS) <= num_blocks:
        room = MAX_POSITIONS
    max_seq_len = settings.max_seq_len or max(min(trained_seq_len, room), BLOCK_SIZE)
    if max_seq_len > room:
        raise (FatalError if settings.kv_cache_tokens else NoRoomError)(
            f"a context of {max_seq_len} tokens does not fit: {limit} allows {room}; {remedy}"
        )
    max_batch_size = settings.max_batch_size or min(default_batch_size, num_blocks)
    if not settings.kv_cache_tokens:
        num_blocks = min(num_blocks, max_batch_size * count_blocks(max_seq_len))
    pools = tuple(min(size, num_blocks) for size in affordable)
    return Capacity(pools, max_seq_len, max_batch_size, *slots)


def require_room_for_context(settings: Settings) -> None:
    """Refuse a --kv_cache_tokens that cannot hold one request of --max_seq_len."""
    if settings.kv_cache_tokens and settings.max_seq_len:
        plan_capacity(settings, settings.max_seq_len, (count_blocks(settings.kv_cache_tokens),))


def count_least_state_bytes(settings: Settings, cost: CacheCost) -> int:
    """Return the memory for recurrent state that the flags call for, or that one request needs."""
    if not (cost.states and cost.states.slot_bytes):  # A rank may hold no recurrent layer.
        return 0
    if settings.state_cache_mib:
        return settings.state_cache_mib * 2**20
    return cost.states.count_bytes(_count_least_slots(settings))


def count_step_tokens(group: Group, max_batch_size: int) -> int:
    """Return the largest token budget that a step can have."""
    sizes = STEP_TOKENS if group.num_stages == 1 else PIPELINE_STEP_TOKENS
    return max(sizes[group.device.type], 2 * max_batch_size)


def _count_least_slots(settings: Settings) -> int:
    return (settings.max_batch_size or 1) + MIN_STATE_SLOTS - 1


def _fit_batch_to_slots(settings: Settings, num_slots: int) -> int:
    """Return the default for --max_batch_size. Refuse a state pool too small for the flag."""
    if num_slots < (needed := _count_least_slots(settings)):
        size, mib = settings.max_batch_size, settings.state_cache_mib
        who = f"--max_batch_size {size}" if size else "one request"
        limit = f"--state_cache_mib {mib}" if mib else "free memory"
        remedies = ["lower --max_batch_size"] if size and num_slots >= MIN_STATE_SLOTS else []
        remedies.append("raise --state_cache_mib" if mib else OOM_HINT)
        raise (FatalError if mib else NoRoomError)(
            f"{who} needs {needed} slots of recurrent state, but {limit} allows {num_slots}; "
            + ", or ".join(remedies)
        )
    return min(int(BATCH_SLOT_SHARE * num_slots), DEFAULT_BATCH_SIZE)
