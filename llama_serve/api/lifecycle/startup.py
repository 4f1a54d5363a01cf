"""The facade's half of the start-up that jobs.py describes: from Loads to the catalog's models."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.model import Model, ServedModel
from llama_serve.api.core.worker_client import start_side_model
from llama_serve.api.gateway import remote_model
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Failed, Load, Loaded, Ready, ToApiServer
from llama_serve.ipc.pipe import Pipe
from llama_serve.text.load import read_served_text


def load_models(pipe: Pipe[ToApiServer], link: EngineLink, settings: Settings) -> list[Model]:
    """In the order of `settings.models`, once all are ready."""
    prepared = [
        remote_model(own) if own.upstreams else _answer_load(pipe, own) for own in settings.models
    ]
    models: list[Model] = []
    num_decoders = 0
    for model in prepared:
        if isinstance(model, Model):
            models.append(model)
            continue
        limits = pipe.receive()
        assert isinstance(limits, Ready)
        models.append(model(limits=limits, link=link, index=num_decoders))
        num_decoders += 1
    return models


def _answer_load(pipe: Pipe[ToApiServer], settings: Settings) -> Model | Callable[..., ServedModel]:
    """A decoder is not complete until the ranks have said what its limits are."""
    load = pipe.receive()
    assert isinstance(load, Load)
    model: Model | Callable[..., ServedModel]
    if load.kind == "decoder":
        try:
            text = read_served_text(Path(load.folder), settings)
        except (FatalError, OSError) as error:
            raise FatalError(f"{load.name}: {error}") from None
        role = settings.role or "chat"
        model = partial(
            ServedModel, name=load.name, role=role, settings=settings, folder=load.folder, text=text
        )
    else:
        # Rank 0 now waits for an answer. All that can come from it is the pipe's end.
        on_death = partial(report_failure, pipe)
        model = start_side_model(load, settings, on_death, is_abandoned=pipe.poll)
    pipe.send(Loaded())
    return model


def report_failure(pipe: Pipe[ToApiServer], reason: str) -> None:
    """Rank 0 prints it and ends the server, unless it has gone already."""
    with contextlib.suppress(EOFError):
        pipe.send(Failed(reason))
