"""The key-value store through which the ranks find each other."""

import os
import secrets
import socket
import time
from datetime import timedelta

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

LOOPBACK = "127.0.0.1"
POLL_S = 0.01


def host_on_loopback(port: int = 0) -> TCPStore:
    """TCPStore listens on every interface unless it is handed a socket.

    While this one lives, torch uses it in place of any other that it would host on that port.
    """
    listener = socket.create_server((LOOPBACK, port))
    return TCPStore(
        LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def open_store(timeout: timedelta) -> Store:
    """The one that torchrun's variables name, with nothing in it from before a restart."""
    is_host = os.environ["RANK"] == "0" and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
    is_local = is_host and os.environ["MASTER_ADDR"] == LOOPBACK
    _held = host_on_loopback(int(os.environ["MASTER_PORT"])) if is_local else None
    store, rank, size = next(rendezvous("env://", timeout=timeout))
    # torchrun keeps its store, with the dead ranks' addresses. Nodes may count restarts apart.
    return PrefixStore(_ask_prefix(store, rank) if rank else _deal_prefix(store, size), store)


def _ask_prefix(store: Store, rank: int) -> str:
    store.set(f"ticket/{rank}", ticket := secrets.token_hex(8))
    prefix = store.get(f"answer/{ticket}").decode()
    store.add(f"told/{prefix}", 1)
    return prefix


def _deal_prefix(store: Store, size: int) -> str:
    """A ticket may be a dead rank's, so answer until every living one has been told."""
    prefix = secrets.token_hex(8)
    while store.add(f"told/{prefix}", 0) < size - 1:
        for rank in range(1, size):
            store.set(f"answer/{store.get(f'ticket/{rank}').decode()}", prefix)
        time.sleep(POLL_S)
    return prefix
