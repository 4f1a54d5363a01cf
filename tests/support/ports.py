"""Ports for processes that will take seconds to bind them, while other tests are running."""

import socket


def free_port():
    """It is left in TIME_WAIT: for a minute, only a server that asks for it by number gets it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]
