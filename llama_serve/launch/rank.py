"""One process under torchrun. Rank 0 starts the API server; then every rank runs the engine."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from llama_serve import logs
from llama_serve.config import snapshot
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, first_line
from llama_serve.host import share_one_heap
from llama_serve.ipc.messages import Drain, Failed, Start, ToEngine
from llama_serve.ipc.pipe import Pipe
from llama_serve.ipc.port import listen
from llama_serve.launch import keeper
from llama_serve.parallel.watchdog import Watchdog

# The launcher sets these, and snapshot.VARIABLE.
FAILURES_VARIABLE = "LLAMA_SERVE_FAILURES"  # the path of a file to which ranks append a Failure
PORT_VARIABLE = "LLAMA_SERVE_CHOSEN_PORT"  # --port 0 means the same port after a restart.
API_EXIT_S = 3.0  # more than the API server takes to end its requests and exit

log = logging.getLogger(__name__)


class Failure(msgspec.Struct, frozen=True):
    reason: str
    is_retryable: bool  # Whether a restart may help. An error during start-up would only recur.


def last_accepted_settings(read: Callable[[], Settings]) -> Settings:
    """Return the settings of the start or the last reload. `read` reads them as they are now."""
    if snapshot.VARIABLE in os.environ:
        with suppress(OSError):
            if path := _launcher_file(snapshot.VARIABLE):
                return snapshot.restore(path.read_bytes())
        raise FatalError("the launcher has gone")  # too early for the watchdog to notice
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        kept = os.environ[snapshot.VARIABLE] = keeper.fetch(lambda: snapshot.take(read()))
        return snapshot.restore(Path(kept).read_bytes())
    return read()


def run(settings: Settings) -> NoReturn:
    """Serve, then exit with os._exit: Python's clean-up can hang on an unfinished collective."""

    def end(reason: str | None) -> NoReturn:
        os._exit(_report(reason, watchdog.is_serving))

    share_one_heap()  # Or the thread that loads models would keep what it has freed.
    watchdog = Watchdog(end, settings.shutdown_timeout)
    if FAILURES_VARIABLE in os.environ:  # The launcher decides what a hang-up means; see hangup.py.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    pipe, api_server, reason = None, None, None
    try:
        _check_launch(settings)
        if os.environ["RANK"] == "0":
            pipe, api_server = start_api_server(settings)
            watchdog.drain = partial(_drain, pipe)

        from llama_serve.engine.startup.serve import serve

        serve(settings, watchdog, pipe)
    except FatalError as error:
        reason = str(error)
    except EOFError:
        reason = _api_server_failure(pipe) or "the HTTP process has died"
    except Exception as error:
        traceback.print_exc()
        reason = f"rank {os.environ['RANK']} failed: {first_line(error)}"
    status = _report(reason, watchdog.is_serving)
    if pipe and api_server and watchdog.is_serving:
        pipe.close()
        with suppress(subprocess.TimeoutExpired):  # A container's exit would cut off replies.
            api_server.wait(API_EXIT_S)
    os._exit(status)


def start_api_server(settings: Settings) -> tuple[Pipe[ToEngine], subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair()
    with _open_port(settings) as listener, theirs:
        fds = listener.fileno(), theirs.fileno()
        command = [sys.executable, "-m", "llama_serve.api", *map(str, fds)]
        api_server = subprocess.Popen(command, pass_fds=fds)
    pipe: Pipe[ToEngine] = Pipe(ours.detach(), ToEngine)
    pipe.send(Start(settings))
    return pipe, api_server


def _check_launch(settings: Settings) -> None:
    if FAILURES_VARIABLE in os.environ:
        if not _launcher_file(FAILURES_VARIABLE):  # too early for the watchdog to notice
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
    """Listen on the HTTP port. After a restart, wait for the old API server to release it."""
    port = int(os.environ.get(PORT_VARIABLE, settings.port))
    settings = msgspec.structs.replace(settings, port=port)
    may_wait = PORT_VARIABLE in os.environ or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    deadline = time.monotonic() + API_EXIT_S
    while may_wait and time.monotonic() < deadline:
        with suppress(FatalError):
            return listen(settings)
        time.sleep(0.1)
    return listen(settings)


def _drain(pipe: Pipe[ToEngine]) -> None:
    with suppress(EOFError):
        pipe.send(Drain())


def _api_server_failure(pipe: Pipe[ToEngine] | None) -> str | None:
    """Return the reason for its exit that the API server sent while this rank was busy, if any."""
    with suppress(EOFError):
        while pipe and pipe.poll():
            if isinstance(message := pipe.receive(), Failed):
                return message.reason
    return None


def _launcher_file(variable: str) -> Path | None:
    """Return the path of an anonymous file of the launcher's, or None if there is no launcher."""
    path = os.environ.get(variable, "")
    return Path(path) if path.startswith(f"/proc/{os.getppid()}/") else None


def _report(reason: str | None, was_serving: bool) -> int:
    """Report a failure to the launcher, or else on stderr. Returns the exit status."""
    if not reason:
        return 0
    if path := _launcher_file(FAILURES_VARIABLE):
        with suppress(OSError), path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(Failure(reason, was_serving)) + b"\n")
            return 1
    with suppress(OSError):
        print(logs.error_line(reason), file=sys.stderr, flush=True)
    return 1
