"""The worker's entry point. The API server starts `python -m llama_serve.hf_worker PIPE_FD`."""

import os
import select
import signal
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from llama_serve import logs
from llama_serve.errors import FatalError, needs_more_room
from llama_serve.ipc.images import ToTower
from llama_serve.ipc.messages import Failed, Load, Start, ToWorker
from llama_serve.ipc.pipe import Pipe


def main(pipe_fd: int) -> None:
    # torchrun signals whole process groups. The worker ends only when the API server has.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_on_hang_up, args=[pipe_fd], daemon=True).start()
    os.environ["HF_HUB_OFFLINE"] = "1"  # The files are here. A config must fetch nothing more.
    os.environ["TRANSFORMERS_VERBOSITY"] = "critical"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    warnings.simplefilter("ignore")
    logs.start_log()

    pipe: Pipe[Any] = Pipe(pipe_fd, ToWorker | ToTower)
    start, load = pipe.receive(), pipe.receive()
    assert isinstance(start, Start) and isinstance(load, Load)

    try:  # These import transformers, which reads the variables.
        if load.tower:
            # transformers imports torchvision if it is there, which fails beside another torch.
            sys.modules["torchvision"] = None  # type: ignore[assignment]
            from llama_serve.hf_worker.vision import worker

            worker.serve(pipe, Path(load.tower.path), start.settings)
        else:
            from llama_serve.hf_worker import loop

            loop.serve(pipe, load, start.settings)
    except FatalError as error:
        pipe.send(Failed(str(error), needs_more_room(error)))


def _exit_on_hang_up(pipe_fd: int) -> NoReturn:
    """Exit once the API server has gone. The main thread may not read the pipe for minutes."""
    poller = select.poll()
    poller.register(pipe_fd, select.POLLHUP)
    poller.poll()
    os._exit(0)


if __name__ == "__main__":
    with suppress(EOFError):
        main(int(sys.argv[1]))
    os._exit(0)
