"""Sizes and allocates each model's KV cache, captures its graphs and runs warm-up steps.

On a GPU, a profile run measures the peak activation memory: the costliest steps run over small KV
caches, torch's allocator keeps the memory that they used, and the real caches get what is left.

An MTP head only saves time. A warm-up that fails with one starts over without it.
"""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.pipeline import make_runner
from llama_serve.engine.runner import Runner
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.cache_shares import CacheRequest, count_affordable_blocks
from llama_serve.engine.startup.capacity import Capacity, plan_capacity
from llama_serve.engine.startup.discover import prefix_errors
from llama_serve.engine.startup.footprint import read_cost
from llama_serve.engine.startup.memory import NO_NEIGHBOURS, Neighbours
from llama_serve.engine.startup.warmup_steps import (
    count_max_tokens,
    list_costliest_steps,
    one_token_step,
    run_steps,
)
from llama_serve.errors import FatalError, GraphMismatchError, LoadError, PeerError, first_line
from llama_serve.host import return_freed_memory
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.agreement import all_or_none
from llama_serve.parallel.group import FailedElsewhereError
from llama_serve.parallel.watchdog import Watchdog

log = logging.getLogger(__name__)

WARMUP_OOM_HINT = f"lower --max_batch_size or --memory_fraction, or {memory.OOM_HINT}"
PROFILE_BLOCKS = 8

Models = Sequence[tuple[Settings, Decoder]]


class HeadError(LoadError):
    """A model with an MTP head has failed to warm up."""

    def __init__(self, reason: str, model: Decoder) -> None:
        super().__init__(reason)
        self.model = model


def warm_up(
    models: Models, watchdog: Watchdog | None = None, neighbours: Neighbours = NO_NEIGHBOURS
) -> list[tuple[Runner, Capacity]]:
    """Return a warm runner and the capacity of each model. Every rank must call this.

    The models on one device share its memory. Caches that do not fit give a LoadError. Any other
    error may have left the ranks in different collectives.
    """
    warm: dict[Decoder, tuple[Runner, Capacity]] = {}
    for device in dict.fromkeys(model.ops.device for _, model in models):
        on_device = [(settings, model) for settings, model in models if model.ops.device == device]
        while not (results := _try_warm_up(on_device, watchdog, neighbours)):
            for _, model in on_device:
                model.cache.allocate(0)
            release_memory()
            return_freed_memory()
        warm |= {runner.model: (runner, limits) for runner, limits in results}
    return [warm[model] for _, model in models]


def _try_warm_up(
    models: Models, watchdog: Watchdog | None, neighbours: Neighbours
) -> list[tuple[Runner, Capacity]] | None:
    """Warm up the models on one device, or drop an MTP head that may be at fault and give None."""
    group = models[0][1].ops.group
    try:
        if memory.read_gpu_memory(group.device):
            capacities = _profile_and_plan(models, watchdog, neighbours)
        else:
            capacities = plan_capacities(models, neighbours)
        # Warm up over the real caches, so that a lack of memory shows now and not under load.
        return [*zip(_make_warm_runners(models, capacities, watchdog), capacities, strict=True)]
    except LoadError as error:
        suspects = [model for _, model in models if _has_head(model)]
        if not suspects:
            raise
        model = error.model if isinstance(error, HeadError) else suspects[-1]
        if group.world_rank == 0:
            log.warning("the warm-up starts over without an MTP head: %s", str(error))
        if model.mtp:
            model.drop_mtp()
        return None


def _has_head(model: Decoder) -> bool:
    """Every rank must call this, since one outside a model does not know."""
    return any(model.ops.group.world.all_gather_int(bool(model.mtp)))


def release_memory() -> None:
    """Destroy unreferenced CUDA graphs, even those in a cycle, and empty torch's memory cache."""
    gc.collect()
    torch.cuda.empty_cache()


def plan_capacities(models: Models, neighbours: Neighbours) -> list[Capacity]:
    """Divide the memory that is free now among the models' KV caches.

    On a rank outside a model, its cache costs nothing. So that rank does not limit its size.
    """
    group, requests = models[0][1].ops.group.world, []
    for settings, model in models:
        cost = read_cost(model.cache)
        requests.append(CacheRequest.of(settings, model.trained_seq_len, cost, group))
    capacities = []
    with all_or_none(group):
        affordable = count_affordable_blocks(requests, group, neighbours)
        for request, pools in zip(requests, affordable, strict=True):
            settings, windows = request.settings, request.cost.windows
            with prefix_errors(settings):
                capacities.append(plan_capacity(settings, request.trained_seq_len, pools, windows))
    return capacities


def _profile_and_plan(
    models: Models, watchdog: Watchdog | None, neighbours: Neighbours
) -> list[Capacity]:
    """Do the profile run, and plan the KV caches in the memory that it leaves."""
    release_memory()
    # This first plan ignores activation memory, so its limits are upper bounds on the real ones.
    small = [
        replace(
            p,
            pools=tuple(min(size, PROFILE_BLOCKS) for size in p.pools),
            num_state_slots=min(p.num_state_slots, 1),
        )
        for p in plan_capacities(models, neighbours)
    ]
    runners = _make_warm_runners(models, small, watchdog)
    # Measure while the runners' graphs still hold memory.
    capacities = plan_capacities(models, neighbours)
    runners.clear()
    for _, model in models:
        model.cache.allocate(0)
    release_memory()
    return capacities


def _make_warm_runners(
    models: Models, capacities: Sequence[Capacity], watchdog: Watchdog | None
) -> list[Runner]:
    """Make each model's runner, and then run its warm-up steps.

    All graphs are captured before any step runs, since a capture empties torch's memory cache and
    would release the activation memory that earlier steps reserved.
    """
    group, runners = models[0][1].ops.group, []
    for (settings, model), limits in zip(models, capacities, strict=True):
        with _warming(settings, model, watchdog):
            runners.append(_make_runner(settings, model, limits))
    is_gpu = memory.read_gpu_memory(group.device)
    for (settings, model), runner, limits in zip(models, runners, capacities, strict=True):
        with _warming(settings, model, watchdog):
            run_steps(runner, list_costliest_steps(model, limits) if is_gpu else [one_token_step()])
    return runners


@contextmanager
def _warming(settings: Settings, model: Decoder, watchdog: Watchdog | None) -> Iterator[None]:
    """Wrap a part of one model's warm-up, which all ranks end together.

    Only the model's own ranks keep their deadline, since only they see its kernels being compiled.
    """
    group = model.ops.group
    failing = _failing_together(model) if _has_head(model) else nullcontext()
    with watchdog.pause() if watchdog and not group.has_shard else nullcontext():
        with prefix_errors(settings), failing, memory.must_fit(group, "warm up", WARMUP_OOM_HINT):
            yield
        group.world.barrier()
    if watchdog:
        watchdog.renew()


@contextmanager
def _failing_together(model: Decoder) -> Iterator[None]:
    """Turn any rank's error into a HeadError on all.

    A rank that fails alone may leave its peers in a step's collective. The deadline then ends the
    start, so each rank logs its reason before it waits for the others.
    """
    group = model.ops.group
    try:
        with all_or_none(group.world), all_or_none(group):
            try:
                yield
            except (PeerError, FailedElsewhereError):
                raise
            except Exception as error:
                log.info("rank %d could not warm up: %s", group.world_rank, first_line(error))
                raise FatalError(first_line(error)) from None
    except LoadError as error:
        raise HeadError(str(error), model) from None


def _make_runner(settings: Settings, model: Decoder, limits: Capacity) -> Runner:
    """Make a runner. Under --backend auto, fall back to eager steps if a CUDA graph is wrong.

    An MTP head is given up before the graphs are. Without one, a capture that fails midway is
    fatal, since it leaves CUDA and the other ranks in an unknown state.
    """
    max_tokens = count_max_tokens(model, limits)
    try:
        return make_runner(model, limits.all_pools, max_tokens)
    except GraphMismatchError as error:
        if settings.backend != "auto" or model.mtp:
            raise
        log.warning("%s. FALLING BACK to eager steps, which are slower", str(error))
    from llama_serve.backends.cuda.backend import CudaBackend

    assert isinstance(model.ops, CudaBackend)
    model.ops.buckets = []
    model.cache.allocate(0)
    release_memory()
    return make_runner(model, limits.all_pools, max_tokens)
