"""Starts the transformers worker for a model, ends it, and reports if it dies."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from llama_serve.api.core.catalog import LocalModel, ServedModel, measure_files
from llama_serve.api.core.embedding import EncoderModel
from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.worker_process import WorkerProcess
from llama_serve.config.settings import Settings
from llama_serve.ipc.messages import FromWorker, Load, Ready, Vocabulary
from llama_serve.text.load import read_worker_text
from llama_serve.text.tokenizers.pairs import EncoderText


def start_worker_model(
    load: Load,
    settings: Settings,
    on_death: Callable[[], None],  # called once the model's link has its `failure`
    is_abandoned: Callable[[], bool],  # polled during loading, which may take minutes
) -> LocalModel:
    """Start a worker, and wait until its weights are loaded."""
    worker = WorkerProcess(load.name, FromWorker)
    with worker.loading(load, settings):
        model = _load(worker, load, settings, is_abandoned)
    link, is_unloaded = model.link, threading.Event()

    def deliver() -> None:
        with suppress(EOFError):
            link.deliver_outputs()
        link.close(worker.wait())
        if not is_unloaded.is_set():
            on_death()

    def unload() -> None:
        is_unloaded.set()
        worker.kill()
        delivery.join()

    delivery = threading.Thread(target=deliver, name=f"outputs of {load.name}", daemon=True)
    delivery.start()
    return replace(model, file_sizes=measure_files(Path(load.folder)), unload=unload)


def _load(
    worker: WorkerProcess, load: Load, settings: Settings, is_abandoned: Callable[[], bool]
) -> LocalModel:
    vocabulary = worker.expect(Vocabulary, is_abandoned)
    make: Callable[..., LocalModel]
    if load.kind in ("embedding", "rerank"):
        encoder = EncoderText(vocabulary)
        make = partial(EncoderModel, role=load.kind, encoder=encoder)
    else:
        text = read_worker_text(Path(load.folder), settings, vocabulary.tokenizer_json, load.kind)
        make = partial(ServedModel, role=settings.role or "chat", text=text)
    limits, link = worker.expect(Ready, is_abandoned), EngineLink(worker.pipe)
    return make(name=load.name, settings=settings, folder=load.folder, limits=limits, link=link)
