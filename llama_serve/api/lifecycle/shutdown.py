"""The facade's half of a stop: let requests finish, end the rest, and get the last bytes out."""

import logging
import time
from collections.abc import Callable

from llama_serve.api.app import Facade
from llama_serve.api.core.model import LocalModel
from llama_serve.api.gateway import RemoteModel
from llama_serve.api.http.waitress import Server
from llama_serve.logs import count

FAREWELL_S = 2.0  # at most, for ended requests to be charged and their clients told
POLL_S = 0.02

log = logging.getLogger(__name__)


def close(facade: Facade, server: Server, timeout_s: float = 0) -> None:
    """A request that outlasts `timeout_s` gets 503, or its dialect's error event."""

    def is_sending() -> bool:
        return any(each.total_outbufs_len for each in server.connections())

    def is_answering() -> bool:
        return any(each.requests for each in server.connections())

    facade.is_closing = True
    if timeout_s and facade.num_requests:
        waited_for = count(facade.num_requests, "request")
        log.info("stopping: waiting up to %g s for %s", timeout_s, waited_for)
    _wait_while(lambda: facade.num_requests > 0 or is_sending(), timeout_s)
    for model in facade.catalog.models:
        if isinstance(model, LocalModel):
            model.link.close()
        elif isinstance(model, RemoteModel):
            model.close()
    _wait_while(lambda: is_answering() or is_sending(), FAREWELL_S)


def _wait_while(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while condition() and time.monotonic() < deadline:
        time.sleep(POLL_S)
