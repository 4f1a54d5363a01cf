"""Starts the transformers worker for a model, ends it, and reports if it dies."""

import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from llama_serve.api.core.catalog import LocalModel, ServedModel, measure_files
from llama_serve.api.core.embedding import EncoderModel
from llama_serve.api.core.engine_client import POLL_S, EngineLink
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, LoadError
from llama_serve.ipc.messages import Failed, FromWorker, Load, Ready, Start, Vocabulary
from llama_serve.ipc.pipe import Pipe
from llama_serve.text.load import read_worker_text
from llama_serve.text.tokenizers.pairs import EncoderText

_Answer = TypeVar("_Answer")


def start_worker_model(
    load: Load,
    settings: Settings,
    on_death: Callable[[], None],  # called once the model's link has its `failure`
    is_abandoned: Callable[[], bool],  # polled during loading, which may take minutes
) -> LocalModel:
    """Start a worker, and wait until its weights are loaded. It exits when its pipe closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "llama_serve.hf_worker", str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    pipe: Pipe[FromWorker] = Pipe(ours.detach(), FromWorker)
    try:
        model = _load(pipe, load, settings, is_abandoned)
    except BaseException as error:
        pipe.close()
        if not isinstance(error, EOFError):
            process.kill()
        cause = _cause_of_death(load, process)  # Its memory is free only once it has exited.
        if isinstance(error, EOFError):
            raise LoadError(cause, lacks_room=process.returncode == -signal.SIGKILL) from None
        raise
    link, is_unloaded = model.link, threading.Event()

    def deliver() -> None:
        with suppress(EOFError):
            link.deliver_outputs()
        pipe.close()
        link.close(_cause_of_death(load, process))
        if not is_unloaded.is_set():
            on_death()

    def unload() -> None:
        is_unloaded.set()
        process.kill()
        delivery.join()

    delivery = threading.Thread(target=deliver, name=f"outputs of {load.name}", daemon=True)
    delivery.start()
    return replace(model, file_sizes=measure_files(Path(load.folder)), unload=unload)


def _load(
    pipe: Pipe[FromWorker], load: Load, settings: Settings, is_abandoned: Callable[[], bool]
) -> LocalModel:
    pipe.send(Start(settings))
    pipe.send(load)
    vocabulary = _expect(pipe, Vocabulary, is_abandoned)
    make: Callable[..., LocalModel]
    if load.kind in ("embedding", "rerank"):
        encoder = EncoderText(vocabulary)
        make = partial(EncoderModel, role=load.kind, encoder=encoder)
    else:
        text = read_worker_text(Path(load.folder), settings, vocabulary.tokenizer_json, load.kind)
        make = partial(ServedModel, role=settings.role or "chat", text=text)
    limits, link = _expect(pipe, Ready, is_abandoned), EngineLink(pipe)
    return make(name=load.name, settings=settings, folder=load.folder, limits=limits, link=link)


def _expect(
    pipe: Pipe[FromWorker], kind: type[_Answer], is_abandoned: Callable[[], bool]
) -> _Answer:
    while not pipe.poll(POLL_S):
        if is_abandoned():
            raise FatalError("it was stopped while it loaded")
    answer = pipe.receive()
    if isinstance(answer, Failed):
        raise LoadError(answer.reason, answer.lacks_room)
    assert isinstance(answer, kind)
    return answer


def _cause_of_death(load: Load, process: subprocess.Popen[bytes]) -> str:
    status = process.wait()
    if status >= 0:
        return f"the process that runs {load.name} has ended with status {status}"
    hint = "; was memory short?" if status == -signal.SIGKILL else ""
    return f"the process that runs {load.name} was killed by {signal.Signals(-status).name}{hint}"
