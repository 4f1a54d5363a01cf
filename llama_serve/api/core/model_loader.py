"""Loads one local model: on the ranks, by asking rank 0, or in a transformers worker."""

import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from llama_serve.api.core.catalog import LocalModel, ServedModel, UnloadedModel, measure_files
from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.vision.model import Vision, start_tower
from llama_serve.api.core.vision.tower import Tower
from llama_serve.api.core.worker_client import start_worker_model
from llama_serve.config.settings import UNNAMED, Role, Settings
from llama_serve.errors import FatalError, LoadError, needs_more_room
from llama_serve.files.model_kind import recognise
from llama_serve.files.on_disk import find_on_disk
from llama_serve.files.towers import seems_to_have_tower
from llama_serve.host import available_memory_bytes, total_memory_bytes
from llama_serve.ipc.messages import Failed, Kind, Load, Locate, Open, Ready, Result
from llama_serve.text.load import ModelText, read_served_text

# Rather than give a model a KV cache smaller than half of this, another model is unloaded.
ROOMY_TOKENS = 8192

log = logging.getLogger(__name__)


class Found(NamedTuple):
    load: Load
    settings: Settings
    text: ModelText | None  # of a decoder


class ModelLoader:
    """Its methods raise FatalError for a model that cannot be loaded."""

    def __init__(self, link: EngineLink, first_id: int, on_death: Callable[[], None]) -> None:
        self._link = link
        self._ids = itertools.count(first_id)
        self._on_death = on_death

    def find(self, settings: Settings) -> Found:
        """Find the model's files, which may take a download. Any number of threads may call it."""
        load = _unless_failed(self._link.ask(Locate(next(self._ids), settings)))
        assert isinstance(load, Load)
        return Found(load, settings, read_text(load, settings) if load.kind == "decoder" else None)

    def load(
        self, found: Found, leaves_room: bool, can_evict: bool, is_abandoned: Callable[[], bool]
    ) -> LocalModel:
        """Load a model while serving. One thread at a time may call it."""
        load, settings, text = found
        if not text:
            size = sum(measure_files(Path(load.folder)).values())
            if can_evict and available_memory_bytes() < size <= total_memory_bytes():
                raise LoadError(f"{load.name} is larger than the free memory", lacks_room=True)
            model = self.start_worker(load, settings, is_abandoned)
            model.drop_word_cache()
            return model
        text.tokenizer.drop_word_cache()
        order = Open(next(self._ids), settings, leaves_room, ROOMY_TOKENS if can_evict else 0)
        tower = start_tower(load, settings, text.tokenizer, is_abandoned, can_evict)
        try:  # The ranks size the KV cache from the memory that the tower has left.
            ready = _unless_failed(self._link.ask(order))
        except BaseException as error:
            if not (tower and load.tower):
                raise
            tower.close()
            if load.tower.is_required or can_evict or not needs_more_room(error):
                raise
            log.warning("%s serves text alone: beside its vision tower, %s", load.name, error)
            text_only = found._replace(load=structs.replace(load, tower=None))
            return self.load(text_only, leaves_room, can_evict, is_abandoned)
        assert isinstance(ready, Ready)
        return self.make_decoder(load, settings, text, tower, order.id, ready)

    def start_worker(
        self, load: Load, settings: Settings, is_abandoned: Callable[[], bool]
    ) -> LocalModel:
        log.info("loading %s in a transformers worker", load.name)
        return start_worker_model(load, settings, self._on_death, is_abandoned)

    def make_decoder(
        self,
        load: Load,
        settings: Settings,
        text: ModelText,
        tower: Tower | None,
        model_id: int,
        ready: Ready,
    ) -> ServedModel:
        def unload() -> None:
            if tower:
                tower.close()
            self._link.unload(model_id)

        if tower:
            text = replace(text, prompts=replace(text.prompts, image_markers=tower.ready.markers))
        return ServedModel(
            name=load.name,
            role=settings.role or "chat",
            settings=settings,
            folder=load.folder,
            limits=ready,
            link=self._link,
            index=model_id,
            file_sizes=measure_files(Path(load.folder)),
            unload=unload,
            text=text,
            vision=Vision.of(tower, self._link, model_id, ready) if tower else None,
        )


def read_text(load: Load, settings: Settings) -> ModelText:
    """Read a decoder's tokenizer and chat template."""
    try:
        return read_served_text(Path(load.folder), settings, load.adapter_folder)
    except (FatalError, OSError) as error:
        raise FatalError(f"{load.name}: {error}") from None


def describe_unloaded(settings: Settings) -> UnloadedModel:
    """Return what can be known of a model without loading or downloading it."""
    given = settings.model or settings.ckpt_dir or ""
    name, role, sizes = given or UNNAMED, settings.role, {}
    has_tower = bool(settings.mmproj)
    with suppress(FatalError, OSError):  # Its load will report that.
        if given and (place := find_on_disk(given)):
            name, sizes = place.name, measure_files(place.folder)
            role = role or role_of(recognise(place.folder, None))
            has_tower = has_tower or seems_to_have_tower(place.folder)
    return UnloadedModel(
        name=settings.alias or name,
        role=role or "chat",
        settings=settings,
        is_role_known=bool(role),
        file_sizes=sizes,
        has_tower=has_tower and not settings.no_mmproj,
    )


def role_of(kind: Kind) -> Role:
    return kind if kind in ("embedding", "rerank") else "chat"


def _unless_failed(result: Result) -> Result:
    if isinstance(result, Failed):
        raise LoadError(result.reason, result.lacks_room)
    return result
