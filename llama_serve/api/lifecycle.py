"""The API server's start and stop: loading the models, announcing them, and draining requests."""

import contextlib
import itertools
import logging
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

from llama_serve.api.app import ApiServer
from llama_serve.api.core.catalog import Model
from llama_serve.api.core.model_loader import ModelLoader, describe_unloaded, read_text
from llama_serve.api.core.summary import log_model
from llama_serve.api.core.vision.model import start_tower
from llama_serve.api.gateway import close_remote_models, remote_model
from llama_serve.api.http.cors import is_loopback
from llama_serve.api.http.waitress import Server
from llama_serve.config.settings import Settings
from llama_serve.ipc.messages import Failed, Load, Loaded, Ready, ToApiServer
from llama_serve.ipc.pipe import Pipe
from llama_serve.ipc.port import url_of
from llama_serve.logs import count, flush_log

FLUSH_TIMEOUT_S = 2.0  # for aborted requests to be charged and their errors sent
POLL_S = 0.02

log = logging.getLogger(__name__)


def load_models(pipe: Pipe[ToApiServer], loader: ModelLoader, settings: Settings) -> list[Model]:
    """Load the models in step with rank 0, and return them in the order of `settings.models`."""
    prepared = [_prepare(pipe, loader, own) for own in settings.models]
    models: list[Model] = []
    decoder_ids = itertools.count()
    for model in prepared:
        if isinstance(model, Model):
            models.append(model)
            continue
        ready = pipe.receive()
        assert isinstance(ready, Ready)
        models.append(model(next(decoder_ids), ready))
    return models


def _prepare(
    pipe: Pipe[ToApiServer], loader: ModelLoader, settings: Settings
) -> Model | Callable[[int, Ready], Model]:
    """Answer the model's Load. For a decoder, return a factory that awaits its id and limits."""
    if settings.upstreams:
        return remote_model(settings)
    if not settings.loads_with_ranks:
        return describe_unloaded(settings)
    load = pipe.receive()
    assert isinstance(load, Load)
    model: Model | Callable[[int, Ready], Model]
    # Rank 0 sends nothing until it has an answer, so a readable pipe means that it has exited.
    if load.kind == "decoder":
        text = read_text(load, settings)
        tower = start_tower(load, settings, text.tokenizer, is_abandoned=pipe.poll)
        model = partial(loader.make_decoder, load, settings, text, tower)
    else:
        model = loader.start_worker(load, settings, is_abandoned=pipe.poll)
    pipe.send(Loaded())
    return model


def report_failure(pipe: Pipe[ToApiServer], reason: str) -> None:
    """Send `reason` to rank 0, which prints it and ends the server, unless rank 0 has exited."""
    with contextlib.suppress(EOFError):
        pipe.send(Failed(reason))


def announce(models: Sequence[Model], settings: Settings, listener: socket.socket) -> None:
    """Log where the server listens, and a line for each model."""
    log.info("serving at %s", url_of(listener))
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        log_model(model, width)
    if settings.takes_members:
        log.info("  and the models of servers that register")
    if not (is_loopback(listener.getsockname()[0]) or settings.needs_key):
        log.warning(
            "WARNING: anyone who can reach this port may use the server; set --api_key or "
            "--database, or listen on --host 127.0.0.1"
        )
    flush_log()  # These lines must be out before /health says that the server is ready.


def shut_down(api: ApiServer, server: Server, timeout_s: float = 0) -> None:
    """Drain the server. A request that outlasts `timeout_s` gets 503 or an error event."""
    api.is_closing = api.residency.is_closing = True
    if timeout_s and api.num_requests:
        waited_for = count(api.num_requests, "request")
        log.info("stopping: waiting up to %g s for %s", timeout_s, waited_for)
    _wait_while(lambda: api.num_requests > 0 or server.is_sending(), timeout_s)
    api.residency.close()
    close_remote_models()
    _wait_while(lambda: server.is_answering() or server.is_sending(), FLUSH_TIMEOUT_S)


def _wait_while(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while condition() and time.monotonic() < deadline:
        time.sleep(POLL_S)
