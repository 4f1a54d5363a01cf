"""Ranks and helper processes for tests, forked from a process that has only imported torch.

Importing torch takes seconds, and a fork is instant. tests/e2e uses the real torchrun.
"""

import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tests.support.ports import free_port

# None of these may import Triton, which reads TRITON_INTERPRET when it is imported.
multiprocessing.set_forkserver_preload([__name__, "fairscale", "tests.support.drive"])


def on_ranks(num_ranks, function, *arguments):
    """Call `function` on every rank, in torchrun's environment, and return rank 0's result."""
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"WORLD_SIZE": num_ranks, "LOCAL_WORLD_SIZE": num_ranks}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result")
        torch.multiprocessing.start_processes(
            _run_rank,
            (variables, file, function, arguments),
            num_ranks,
            daemon=True,
            start_method="forkserver",
        )
        return torch.load(file, weights_only=False)


def helper(**variables):
    """Return a one-process executor that sets these environment variables before other imports."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _set_up, [variables])


def _run_rank(rank, variables, file, function, arguments):
    _set_up(variables | {"RANK": rank, "LOCAL_RANK": rank})
    # Ranks outnumber cores. Without SCHED_BATCH, gloo's polling thread can preempt the thread that
    # holds a lock, and then spin on that lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    result = function(*arguments)
    if rank == 0:
        torch.save(result, file)


def _set_up(variables):
    gc.freeze()  # A collection would touch, and so copy, all the memory shared with the parent.
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
