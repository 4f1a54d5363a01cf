"""One rank of the checks: runs each that the supervisor sends, and answers with its result.

usage: python -m llama_serve.check.worker CONNECTION_FD
"""

import faulthandler
import gc
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from llama_serve.check.rig import Rig, Target
from llama_serve.check.table import Result
from llama_serve.engine.startup.backend import explain
from llama_serve.errors import FatalError
from llama_serve.parallel.watchdog import Watchdog


def work(supervisor: Connection) -> None:
    """Each answer also says whether this process is fit for another check."""
    rig = None
    while True:
        target, num_stages, check = supervisor.recv()
        try:
            rig = rig or _set_up(target, num_stages, supervisor)
            torch.manual_seed(0)
            result = check(rig)
            rig.tidy()
            is_fit = True
        except Exception as error:
            if not isinstance(error, FatalError):
                traceback.print_exc()
            result, is_fit = Result("FAILED", explain(error)), False
        supervisor.send((result, is_fit or _can_go_on(rig)))


def _set_up(target: Target, num_stages: int, supervisor: Connection) -> Rig:
    if target.backend == "cuda":
        import triton

        # A first run compiles for minutes, which must not pass for a hang.
        triton.knobs.compilation.listener = lambda **_: supervisor.send(None)
    return Rig(target, int(os.environ["RANK"]), num_stages)


def _can_go_on(rig: Rig | None) -> bool:
    if rig is None or rig.group.world_size > 1:  # Another rank may be waiting in a collective.
        return False
    try:
        rig.let_go()
    except RuntimeError:
        return False
    return True


def _end(_reason: str | None = None) -> NoReturn:
    """With any compiler that we started: the supervisor gave us a process group of our own."""
    os.killpg(os.getpid(), signal.SIGKILL)
    raise AssertionError("unreachable")


if __name__ == "__main__":
    Watchdog(_end)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    gc.freeze()  # Spares each check's collection the modules' objects.
    try:
        with torch.inference_mode():
            work(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        _end()
