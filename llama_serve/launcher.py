"""Checks what can be checked, then starts the ranks through torchrun's Python API.

torch is imported late here and in rank.py: it takes seconds, and a bad flag should not wait.
"""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from llama_serve.errors import FatalError
from llama_serve.port import listen
from llama_serve.rank import FAILURES_VARIABLE
from llama_serve.settings import Settings


def launch(settings: Settings, arguments: Sequence[str]) -> None:
    listen(settings).close()

    from llama_serve.engine.choose import choose_device, count_gpus
    from llama_serve.engine.finding import blame, identify, open_decoder
    from llama_serve.parallel.plan import count_stage_ranks

    loads = [(model, identify(model)) for model in settings.local_models]
    decoders = [(model, load) for model, load in loads if load.kind == "decoder"]
    num_gpus = 0
    for model, _ in decoders:
        with blame(model):
            num_gpus = max(num_gpus, count_gpus(model))
    num_ranks = settings.ranks or num_gpus or settings.pipeline
    count_stage_ranks(num_ranks, settings.pipeline)
    choose_device([model for model, _ in decoders], num_ranks - 1)
    for model, load in decoders:
        open_decoder(model, load, num_ranks)
    with tempfile.TemporaryDirectory(prefix="llama_serve-") as folder:
        _torchrun(num_ranks, arguments, Path(folder))


def _torchrun(num_ranks: int, arguments: Sequence[str], folder: Path) -> None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    logging.disable(logging.ERROR)  # torchrun's loggers each set their own level.
    failures = folder / "failures"
    failures.touch()
    os.environ[FAILURES_VARIABLE] = str(failures)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Each rank sets its own number later.
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=num_ranks,
        run_id=folder.name,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",  # any free port, so that servers can run side by side
        rdzv_configs={"is_host": True},
        local_addr="127.0.0.1",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
    )
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup, which torchrun overrides
        config.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    try:
        elastic_launch(config, sys.executable)("-m", "llama_serve", *arguments)
    except SignalException:
        pass  # We were asked to stop, and the ranks have.
    except ChildFailedError as error:
        # The first rank to fall explains the others. One that was killed had no chance to speak.
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.signal_name() != "SIGTERM":
                hint = "; was memory short?" if failure.signal_name() == "SIGKILL" else ""
                raise FatalError(
                    f"rank {rank} was killed by {failure.signal_name()}{hint}"
                ) from None
        raise FatalError(failures.read_text().partition("\n")[0] or "a rank failed") from None
