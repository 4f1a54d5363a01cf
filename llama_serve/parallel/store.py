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
# After a timeout, torch's NCCL watchdog sets this key, outside all prefixes. Any rank that sees it
# takes the job for failed, and aborts minutes later (kStoreDumpKey in ProcessGroupNCCL.hpp).
DUMP_KEY = "exception_dump"


def host_on_loopback(port: int = 0) -> TCPStore:
    """Host a TCPStore on loopback only. Unless handed a socket, it listens on every interface.

    While the returned store lives, torch reuses it in place of hosting another on that port.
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
    """Open the store that torchrun's variables name, under a prefix that is new for each start."""
    is_host = os.environ["RANK"] == "0" and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
    is_local = is_host and os.environ["MASTER_ADDR"] == LOOPBACK
    _held = host_on_loopback(int(os.environ["MASTER_PORT"])) if is_local else None
    store, rank, size = next(rendezvous("env://", timeout=timeout))
    # torchrun's store survives a restart, with the dead ranks' addresses in it. The restart count
    # cannot serve as the prefix, because it may differ between nodes.
    if rank:
        return PrefixStore(_ask_prefix(store, rank), store)
    prefix = _announce_prefix(store, size)
    store.delete_key(DUMP_KEY)  # Every rank is new by now, so no old one can set it again.
    return PrefixStore(prefix, store)


def _ask_prefix(store: Store, rank: int) -> str:
    store.set(f"ticket/{rank}", ticket := secrets.token_hex(8))
    prefix = store.get(f"answer/{ticket}").decode()
    store.add(f"told/{prefix}", 1)
    return prefix


def _announce_prefix(store: Store, size: int) -> str:
    """Choose a prefix, on rank 0, and tell it to the other ranks.

    The store survives restarts and may hold stale requests, so keep answering until every current
    rank acknowledges.
    """
    prefix = secrets.token_hex(8)
    while store.add(f"told/{prefix}", 0) < size - 1:
        for rank in range(1, size):
            store.set(f"answer/{store.get(f'ticket/{rank}').decode()}", prefix)
        time.sleep(POLL_S)
    return prefix
