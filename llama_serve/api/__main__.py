"""The API server's process: `python -m llama_serve.api LISTEN_FD PIPE_FD`, started by rank 0.

The main thread reads the pipe from the engine until it closes. waitress serves in other threads.
"""

import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from queue import SimpleQueue

from llama_serve import logs
from llama_serve.api.app import ApiServer
from llama_serve.api.core.engine_client import EngineLink
from llama_serve.api.core.model_loader import ModelLoader
from llama_serve.api.gateway import register_with_gateway
from llama_serve.api.http.errors import ApiError
from llama_serve.api.http.waitress import Server
from llama_serve.api.lifecycle import announce, load_models, report_failure, shut_down
from llama_serve.errors import FatalError, InputError, first_line
from llama_serve.host import share_one_heap
from llama_serve.ipc.messages import Drained, Start, ToApiServer
from llama_serve.ipc.pipe import Pipe

GC_THRESHOLD = 10_000  # new objects; one step's Outputs may exceed Python's default


def main(listen_fd: int, pipe_fd: int) -> None:
    # torchrun signals whole process groups. Rank 0 leads the shutdown, through the pipe.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    hangups: SimpleQueue[int] = SimpleQueue()
    signal.signal(signal.SIGHUP, lambda number, _: hangups.put(number))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores belong to the model
    share_one_heap()
    logs.start_log(never_waits=True)
    logging.getLogger("waitress").setLevel(logging.ERROR)

    pipe: Pipe[ToApiServer] = Pipe(pipe_fd, ToApiServer)
    start = pipe.receive()
    assert isinstance(start, Start)
    settings, link = start.settings, EngineLink(pipe)
    with _failure_goes_to_rank_0(pipe):
        api = ApiServer(settings)  # opens the database
    listener = socket.socket(fileno=listen_fd)
    server = Server(
        api.app, api.admit_large_body, listener, api.admission.max_requests, settings.read_timeout
    )
    threading.Thread(target=server.run, name="http", daemon=True).start()
    has_drained = threading.Event()

    def drain() -> None:
        link.drain_requested.wait()
        shut_down(api, server, settings.shutdown_timeout)
        has_drained.set()
        with contextlib.suppress(EOFError):
            pipe.send(Drained())

    def reload_on_hangup() -> None:
        while hangups.get():
            try:
                reloader.reload()
            except ApiError:
                pass  # It is in the log.
            except Exception:
                logging.getLogger(__name__).exception("the reload failed")

    try:
        with _failure_goes_to_rank_0(pipe):
            loader = ModelLoader(link, len(settings.start_models), api.residency.wake)
            reloader = api.take_models(loader, load_models(pipe, loader, settings))
            announce(api.catalog.models, settings, listener)
            api.is_loading = False
            if settings.register:
                register_with_gateway(settings, api.catalog, listener.getsockname()[1])
        gc.freeze()  # A collection stalls every stream, so keep start-up's objects out of it.
        gc.set_threshold(GC_THRESHOLD)
        threading.Thread(target=drain, name="drain", daemon=True).start()
        threading.Thread(target=reload_on_hangup, name="reload", daemon=True).start()
        link.deliver_outputs()
    finally:
        if not has_drained.is_set():
            shut_down(api, server)


@contextlib.contextmanager
def _failure_goes_to_rank_0(pipe: Pipe[ToApiServer]) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise
    except Exception as error:
        if not isinstance(error, FatalError | InputError | OSError):  # a bug of ours
            traceback.print_exc()
        report_failure(pipe, first_line(error))
        while True:  # until rank 0 has printed the failure and closed the pipe
            pipe.receive()


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        main(int(sys.argv[1]), int(sys.argv[2]))
    logs.flush_log()
    os._exit(0)  # threads that are stuck on a client must not hold up the exit
