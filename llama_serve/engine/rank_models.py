"""The decoders that one rank holds. They come and go while it serves, in step on every rank."""

import gc
import logging
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace

import msgspec
import psutil
import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.loop import execute_steps
from llama_serve.engine.startup import loading, memory
from llama_serve.engine.startup.discover import FoundModel, open_decoder, share_models
from llama_serve.engine.startup.loading import ColdModel, LoadedModel
from llama_serve.engine.startup.memory import Neighbours
from llama_serve.engine.startup.mtp import add_mtp_heads
from llama_serve.engine.startup.warmup import release_memory
from llama_serve.errors import LoadError
from llama_serve.host import return_freed_memory
from llama_serve.ipc.messages import Open
from llama_serve.parallel.agreement import all_or_none
from llama_serve.parallel.group import LOADING_TIMEOUT_S, Group
from llama_serve.parallel.step import Command, Unload
from llama_serve.parallel.watchdog import Watchdog

# A step takes the GIL dozens of times, and each time may wait this long for the loading thread.
LOADING_SWITCH_S = 0.0002
USUAL_SWITCH_S = sys.getswitchinterval()

log = logging.getLogger(__name__)


class RankModels:
    def __init__(self, settings: Settings, group: Group, watchdog: Watchdog) -> None:
        self.models: dict[int, LoadedModel] = {}  # by id. Each load has a higher one than the last.
        self._settings, self._group, self._watchdog = settings, group, watchdog
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="loading")
        self._reading: Future[tuple[int, ColdModel, Neighbours]] | None = None
        self._num_ids = 0  # one more than the highest id so far
        self._num_frozen = 0  # The garbage collector does not see the models with lower ids.
        self._bare_bytes = psutil.Process().memory_info().rss

    @property
    def is_loading(self) -> bool:
        return self._reading is not None

    @property
    def has_read(self) -> bool:
        """Whether `finish_load` would not have to wait for this rank's thread."""
        return self._reading is not None and self._reading.done()

    def load_first(self, found: Sequence[FoundModel]) -> None:
        """Load the models of the start, which divide the free memory among them."""
        neighbours = Neighbours(may_come=self._settings.has_later_models)
        with all_or_none(self._group):
            cold = loading.read_together(found, self._group, self._watchdog, neighbours)
        cold = add_mtp_heads(found, cold, neighbours)
        if cold and self._group.world_rank == 0:
            log.info("warming up")
        self.models |= enumerate(self._warm_up(cold, neighbours))
        self._num_ids = len(cold)
        self._freeze()
        return_freed_memory()

    def begin_load(self, order: Open | None) -> None:
        """Start reading a model's weights in a thread. Only rank 0 has the `order`."""
        sys.setswitchinterval(LOADING_SWITCH_S)
        self._reading = self._thread.submit(self._read, order, self._count_promises())

    def finish_load(self) -> int:
        """Warm up the model that has been read, and return its id. Raise LoadError if it failed."""
        try:
            return self._finish_load()
        except LoadError as error:  # Its traceback holds the weights.
            failure = LoadError(str(error), error.lacks_room)
        finally:
            sys.setswitchinterval(USUAL_SWITCH_S)
        self._release_memory()
        raise failure

    def unload(self, model_id: int) -> None:
        self._group.synchronize()
        del self.models[model_id]
        if model_id < self._num_frozen:
            gc.unfreeze()
        self._release_memory()
        if model_id < self._num_frozen:
            self._freeze()
        self._group.wait_for_all()

    def follow(self) -> None:
        """On a rank other than 0, do as rank 0 commands until it sends STOP."""
        while (command := self._execute_steps()) is not Command.STOP:
            if isinstance(command, Unload):
                self.unload(command.model)
            elif command is Command.LOAD:
                self.begin_load(None)
            else:
                with suppress(LoadError):  # Rank 0 reports it.
                    self.finish_load()

    def close(self) -> None:
        """Leave the process groups, with the device idle and no CUDA graph left."""
        gc.unfreeze()
        self._group.synchronize()
        if self.is_loading:  # The thread may be in a collective, so the exit must clean up.
            self._group.wait_for_all()
            return
        self.models.clear()
        release_memory()
        self._group.leave()

    def _execute_steps(self) -> Command | Unload:
        return execute_steps(self._group, {i: model.runner for i, model in self.models.items()})

    @torch.inference_mode()
    def _read(self, order: Open | None, promises: Neighbours) -> tuple[int, ColdModel, Neighbours]:
        group = self._group
        if group.device.type == "cuda":
            torch.cuda.set_device(group.device)  # Each thread has its own.
        with all_or_none(group):
            terms = (order.id, order.leaves_room, order.least_tokens) if order else None
            shared = group.share(msgspec.msgpack.encode(terms) if terms else b"")
            model_id, leaves_room, least_tokens = msgspec.msgpack.decode(shared)
            self._num_ids = model_id + 1
            (settings,) = share_models([order.settings] if order else [], self._settings, group)
            neighbours = replace(promises, may_come=leaves_room)
            found = open_decoder(settings, group)
            # A lack of memory within a warm-up step would be fatal, so leave room for one now.
            wary = replace(neighbours, promised_gpu_bytes=memory.GPU_ACTIVATION_BYTES)
            cold = loading.read_weights(found, group, self._watchdog, wary, least_tokens)
        (cold,) = add_mtp_heads([found], [cold], neighbours)
        return model_id, cold, neighbours

    def _finish_load(self) -> int:
        assert self._reading
        try:
            model_id, cold, neighbours = self._reading.result()
        finally:
            self._reading = None
        (self.models[model_id],) = self._warm_up([cold], neighbours)
        return_freed_memory()
        return model_id

    def _warm_up(self, cold: Sequence[ColdModel], neighbours: Neighbours) -> list[LoadedModel]:
        group, settings = self._group, self._settings
        # The cpu back end asks for one: idle torch threads spin, and would take its pool's cores.
        counts = [m.num_threads for m in cold] + [m.num_threads for m in self.models.values()]
        torch.set_num_threads(min(filter(None, counts), default=1))
        group.set_timeout(LOADING_TIMEOUT_S)  # A rank may compile kernels for minutes.
        try:
            # A rank that fails within a step leaves its peers in a collective. One alone cannot.
            with all_or_none(group) if group.world_size == 1 else nullcontext():
                return loading.warm_up(cold, settings, self._watchdog, neighbours)
        finally:
            group.set_timeout(settings.collective_timeout)

    def _count_promises(self) -> Neighbours:
        """Return the memory that the loaded models will use, though it now seems free.

        On a host that is the KV blocks that have never been written. On a GPU it is the steps'
        activations, since a load empties torch's memory cache.
        """
        every = (each for model in self.models.values() for each in model.ready.slices)
        slices = [each for each in every if each.rank == self._group.world_rank]
        on_host = [each for each in slices if each.device == "cpu"]
        claimed = sum(each.weight_bytes + each.kv_bytes for each in on_host)
        used = psutil.Process().memory_info().rss - self._bare_bytes
        untouched = min(max(claimed - used, 0), sum(each.kv_bytes for each in on_host))
        has_gpu = len(on_host) < len(slices)
        return Neighbours(untouched, memory.GPU_ACTIVATION_BYTES if has_gpu else 0)

    def _freeze(self) -> None:
        """Hide all objects from the collector, which would stall steps to walk torch's."""
        gc.freeze()
        self._num_frozen = self._num_ids

    def _release_memory(self) -> None:
        release_memory()
        return_freed_memory()
