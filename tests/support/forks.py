"""Ranks and helpers for the tests, forked from a process that has imported torch and used none.

An import of torch takes seconds, and a fork takes none. tests/e2e has the real torchrun.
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
    """What rank 0 returns, when every rank calls `function` in torchrun's environment."""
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
    """An executor with one process, which has these variables set before it imports more."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _set_up, [variables])


def _run_rank(rank, variables, file, function, arguments):
    _set_up(variables | {"RANK": rank, "LOCAL_RANK": rank})
    # Ranks outnumber cores. If gloo's polling thread may preempt, it spins on its victim's lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    result = function(*arguments)
    if rank == 0:
        torch.save(result, file)


def _set_up(variables):
    gc.freeze()  # A collection would walk, and so copy, all that the fork has shared.
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
