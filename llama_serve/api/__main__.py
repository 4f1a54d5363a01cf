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
from collections.abc import Sized
from pathlib import Path
from typing import cast

from waitress.server import BaseWSGIServer, create_server

from llama_serve.api.app import Facade
from llama_serve.api.link import EngineLink
from llama_serve.api.model import ServedModel
from llama_serve.errors import FatalError
from llama_serve.jobs import Failed, Load, Loaded, Pipe, Ready, Start, ToFacade
from llama_serve.settings import Settings
from llama_serve.text.folder import read_served_text

SPARE_THREADS = 16  # never given to a generation, so that probes and refusals are always served
GC_THRESHOLD = 10_000  # new objects; one step's Outputs may exceed Python's default
FAREWELL_S = 0.7  # for waiting clients to be told that the engine has gone


def main(listen_fd: int, pipe_fd: int) -> None:
    # torchrun signals whole process groups. Rank 0 leads the shutdown, by closing the pipe.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores belong to the model
    logging.getLogger("waitress").setLevel(logging.ERROR)

    pipe: Pipe[ToFacade] = Pipe(pipe_fd, ToFacade)
    start = pipe.receive()
    assert isinstance(start, Start)
    link = EngineLink(pipe)
    facade = Facade(start.settings)
    server = _start_server(facade, socket.socket(fileno=listen_fd))
    try:
        facade.model = _load_model(pipe, link, start.settings)
        gc.freeze()  # All streams wait while the collector walks what is not frozen.
        gc.set_threshold(GC_THRESHOLD)
        link.deliver_outputs()
    finally:
        facade.is_closing = True
        link.close()
        server.task_dispatcher.shutdown(timeout=FAREWELL_S)  # type: ignore[arg-type]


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


def _load_model(pipe: Pipe[ToFacade], link: EngineLink, settings: Settings) -> ServedModel:
    load = pipe.receive()
    assert isinstance(load, Load)
    try:
        text = read_served_text(Path(load.folder), settings)
    except (FatalError, OSError) as error:
        pipe.send(Failed(str(error)))
        while True:  # rank 0 reports it, and closes the pipe
            pipe.receive()
    pipe.send(Loaded())
    limits = pipe.receive()
    assert isinstance(limits, Ready)
    return ServedModel(
        name=load.name,
        role="chat",
        settings=settings,
        folder=load.folder,
        limits=limits,
        link=link,
        text=text,
    )


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # threads that are stuck on a client must not hold up the exit
