"""Checks what can be checked, then runs the ranks through torchrun's Python API.

torch is imported late here and in rank.py: it takes seconds, and a bad flag should not wait.
"""

import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec

from llama_serve.config import snapshot
from llama_serve.config.llama_cpp_flags import hide_secrets
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.host import open_nameless_file
from llama_serve.ipc.port import listen
from llama_serve.launch.hangup import handling_hangups
from llama_serve.launch.rank import FAILURES_VARIABLE, PORT_VARIABLE, Failure
from llama_serve.logs import count
from llama_serve.parallel.watchdog import GRACE_S

# A rank that is killed this long after the first failure was frozen: torchrun kills it after 30 s.
FROZEN_S = 20

log = logging.getLogger(__name__)


def launch(settings: Settings, arguments: Sequence[str]) -> None:
    # Until torchrun installs its own handler, no request is running, so SIGTERM exits at once.
    previous = signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        with handling_hangups(), _reserved_port(settings) as port:
            os.environ[snapshot.VARIABLE] = snapshot.share(snapshot.take(settings))
            num_ranks = _check(settings)
            os.environ[PORT_VARIABLE] = str(port)
            _keep_running(settings, num_ranks, arguments)
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _reserved_port(settings: Settings) -> Iterator[int]:
    """Check that the port is free, and yield its number.

    For --port 0, a socket that is bound but not listening keeps the system from giving it away.
    """
    with listen(settings) as probe:
        family, address = probe.family, probe.getsockname()
    with socket.socket(family) as holder:
        if not settings.port:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            holder.bind(address)
        yield address[1]


def _check(settings: Settings) -> int:
    """Returns the number of ranks."""
    from llama_serve.engine.startup.backend import choose_device, count_gpus, list_possible_decoders
    from llama_serve.engine.startup.discover import find_model
    from llama_serve.engine.startup.placement import Ranks
    from llama_serve.parallel.sharding import count_stage_ranks

    count_stage_ranks(settings.ranks or settings.pipeline, settings.pipeline)  # no model's fault
    ranks = Ranks(settings.ranks, settings.ranks)
    decoders = [model for model in settings.start_models if find_model(model, ranks)[1].source]
    decoders += list_possible_decoders(settings)
    num_ranks = settings.ranks or max(map(count_gpus, decoders), default=0) or settings.pipeline
    count_stage_ranks(num_ranks, settings.pipeline)
    choose_device(decoders, num_ranks - 1)  # also for the models that load later
    return num_ranks


def _keep_running(settings: Settings, num_ranks: int, arguments: Sequence[str]) -> None:
    """Run the ranks, and restart them up to --max_restarts times.

    torchrun's own restarts would not log the cause, and would retry a server that can never start.
    """
    from torch.distributed.elastic.multiprocessing import SignalException

    log.info("starting %s", count(num_ranks, "rank"))
    logging.disable(logging.ERROR)  # torchrun's loggers each set their own level.
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Each rank sets its own thread count later.
    # torchrun kills the ranks that are left this long after a signal. Only a frozen one is left.
    timeout_s = math.ceil(settings.shutdown_timeout + GRACE_S)
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(timeout_s)
    num_restarts, limit = 0, settings.max_restarts
    with suppress(SignalException):  # We were asked to stop, and the ranks have.
        while failure := _torchrun(num_ranks, arguments):
            if num_restarts == limit or not (num_restarts or failure.is_retryable):
                raise FatalError(failure.reason)
            num_restarts += 1
            log.critical("error: %s", failure.reason)
            log.critical("starting the ranks again (%d of %d)", num_restarts, limit)


def _torchrun(num_ranks: int, arguments: Sequence[str]) -> Failure | None:
    """Run the ranks once, until they exit. No named file is made, so even SIGKILL leaves none.

    The ranks take their settings from the snapshot. `arguments` only label them, as in `ps`.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, LogsDest
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from llama_serve.parallel.store import host_on_loopback

    class NoLogs(DefaultLogsSpecs):
        def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
            """torchrun would tail /dev/null, in threads that a third Ctrl-C leaves running."""
            return replace(super().reify(envs), tee_stdouts={}, tee_stderrs={})

    store = host_on_loopback()  # on any free port, so that servers can run side by side
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=num_ranks,
        run_id="llama_serve",
        rdzv_backend="static",
        rdzv_endpoint=f"{store.host}:{store.port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
        logs_specs=NoLogs(log_dir=os.devnull),
        signals_to_handle="SIGTERM,SIGINT,SIGQUIT",  # SIGHUP is ours.
    )
    with os.fdopen(open_nameless_file(), "rb") as reports:
        os.environ[FAILURES_VARIABLE] = f"/proc/{os.getpid()}/fd/{reports.fileno()}"
        try:
            elastic_launch(config, sys.executable)("-m", "llama_serve", *hide_secrets(arguments))
        except ChildFailedError as error:
            return _explain(error.failures, reports.readline())
    return None


def _explain(exits: Mapping[int, Any], first_report: bytes) -> Failure:
    """Return the cause of a failure: a rank that a signal killed, else the first report."""
    failed_at = min(each.timestamp for each in exits.values())
    for rank, each in exits.items():
        name = each.signal_name()
        if each.exitcode < 0 and name != "SIGTERM" and each.timestamp < failed_at + FROZEN_S:
            hint = "; was memory short?" if name == "SIGKILL" else ""
            return Failure(f"rank {rank} was killed by {name}{hint}", is_retryable=True)
    if first_report:
        return msgspec.json.decode(first_report, type=Failure)
    return Failure("a rank failed", is_retryable=False)
