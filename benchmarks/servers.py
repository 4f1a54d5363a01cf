"""The two servers' command lines, and one server's life from start to stop."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from benchmarks import BenchmarkError, assets, client

START_TIMEOUT_S = 600  # our first start compiles the kernels
STOP_TIMEOUT_S = 20


@dataclass(frozen=True)
class Ours:
    model_id: str
    num_ranks: int
    num_threads: int  # per rank

    def __str__(self) -> str:
        return f"--ranks {self.num_ranks} --threads {self.num_threads}"

    def command(self) -> list[str]:
        flags = f"--model {self.model_id} --backend cpu --dtype bfloat16 {self}"
        return [sys.executable, "-m", "llama_serve", *flags.split()]


@dataclass(frozen=True)
class Peer:
    model_id: str
    num_threads: int
    context_tokens: int  # over all slots
    flags: str

    def __str__(self) -> str:
        return self.flags

    def command(self) -> list[str]:
        flags = f"-t {self.num_threads} -c {self.context_tokens} {self}".split()
        # The RAM prompt cache copies out each finished prompt, and none recurs here. It pays only
        # with a unified KV cache, which it clears of idle slots that attention would have to scan.
        if "-kvu" not in flags:
            flags += ["--cache-ram", "0"]
        return [str(assets.build_peer()), "-m", str(assets.make_gguf(self.model_id)), *flags]


Server = Ours | Peer


@dataclass(frozen=True)
class Running:
    port: int
    process: psutil.Process
    ready_after_s: float


@contextmanager
def serve(server: Server) -> Iterator[Running]:
    """Run a server until the block ends. A failure inside it is raised with the server's log."""
    port = _free_port()
    command = [*server.command(), "--host", client.HOST, "--port", str(port)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started_s = time.perf_counter()
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            _wait_until_ready(process, port)
            yield Running(port, process, time.perf_counter() - started_s)
        except (BenchmarkError, OSError) as error:
            log.seek(0)
            tail = "".join(log.readlines()[-20:])
            raise BenchmarkError(f"{error}\n$ {' '.join(command)}\n{tail}") from error
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.create_server((client.HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _wait_until_ready(process: psutil.Popen, port: int) -> None:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline_s:
        with suppress(ConnectionError, BenchmarkError):  # not listening yet, or 503
            client.get(port, "/health")
            return
        time.sleep(0.1)
    raise BenchmarkError("the server did not become ready")


def _stop(process: psutil.Popen) -> None:
    """Leave nothing behind that could take cores from the next server."""
    if process.poll() is not None:
        return
    family = [process, *process.children(recursive=True)]
    process.terminate()
    _, survivors = psutil.wait_procs(family, STOP_TIMEOUT_S)
    for survivor in survivors:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()
