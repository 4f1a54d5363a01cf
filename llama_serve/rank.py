"""One process under torchrun. Rank 0 starts the facade; then every rank runs the engine."""

import os
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from llama_serve.errors import FatalError, first_line
from llama_serve.jobs import Failed, Pipe, Start, ToEngine
from llama_serve.parallel.watchdog import Watchdog
from llama_serve.port import listen, url_of
from llama_serve.settings import Settings

# Names a file in which the ranks leave their reasons, so that the launcher can show just one.
FAILURES_VARIABLE = "LLAMA_SERVE_FAILURES"


def run(settings: Settings) -> NoReturn:
    watchdog, pipe = Watchdog(_exit), None
    try:
        num_ranks = int(os.environ["WORLD_SIZE"])
        if settings.ranks not in (None, num_ranks):
            raise FatalError(f"--ranks is {settings.ranks}, but torchrun started {num_ranks}")
        pipe, url = start_facade(settings) if os.environ["RANK"] == "0" else (None, "")

        from llama_serve.engine.startup import serve  # Imports torch; the port is open by now.

        serve(settings, watchdog, pipe, url)
    except FatalError as error:
        _exit(str(error))
    except EOFError:
        _exit(_last_words(pipe) or "the HTTP process has died")
    except Exception as error:
        traceback.print_exc()
        _exit(f"rank {os.environ['RANK']} failed: {first_line(error)}")
    _exit(None)


def start_facade(settings: Settings) -> tuple[Pipe[ToEngine], str]:
    ours, theirs = socket.socketpair()
    with listen(settings) as listener, theirs:
        fds = listener.fileno(), theirs.fileno()
        subprocess.Popen([sys.executable, "-m", "llama_serve.api", *map(str, fds)], pass_fds=fds)
        pipe: Pipe[ToEngine] = Pipe(ours.detach(), ToEngine)
        pipe.send(Start(settings))
        return pipe, url_of(listener)


def _last_words(pipe: Pipe[ToEngine] | None) -> str | None:
    """The facade may have said why it went, while this rank was busy."""
    with suppress(EOFError):
        while pipe and pipe.poll():
            if isinstance(message := pipe.receive(), Failed):
                return message.reason
    return None


def _exit(failure: str | None) -> NoReturn:
    """Skips the interpreter's clean-up, which can hang on a collective that will never finish."""
    with suppress(OSError):
        if failure and (path := os.environ.get(FAILURES_VARIABLE)):
            with Path(path).open("a") as file:
                print(failure, file=file)
        elif failure:
            print(f"llama-serve: error: {failure}", file=sys.stderr, flush=True)
    os._exit(1 if failure else 0)
