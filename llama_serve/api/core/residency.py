"""Which local models are in memory: loading them on demand, and unloading them again.

A request leases its model for as long as it runs, and a model is unloaded only once it has no lease
left. `_advance` makes every change of state, from the facts that the other methods record.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import flask

from llama_serve.api.core.catalog import Catalog, LocalModel, State, UnloadedModel
from llama_serve.api.core.engine_client import POLL_S
from llama_serve.api.core.meter import Meter
from llama_serve.api.core.model_loader import Found, ModelLoader, describe_unloaded
from llama_serve.api.core.slot import RETRY_S, Slot
from llama_serve.api.core.summary import log_model
from llama_serve.api.http.errors import (
    INTERNAL_ERROR,
    ApiError,
    ClientGoneError,
    EngineGoneError,
)
from llama_serve.api.http.waitress import current_client
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, InputError, LoadError
from llama_serve.host import return_freed_memory

SETTLE_S = 1.0  # The last request on an unloaded model holds its tokenizer a little longer.

log = logging.getLogger(__name__)


class _UnwantedError(Exception):
    """Nobody is waiting for the model that is loading any more."""


class Residency:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self.settings = settings
        self.is_closing = False
        self._catalog = catalog
        self._slots: dict[str, Slot] = {}  # by name, in lower case
        self._changed = threading.Condition()  # guards the slots
        self._turn = threading.Lock()  # One model loads at a time, in memory that it has measured.
        self._loader: ModelLoader

    def start(self, loader: ModelLoader, models: Sequence[LocalModel | UnloadedModel]) -> None:
        """Take charge of the local models that the catalog has at the start."""
        self._loader = loader
        for model in models:
            slot = self._slots[model.name.lower()] = Slot(_entry_of(model))
            if isinstance(model, LocalModel):
                slot.state, slot.model = "loaded", model
            else:  # A restart leaves it to us to load what a reload has added.
                slot.must_load = not slot.is_on_demand
        threading.Thread(target=self._tend, name="unloading", daemon=True).start()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def lease(
        self, name: str, meter: Meter, keep_s: float | None = None, is_use: bool = True
    ) -> tuple[LocalModel, Callable[[], None]]:
        """Return the model, once it has loaded, and the function that ends the lease.

        A lease without `is_use` leaves the idle time running and evicts nothing, so that a client
        which polls keeps no model in memory, and none out.
        """
        with self._changed:
            if not (slot := self._slots.get(name.lower())):
                raise ApiError(503, f"A reload has just removed the model {name}")
            self._advance(slot)
            if slot.state == "loaded":
                slot.users.add(meter)
            else:
                self._await_load(slot, meter, is_use)
            slot.keep_s = slot.keep_s if keep_s is None else keep_s
            assert slot.model
            return slot.model, lambda: self._release(slot, meter, is_use)

    def load(self, name: str) -> Callable[[], bool]:
        """Begin to load a model for an admin. Return a function that tells when that is done."""
        with self._changed:
            slot = self._find(name)
            if slot.is_staying:
                raise InputError(f"model: {slot.entry.name} is already running")
            slot.must_load, slot.is_switched_off = True, False
            self._advance(slot)

        def is_done() -> bool:
            with self._changed:
                if slot.must_load or slot.state == "loading":
                    return False
                if slot.failure or slot.is_switched_off or slot.is_removed:
                    raise slot.load_error() if slot.failure else slot.unloaded_error()
                return True

        return is_done

    def unload(self, name: str, is_forced: bool) -> Callable[[], bool]:
        """Begin to unload a model for an admin. Return a function that tells when that is done."""
        with self._changed:
            slot = self._find(name)
            if slot.state == "unloaded":
                raise InputError(f"model: {slot.entry.name} is not running")
            slot.must_load, slot.is_switched_off = False, not slot.is_on_demand
            if is_forced or (slot.is_switched_off and slot.state == "unloading"):
                slot.turn_away(slot.unloaded_error)
            for meter in slot.users if is_forced else ():
                meter.cancel(slot.unloaded_error())
            self._retire(slot, "an admin asked")
        return lambda: slot.state == "unloaded" or slot.is_staying  # It may have loaded again.

    def expire(self, name: str) -> None:
        """Unload a model on demand as soon as it is idle."""
        with self._changed:
            if (slot := self._slots.get(name.lower())) and slot.state in ("loading", "loaded"):
                slot.keep_s = 0
                self._advance(slot)

    def count_seconds_left(self, name: str) -> float:
        """Return how long a model stays loaded if no request comes."""
        with self._changed:
            slot = self._slots.get(name.lower())
            return slot.expires_at - time.monotonic() if slot else math.inf

    def set_model(self, name: str, settings: Settings, must_reload: bool) -> None:
        """Add a model, or give it new settings. With `must_reload`, its requests finish first."""
        entry = replace(describe_unloaded(settings), name=name)
        with self._changed:
            slot = self._slots.setdefault(name.lower(), Slot(entry))
            if must_reload or slot.is_removed:
                slot.entry = replace(entry, metrics=slot.entry.metrics)
                slot.failure, slot.failed_at, slot.is_removed = "", -math.inf, False
                self._retire(slot, "its settings have changed")
            else:
                slot.entry = replace(slot.entry, name=name, settings=settings)
                if slot.model and not slot.must_unload:
                    slot.model = replace(slot.model, name=name, settings=settings)
            slot.is_switched_off &= not slot.is_on_demand
            slot.must_load |= not (slot.is_on_demand or slot.is_switched_off or slot.is_staying)
            self._publish(slot)
            self._advance(slot)
            self._changed.notify_all()

    def remove_model(self, name: str) -> None:
        """Take a model out of the catalog, and unload it once its requests have finished."""
        with self._changed:
            slot = self._slots[name.lower()]
            slot.is_removed, slot.must_load = True, False
            self._catalog.remove(name, may_return=False)
            slot.turn_away(slot.unloaded_error)
            self._retire(slot, "the settings no longer name it")

    def close(self) -> None:
        """Fail every request that runs on a local model, or waits for one."""
        with self._changed:
            for slot in self._slots.values():
                slot.turn_away(EngineGoneError)
                if slot.model:
                    slot.model.link.close()

    def _find(self, name: str) -> Slot:
        if not (slot := self._slots.get(name.lower())) or slot.is_removed:
            raise InputError(f"model: {name} runs on other servers")
        return slot

    def _await_load(self, slot: Slot, meter: Meter, is_use: bool) -> None:
        meter.check()  # A key that may do nothing must not cause a load.
        if slot.is_switched_off or slot.is_removed:
            raise slot.unloaded_error()
        if slot.state == "unloaded" and time.monotonic() < slot.failed_at + RETRY_S:
            raise slot.load_error()
        client, meter.is_waiting_for_model = current_client(), True
        slot.waiting[meter] = is_use
        try:
            self._advance(slot)
            while meter not in slot.users:
                meter.check()
                if client.is_gone():
                    raise ClientGoneError
                self._changed.wait(POLL_S)
        finally:
            slot.waiting.pop(meter, None)
            meter.is_waiting_for_model = False

    def _release(self, slot: Slot, meter: Meter, is_use: bool) -> None:
        with self._changed:
            slot.users.discard(meter)
            if is_use:
                slot.last_used_at = time.monotonic()
            if not slot.users and (slot.is_on_demand or slot.state != "loaded"):
                self._changed.notify_all()

    def _retire(self, slot: Slot, reason: str) -> None:
        if slot.is_staying:
            log.info("unloading %s: %s", slot.entry.name, reason)
            slot.must_unload = True
        self._advance(slot)

    def _advance(self, slot: Slot) -> None:
        """Make the change of state that is due, if it takes no time. `_tend` ends an unload."""
        name = slot.entry.name
        if slot.state == "loaded" and slot.model:
            if failure := slot.model.link.failure:
                log.error("error: %s; the next request for %s starts it again", failure, name)
                slot.failure = failure
            elif not (slot.must_unload or slot.users) and slot.expires_at <= time.monotonic():
                log.info("unloading %s: it is idle", name)
            elif not slot.must_unload:
                return
            self._set_state(slot, "unloading")
        elif slot.state == "unloaded" and slot.is_removed:
            self._slots.pop(name.lower(), None)
        elif slot.state == "unloaded" and (slot.must_load or slot.waiting):
            slot.is_ordered, slot.must_load, slot.failure = slot.must_load, False, ""
            self._set_state(slot, "loading")
            threading.Thread(target=self._load, args=[slot], name="loading", daemon=True).start()

    def _set_state(self, slot: Slot, state: State) -> None:
        slot.state = state
        if state == "unloaded":
            slot.model, slot.must_unload, slot.keep_s = None, False, None
        self._publish(slot)
        self._changed.notify_all()

    def _publish(self, slot: Slot) -> None:
        if slot.is_removed:
            return
        if slot.state == "loaded" and slot.model:
            self._catalog.put(slot.model)
        else:
            self._catalog.put(replace(slot.entry, state=slot.state, failure=slot.failure))

    def _tend(self) -> None:
        """For ever, unload the models that are idle, or whose last lease has ended."""
        while True:
            self._unload(self._await_unused())
            threading.Timer(SETTLE_S, _release_memory).start()

    def _await_unused(self) -> Slot:
        with self._changed:
            while True:
                for slot in [*self._slots.values()]:
                    self._advance(slot)
                    if slot.state == "unloading" and not slot.users:
                        return slot
                idle = (s for s in self._slots.values() if s.state == "loaded" and not s.users)
                expires_at = min((slot.expires_at for slot in idle), default=math.inf)
                self._changed.wait(min(expires_at - time.monotonic(), threading.TIMEOUT_MAX))

    def _unload(self, slot: Slot) -> None:
        assert slot.model
        slot.model.unload()
        with self._changed:
            self._set_state(slot, "unloaded")
            self._advance(slot)

    def _load(self, slot: Slot) -> None:
        entry, failure = slot.entry, INTERNAL_ERROR
        try:
            self._load_with_room(slot, entry.settings)
            return
        except _UnwantedError:
            failure = ""
        except (FatalError, OSError, EngineGoneError) as error:
            failure = "" if slot.is_abandoned else str(error)
            if failure:
                log.error("error: cannot load %s: %s", entry.name, failure)
        except Exception:
            log.exception("cannot load %s", entry.name)
        with self._changed:
            if failure and not (slot.must_unload and slot.entry.settings != entry.settings):
                slot.failure, slot.failed_at = failure, time.monotonic()
                slot.turn_away(slot.load_error)
            elif not slot.is_wanted:
                slot.turn_away(slot.no_room_error)
            self._set_state(slot, "unloaded")
            self._advance(slot)

    def _load_with_room(self, slot: Slot, settings: Settings) -> None:
        started_at = time.monotonic()
        found = self._loader.find(settings)  # first, so that nothing is evicted for a typo
        while True:
            with self._turn:
                if model := self._try_loading(slot, found):
                    log.info("loaded %s in %.1f s", slot.entry.name, time.monotonic() - started_at)
                    log_model(model)
                    with self._changed:
                        self._adopt(slot, model)
                        self._advance(slot)
                    return
            self._evict_for(slot)

    def _try_loading(self, slot: Slot, found: Found) -> LocalModel | None:
        """Return None if another model must make room first."""
        with self._changed:
            if slot.is_abandoned:
                raise _UnwantedError
            num_evictable = len(self._list_evictable())
            others = [each for each in self._slots.values() if each is not slot]
            leaves_room = bool(self.settings.models_dir) or slot.is_on_demand
            leaves_room |= any(
                s.is_on_demand or s.must_load or s.state == "loading" for s in others
            )
        if slot.is_on_demand and 0 < self.settings.models_max <= num_evictable:
            return None
        try:
            return self._loader.load(
                found, leaves_room, num_evictable > 0, lambda: slot.is_abandoned
            )
        except LoadError as error:
            if error.lacks_room and num_evictable:
                return None
            raise

    def _adopt(self, slot: Slot, model: LocalModel) -> None:
        entry = slot.entry
        settings = model.settings if slot.must_unload else entry.settings
        slot.model = replace(
            model, name=entry.name, settings=settings, metrics=entry.metrics, created=entry.created
        )
        if not slot.must_unload:
            slot.entry = _entry_of(slot.model)
        # The waiting requests get their leases now, or the next load might evict it before that.
        slot.users, slot.waiting, slot.last_used_at = {*slot.waiting}, {}, time.monotonic()
        self._set_state(slot, "loaded")

    def _list_evictable(self) -> list[Slot]:
        """Return the models in memory that may make room, in the order in which they would."""
        in_memory = (slot for slot in self._slots.values() if slot.model)
        slots = (slot for slot in in_memory if slot.is_on_demand or slot.state == "unloading")
        return sorted(slots, key=lambda s: (bool(s.users), s.state == "loaded", s.last_used_at))

    def _evict_for(self, slot: Slot) -> None:
        """Unload the least recently used idle model, or else wait for a busy one's requests."""
        with self._changed:
            if not (victim := next(iter(self._list_evictable()), None)):
                return
            while victim.model:
                if not slot.is_wanted:
                    raise _UnwantedError
                self._retire(victim, f"{slot.entry.name} needs the room")
                self._changed.wait(POLL_S)


def current_residency() -> Residency:
    residency: Residency = flask.current_app.extensions["residency"]
    return residency


def _release_memory() -> None:
    gc.collect()
    return_freed_memory()


def _entry_of(model: LocalModel | UnloadedModel) -> UnloadedModel:
    if isinstance(model, UnloadedModel):
        return model
    names = ("name", "role", "settings", "metrics", "created", "file_sizes")
    return UnloadedModel(
        **{name: getattr(model, name) for name in names}, has_tower=model.sees_images
    )
