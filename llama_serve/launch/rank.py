"""One process under torchrun. Rank 0 starts the facade; then every rank runs the engine."""

import logging
import os
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, first_line
from llama_serve.ipc.messages import Drain, Failed, Start, ToEngine
from llama_serve.ipc.pipe import Pipe
from llama_serve.ipc.port import listen
from llama_serve.parallel.watchdog import Watchdog

# The launcher sets these. In that file the ranks leave their Failures, so that it can show one.
FAILURES_VARIABLE = "LLAMA_SERVE_FAILURES"
PORT_VARIABLE = "LLAMA_SERVE_CHOSEN_PORT"  # --port 0 means the same port after a restart.
FAREWELL_S = 3.0  # more than a facade takes to end its requests and exit

log = logging.getLogger(__name__)


class Failure(msgspec.Struct, frozen=True):
    reason: str
    may_pass: bool  # with a restart. An error while starting would only come again.


def run(settings: Settings) -> NoReturn:
    """os._exit skips the interpreter's clean-up, which can hang on an unfinished collective."""

    def end(reason: str | None) -> NoReturn:
        os._exit(_report(reason, watchdog.is_serving))

    watchdog = Watchdog(end, settings.shutdown_timeout)
    pipe, facade, reason = None, None, None
    try:
        _check_launch(settings)
        if os.environ["RANK"] == "0":
            pipe, facade = start_api_server(settings)
            watchdog.drain = partial(_drain, pipe)

        from llama_serve.engine.startup.serve import serve

        serve(settings, watchdog, pipe)
    except FatalError as error:
        reason = str(error)
    except EOFError:
        reason = _last_words(pipe) or "the HTTP process has died"
    except Exception as error:
        traceback.print_exc()
        reason = f"rank {os.environ['RANK']} failed: {first_line(error)}"
    status = _report(reason, watchdog.is_serving)
    if pipe and facade and watchdog.is_serving:
        pipe.close()
        with suppress(subprocess.TimeoutExpired):  # A container would end before its last bytes.
            facade.wait(FAREWELL_S)
    os._exit(status)


def start_api_server(settings: Settings) -> tuple[Pipe[ToEngine], subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair()
    with _open_port(settings) as listener, theirs:
        fds = listener.fileno(), theirs.fileno()
        command = [sys.executable, "-m", "llama_serve.api", *map(str, fds)]
        facade = subprocess.Popen(command, pass_fds=fds)
    pipe: Pipe[ToEngine] = Pipe(ours.detach(), ToEngine)
    pipe.send(Start(settings))
    return pipe, facade


def _check_launch(settings: Settings) -> None:
    if FAILURES_VARIABLE in os.environ:
        if not _failures_file():  # too early for the watchdog to notice
            raise FatalError("the launcher has gone")
        return
    if settings.ranks not in (None, num_ranks := int(os.environ["WORLD_SIZE"])):
        raise FatalError(f"--ranks is {settings.ranks}, but torchrun started {num_ranks}")
    max_restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if settings.max_restarts not in (0, max_restarts):
        raise FatalError("torchrun does the restarting, so give --max_restarts to it, before -m")
    if (count := int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))) and os.getenv("RANK") == "0":
        log.warning("torchrun has started the ranks again (%d of %d)", count, max_restarts)


def _open_port(settings: Settings) -> socket.socket:
    """After a restart, a killed rank's facade may hold it for a moment more."""
    port = int(os.environ.get(PORT_VARIABLE, settings.port))
    settings = msgspec.structs.replace(settings, port=port)
    may_wait = PORT_VARIABLE in os.environ or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    deadline = time.monotonic() + FAREWELL_S
    while may_wait and time.monotonic() < deadline:
        with suppress(FatalError):
            return listen(settings)
        time.sleep(0.1)
    return listen(settings)


def _drain(pipe: Pipe[ToEngine]) -> None:
    with suppress(EOFError):
        pipe.send(Drain())


def _last_words(pipe: Pipe[ToEngine] | None) -> str | None:
    """The facade may have said why it went, while this rank was busy."""
    with suppress(EOFError):
        while pipe and pipe.poll():
            if isinstance(message := pipe.receive(), Failed):
                return message.reason
    return None


def _failures_file() -> Path | None:
    """It has no name but the launcher's descriptor, so it goes when the launcher does."""
    path = os.environ.get(FAILURES_VARIABLE, "")
    return Path(path) if path.startswith(f"/proc/{os.getppid()}/") else None


def _report(reason: str | None, was_serving: bool) -> int:
    """Tell the launcher, or else the operator. Returns the exit status."""
    if not reason:
        return 0
    if path := _failures_file():
        with suppress(OSError), path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(Failure(reason, was_serving)) + b"\n")
            return 1
    with suppress(OSError):
        print(f"llama-serve: error: {reason}", file=sys.stderr, flush=True)
    return 1
