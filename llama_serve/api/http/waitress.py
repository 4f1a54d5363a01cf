"""waitress, set up for many long streams, and to keep room for new connections."""

import resource
import socket
import threading
import time
from typing import Any

from waitress import wasyncore
from waitress.server import TcpWSGIServer

from llama_serve.api.app import Facade
from llama_serve.api.http.connection import GRACE_S, MAX_BODY_BYTES, MAX_HEADER_BYTES, Connection
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.threads import Threads

SPARE_THREADS = 16  # never given to a generation, so that probes and refusals are always served
MIN_CONNECTIONS = 1024
FILES_PER_CONNECTION = 2  # A large body goes to a file, and a gateway's request to an upstream.
SWEEP_S = 0.5


def start_server(facade: Facade, listener: socket.socket) -> "Server":
    server = Server(facade, listener)
    threading.Thread(target=server.run, name="http", daemon=True).start()
    return server


class Server(TcpWSGIServer):
    channel_class = Connection
    active_channels: Any  # Connections by descriptor, oldest first, whatever the stubs say

    def __init__(self, facade: Facade, listener: socket.socket) -> None:
        self._read_timeout_s = facade.settings.read_timeout
        wanted = max(MIN_CONNECTIONS, 4 * facade.places.most)
        self._max_connections = _allow_files(FILES_PER_CONNECTION * wanted) // FILES_PER_CONNECTION
        adjustments: dict[str, Any] = {
            # Those beyond our limit are let in to be told so. Beyond this one they must wait.
            "connection_limit": self._max_connections * 5 // 4,
            "backlog": wanted,
            "max_request_header_size": MAX_HEADER_BYTES + 1,
            "max_request_body_size": MAX_BODY_BYTES + 1,
            "recv_bytes": 2**16,  # for each poll, and beside busy streams each poll takes long
            # A thread that blocks here can neither count tokens nor keep to a quota, so streams
            # hold back long before (connection.IS_BEHIND).
            "outbuf_high_watermark": 2**26,
            "channel_request_lookahead": 1,  # keep reading during a request, to notice a disconnect
            "clear_untrusted_proxy_headers": False,  # origins.py reads X-Forwarded-Host
            "log_socket_errors": False,
            "ident": "llama_serve",
        }
        address: Any = (listener.family, listener.type, listener.proto, listener.getsockname())
        threads: Any = Threads(facade.places.most + SPARE_THREADS)
        super().__init__(
            facade.app,
            _sock=listener,
            dispatcher=threads,
            sockinfo=address,
            bind_socket=False,
            **adjustments,
        )

    def run(self) -> None:
        sweep_at = 0.0
        while True:
            # select() ends at 1,024 descriptors. None may be closed in the middle of a round.
            wasyncore.loop(SWEEP_S, use_poll=True, map=self._map, count=1)  # type: ignore[attr-defined]
            if time.monotonic() >= sweep_at:
                sweep_at, now = time.monotonic() + SWEEP_S, time.time()
                for connection in self.connections():
                    connection.check_time(now, self._read_timeout_s)
            if len(self.active_channels) > self._max_connections:
                self._make_room()

    def maintenance(self, now: int) -> None:
        """`run` sees to it."""

    def handle_accept(self) -> None:
        """waitress takes one connection per poll, and beside busy streams each poll takes long."""
        num_open = -1
        while len(self.active_channels) > num_open and self.readable():
            num_open = len(self.active_channels)
            super().handle_accept()

    def _make_room(self) -> None:
        """The longest idle give way to the newest. If there are too few, those are turned away."""
        now, limit = time.time(), self._max_connections
        idle = [each for each in self.connections() if each.idle_s(now) > GRACE_S]
        idle.sort(key=lambda each: each.last_activity)
        for connection in idle[: len(self.active_channels) - limit]:
            connection.drop()
        for connection in self.connections()[limit:]:
            connection.crowding = ApiError(
                503, f"The server is overloaded with {limit} connections; try again"
            )

    def connections(self) -> list[Connection]:
        """A copy, which any thread may walk while they come and go."""
        return [*self.active_channels.values()]


def _allow_files(num_wanted: int) -> int:
    """Returns how many of them this process may have open."""
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if ceiling != resource.RLIM_INFINITY:
        num_wanted = min(num_wanted, ceiling)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, num_wanted), ceiling))
    return num_wanted
