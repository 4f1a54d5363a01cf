"""waitress, set up for many long streams."""

import contextlib
import resource
import socket
import threading
from collections.abc import Sized
from typing import cast

from waitress.server import BaseWSGIServer, create_server

from llama_serve.api.app import Facade

SPARE_THREADS = 16  # never given to a generation, so that probes and refusals are always served


def start_server(facade: Facade, listener: socket.socket) -> BaseWSGIServer:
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
