"""The facade's life: `python -m llama_serve.api LISTEN_FD PIPE_FD`, started by rank 0.

The main thread reads the pipe, from Start until it closes; waitress serves in other threads.
"""

import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sized
from typing import cast

from waitress.server import BaseWSGIServer, create_server

from llama_serve.api.app import Facade
from llama_serve.api.gateway import RemoteModel, register_with_gateway
from llama_serve.api.link import EngineLink
from llama_serve.api.model import LocalModel
from llama_serve.api.startup import load_models, report_failure
from llama_serve.errors import FatalError, InputError, first_line
from llama_serve.jobs import Pipe, Start, ToFacade

SPARE_THREADS = 16  # never given to a generation, so that probes and refusals are always served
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
    server = _start_server(facade, listener)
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


def _start_server(facade: Facade, listener: socket.socket) -> BaseWSGIServer:
    max_connections = 4 * facade.max_requests  # idle keep-alive connections count too
    max_files, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # the ceiling is lower
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(max_files, 2 * max_connections), ceiling))
    server = create_server(
        facade.app,
        sockets=[listener],
        threads=facade.max_requests + SPARE_THREADS,
        connection_limit=max_connections,
        backlog=max_connections,
        asyncore_use_poll=True,  # select() ends at 1,024 descriptors
        channel_request_lookahead=1,  # keep reading during a request, to notice a disconnect
        outbuf_high_watermark=2**20,  # past this, a slow client's tokens gather into fewer events
        log_socket_errors=False,
        ident="llama_serve",
    )
    assert isinstance(server, BaseWSGIServer)
    _accept_in_bursts(server)
    threading.Thread(target=server.run, name="http", daemon=True).start()
    return server


def _accept_in_bursts(server: BaseWSGIServer) -> None:
    """waitress takes one connection per poll, and beside busy streams each poll takes long."""
    accept_one = server.handle_accept
    channels = cast(Sized, server.active_channels)  # a dict, whatever the stubs say

    def accept_all() -> None:
        num_open = -1
        while len(channels) > num_open and server.readable():
            num_open = len(channels)
            accept_one()

    server.handle_accept = accept_all  # type: ignore[method-assign]


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # threads that are stuck on a client must not hold up the exit
