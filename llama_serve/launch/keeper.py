"""Keeps a node's snapshot of the settings across the restarts of plain `torchrun --max_restarts`.

No rank outlives a restart, a file would outlive the server, and torchrun's store is open to the
network. So the node's first rank starts a small process, the keeper, that holds the snapshot in a
file in memory until torchrun ends. It tells the file's path over an abstract Unix socket, to
processes of its own user only.
"""

import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from llama_serve.config.snapshot import share
from llama_serve.errors import FatalError

POLL_S = 0.05  # for a rank that waits for the keeper
WATCH_S = 0.5  # for the keeper, between looks at torchrun
TIMEOUT_S = 60
_CREDENTIALS = struct.Struct("iII")  # Linux's struct ucred: pid, uid, gid


def fetch(take_snapshot: Callable[[], bytes]) -> str:
    """Return the path of this node's snapshot. At the first start, its first rank takes it."""
    # torchrun makes each rank a session leader, or the script that a rank is wrapped in.
    torchrun = psutil.Process(os.getsid(0) or None).ppid()
    # Containers may share a network, and so these addresses, while their process ids repeat.
    address = f"\0llama_serve/{Path('/proc/self/ns/pid').stat().st_ino}/{torchrun}"
    deadline = time.monotonic() + TIMEOUT_S
    while not (path := _ask(address)):
        if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) or time.monotonic() > deadline:
            raise FatalError("cannot restart without the first start's settings; rerun torchrun")
        if os.environ["LOCAL_RANK"] == "0":
            _start(address, torchrun, take_snapshot())
        else:
            time.sleep(POLL_S)
    return path.decode()


def _ask(address: str) -> bytes:
    """Return the keeper's answer, or nothing if there is no keeper."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.settimeout(TIMEOUT_S)
        connection.connect(address)
        if not _is_own_user(connection):
            raise FatalError(f"another user's process holds the Unix socket @{address[1:]}")
        with connection.makefile("rb") as stream:
            return stream.read()
    return b""


def _start(address: str, torchrun: int, snapshot: bytes) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        subprocess.run(
            [sys.executable, "-m", __name__, str(listener.fileno()), str(torchrun)],
            input=snapshot,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # torchrun ends a rank by signalling its process group.
            check=True,
        )


def _keep(listener: socket.socket, torchrun: psutil.Process, snapshot: bytes) -> None:
    path = share(snapshot).encode()
    listener.settimeout(WATCH_S)
    with suppress(psutil.NoSuchProcess):
        while torchrun.is_running() and torchrun.status() != psutil.STATUS_ZOMBIE:
            with suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(TIMEOUT_S)
                if _is_own_user(connection):
                    connection.sendall(path)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


if __name__ == "__main__":
    fd, pid = map(int, sys.argv[1:])
    arguments = socket.socket(fileno=fd), psutil.Process(pid), sys.stdin.buffer.read()
    if not os.fork():  # The parent exits, which tells the rank that the keeper is ready.
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # Hold no pipe of torchrun's open.
        _keep(*arguments)
