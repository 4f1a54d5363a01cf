"""The facade's life: `python -m llama_serve.api LISTEN_FD PIPE_FD`, started by rank 0.

The main thread reads the pipe, from Start until it closes; waitress serves in other threads.
"""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterator

from llama_serve.api.app import Facade
from llama_serve.api.gateway import RemoteModel, register_with_gateway
from llama_serve.api.link import EngineLink
from llama_serve.api.model import LocalModel
from llama_serve.api.server import start_server
from llama_serve.api.startup import load_models, report_failure
from llama_serve.errors import FatalError, InputError, first_line
from llama_serve.jobs import Pipe, Start, ToFacade

GC_THRESHOLD = 10_000  # new objects; one step's Outputs may exceed Python's default
FAREWELL_S = 0.7  # for waiting clients to be told that the engine has gone


def main(listen_fd: int, pipe_fd: int) -> None:
    # torchrun signals whole process groups. Rank 0 leads the shutdown, by closing the pipe.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores belong to the model
    logging.basicConfig(format="llama-serve: %(message)s")
    logging.getLogger("waitress").setLevel(logging.ERROR)

    pipe: Pipe[ToFacade] = Pipe(pipe_fd, ToFacade)
    start = pipe.receive()
    assert isinstance(start, Start)
    settings, link = start.settings, EngineLink(pipe)
    with _failure_goes_to_rank_0(pipe):
        facade = Facade(settings)  # opens the database
    listener = socket.socket(fileno=listen_fd)
    server = start_server(facade, listener)
    try:
        with _failure_goes_to_rank_0(pipe):
            for model in load_models(pipe, link, settings):
                facade.catalog.add(model)
            facade.is_loading = False
            if settings.register:
                register_with_gateway(settings, facade.catalog, listener.getsockname()[1])
        gc.freeze()  # All streams wait while the collector walks what is not frozen.
        gc.set_threshold(GC_THRESHOLD)
        link.deliver_outputs()
    finally:
        facade.is_closing = True
        for model in facade.catalog.models:
            if isinstance(model, LocalModel):
                model.link.close()
            elif isinstance(model, RemoteModel):
                model.close()
        server.task_dispatcher.shutdown(timeout=FAREWELL_S)  # type: ignore[arg-type]


@contextlib.contextmanager
def _failure_goes_to_rank_0(pipe: Pipe[ToFacade]) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise
    except Exception as error:
        if not isinstance(error, FatalError | InputError | OSError):  # a bug of ours
            traceback.print_exc()
        report_failure(pipe, first_line(error))
        while True:  # until rank 0 has said it, and closes the pipe
            pipe.receive()


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # threads that are stuck on a client must not hold up the exit
