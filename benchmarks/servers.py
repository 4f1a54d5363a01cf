"""Starts and stops our server and llama-server (the peer)."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import psutil

from benchmarks import BenchmarkError, assets, client

START_TIMEOUT_S = 600  # our first start compiles the kernels
STOP_TIMEOUT_S = 20


@dataclass(frozen=True)
class Ours:
    model: str | None  # a Hugging Face id or a path; None if the flags name a config file
    num_ranks: int
    num_threads: int  # per rank
    flags: str = ""
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"--ranks {self.num_ranks} --threads {self.num_threads} {self.flags}".strip()

    def command(self) -> list[str]:
        flags = f"--backend cpu --dtype {self.dtype} {self}"
        model = ["--model", self.model] if self.model else []
        return [sys.executable, "-m", "llama_serve", *model, *flags.split()]


@dataclass(frozen=True)
class Peer:
    path: str
    num_threads: int
    context_tokens: int  # over all slots
    flags: str

    def __str__(self) -> str:
        return self.flags

    def command(self) -> list[str]:
        flags = f"-t {self.num_threads} -c {self.context_tokens} {self}".split()
        # llama-server's RAM prompt cache copies out each finished prompt, and none recurs here.
        # That helps only with a unified KV cache (-kvu), where it clears the idle slots that
        # attention would have to scan.
        if "-kvu" not in flags:
            flags += ["--cache-ram", "0"]
        return [str(assets.build_peer() / "llama-server"), "-m", self.path, *flags]


Server = Ours | Peer


@dataclass(frozen=True)
class Running:
    port: int
    process: psutil.Popen
    ready_after_s: float
    log: IO[str]


class Pool(ExitStack):
    """Servers that start when first used and then wait, idle, so that turns can be short."""

    def __init__(self, max_servers: int = sys.maxsize) -> None:
        """To make room for one more than `max_servers`, the peer that has waited longest stops."""
        super().__init__()
        self._max_servers = max_servers
        self._running: dict[Server, tuple[Running, ExitStack]] = {}  # least recently used first

    @contextmanager
    def use(self, server: Server) -> Iterator[Running]:
        """Yield the server, started if need be. An error inside the block gets the server's log."""
        if server not in self._running:
            if len(self._running) >= self._max_servers:
                oldest = next(each for each in self._running if isinstance(each, Peer))
                self._running.pop(oldest)[1].close()
            stack = self.enter_context(ExitStack())
            self._running[server] = stack.enter_context(_start(server)), stack
        running, _ = self._running[server] = self._running.pop(server)
        with _errors_with_log(running.process, running.log):
            yield running


@contextmanager
def serve(server: Server) -> Iterator[Running]:
    """Run one server until the block ends."""
    with Pool() as pool, pool.use(server) as running:
        yield running


@contextmanager
def _start(server: Server) -> Iterator[Running]:
    port = _free_port()
    command = [*server.command(), "--host", client.HOST, "--port", str(port)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started_s = time.perf_counter()
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            with _errors_with_log(process, log):
                _wait_until_ready(process, port)
            yield Running(port, process, time.perf_counter() - started_s, log)
        finally:
            _stop(process)


@contextmanager
def _errors_with_log(process: psutil.Popen, log: IO[str]) -> Iterator[None]:
    try:
        yield
    except (BenchmarkError, OSError) as error:
        log.seek(0)
        tail = "".join(log.readlines()[-20:])
        raise BenchmarkError(f"{error}\n$ {' '.join(process.args)}\n{tail}") from error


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
    """Stop the server and its child processes, which would take cores from the next server."""
    if process.poll() is not None:
        return
    family = [process, *process.children(recursive=True)]
    process.terminate()
    _, survivors = psutil.wait_procs(family, STOP_TIMEOUT_S)
    for survivor in survivors:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()


def name_process(process: psutil.Process) -> str:
    if "llama_serve.api" in process.cmdline():
        return "the API server"
    return f"rank {rank}" if (rank := process.environ().get("RANK")) else "the launcher"
