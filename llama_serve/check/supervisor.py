"""Runs the checks in other processes, so that a crash or a hang costs one row and no more."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait

from llama_serve.check.rig import Check, Target
from llama_serve.check.table import Result, Row

HANG_S = 90  # with no answer, and no kernel newly compiled
SHARING_HANG_S = 40  # for ranks that share a GPU, where NCCL is likelier to hang
LEAST_TIME_S = 10  # that is worth starting a check with
EXIT_TIMEOUT_S = 3


@dataclass(frozen=True)
class Part:
    title: str
    checks: Mapping[str, Check | str]  # by the row's name; text says why it cannot run here
    num_ranks: int = 1
    num_stages: int = 1
    reserved_s: float = 0  # which the parts before it must leave
    is_optional: bool = False  # whether running out of time is no failure


def run(target: Target, parts: Sequence[Part], deadline: float) -> Iterator[Row]:
    with closing(Ranks(target)) as ranks:
        for index, part in enumerate(parts):
            ends_at = deadline - sum(later.reserved_s for later in parts[index + 1 :])
            for name, check in part.checks.items():
                start = time.monotonic()
                result = _attempt(ranks, part, check, ends_at)
                yield Row(part.title, name, result, time.monotonic() - start)


def _attempt(ranks: "Ranks", part: Part, check: Check | str, deadline: float) -> Result:
    if isinstance(check, str):
        return Result("skipped", check)
    with suppress(TimeoutError):
        if deadline - time.monotonic() >= LEAST_TIME_S:
            return ranks.run(check, part, deadline)
    return Result("skipped" if part.is_optional else "FAILED", "the time ran out")


class Ranks:
    """Worker processes, which start when a check needs them and are replaced after a fault."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._workers: list[Worker] = []
        self._num_stages = 1

    def run(self, check: Check, part: Part, deadline: float) -> Result:
        """Rank 0's result, or else the first failure."""
        shares_a_gpu = 0 < self._target.num_gpus < part.num_ranks
        hang_s = SHARING_HANG_S if shares_a_gpu else HANG_S
        if (len(self._workers), self._num_stages) != (part.num_ranks, part.num_stages):
            self.close()
            self._num_stages, port = part.num_stages, _free_port()
            for rank in range(part.num_ranks):
                variables = _meeting(rank, part.num_ranks, port)
                variables |= _as_a_machine_of_its_own(rank) if shares_a_gpu else {}
                self._workers.append(Worker(rank, variables))
        for worker in self._workers:
            with suppress(ConnectionError):  # `answer` will tell how it died.
                worker.connection.send((self._target, part.num_stages, check))
        results: dict[int, Result] = {}
        while busy := {w.connection: w for w in self._workers if w.rank not in results}:
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not (ready := wait(list(busy), min(left_s, hang_s))):
                for worker in busy.values():
                    worker.show_stack()
                self.close()
                if left_s < hang_s:
                    raise TimeoutError
                return Result("FAILED", f"it hung: no answer within {hang_s:g} s")
            # A rank's death makes its peer fail too, and explains more, so it is read first.
            answered = (w for connection, w in busy.items() if connection in ready)
            worker = min(answered, key=lambda w: w.process.poll() is None)
            if not (answer := worker.answer()):
                continue
            results[worker.rank], is_fit = answer
            if not is_fit:
                self.close()
                return results[worker.rank]
        return next((r for r in results.values() if r.status == "FAILED"), results[0])

    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()


class Worker:
    def __init__(self, rank: int, variables: Mapping[str, str]) -> None:
        self.rank = rank
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "llama_serve.check.worker", str(theirs.fileno())],
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=2,  # Libraries' chatter stays out of the table.
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def answer(self) -> tuple[Result, bool] | None:
        """Its result, and whether it can take another check. None is a sign of life."""
        try:
            answer: tuple[Result, bool] | None = self.connection.recv()
        except (EOFError, ConnectionError):
            return Result("FAILED", f"rank {self.rank} {self._fate()}"), False
        return answer

    def show_stack(self) -> None:
        self.process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)

    def kill(self) -> None:
        """There is nothing to save, and an orderly exit can hang on a GPU."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._fate()
        self.connection.close()

    def _fate(self) -> str:
        try:
            code = self.process.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:  # stuck in a driver
            return "stopped answering"
        return f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"


def _meeting(rank: int, num_ranks: int, port: int) -> dict[str, str]:
    """The variables that torchrun would set."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(num_ranks),
        "LOCAL_WORLD_SIZE": str(num_ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def _as_a_machine_of_its_own(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU of one host. It joins two hosts by sockets on loopback."""
    return {
        "NCCL_HOSTID": f"llama-serve-check-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_NVLS_ENABLE": "0",
    }


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
