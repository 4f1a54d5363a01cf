"""SIGHUP has two meanings: an admin asks for a reload, or the server's terminal has gone."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

import psutil

SETTLE_S = 0.3  # A shell may pass the signal on just before its terminal closes.
WATCH_S = 2.0  # A server that has outlived its terminal this long was disowned, and is a daemon.


@contextmanager
def handling_hangups() -> Iterator[None]:
    """In the launcher, pass SIGHUP on to the API server, or stop if it came from the terminal."""
    signals: SimpleQueue[int] = SimpleQueue()
    previous = signal.signal(signal.SIGHUP, lambda number, _: signals.put(number))
    outlives_terminal = previous == signal.SIG_IGN  # under nohup
    arguments = signals, _open_terminals(), outlives_terminal
    threading.Thread(target=_listen, args=arguments, name="hangup", daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)
        signals.put(0)


def _open_terminals() -> list[int]:
    """Return descriptors of this process's terminal. Once it has gone, they are no terminal's."""
    terminals = [fd for fd in (0, 1, 2) if os.isatty(fd)]
    with suppress(OSError):  # There is none.
        terminals.append(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    return terminals


def _listen(signals: SimpleQueue[int], terminals: list[int], outlives_terminal: bool) -> None:
    is_orphaned = False
    while True:
        try:
            if not signals.get(timeout=WATCH_S if terminals else None):
                return
        except Empty:
            terminals = [] if is_orphaned else terminals
            is_orphaned = not all(map(os.isatty, terminals))
            continue
        time.sleep(SETTLE_S if terminals else 0)
        if all(map(os.isatty, terminals)):
            threading.Thread(target=_ask_for_reload, name="reload", daemon=True).start()
        elif not outlives_terminal:
            os.kill(os.getpid(), signal.SIGTERM)


def _ask_for_reload() -> None:
    """Signal the API server. While the ranks start, wait until there is one that can take it."""
    while True:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if (
                    process.cmdline()[1:3] == ["-m", "llama_serve.api"]
                    and process.num_threads() > 1
                ):
                    process.send_signal(signal.SIGHUP)
                    return
        time.sleep(SETTLE_S)
