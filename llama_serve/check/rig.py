"""What every check is given: the back end under test, on one rank."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.check.table import Result
from llama_serve.engine.startup.cards import configure_nccl
from llama_serve.engine.startup.warmup import release_memory
from llama_serve.host import usable_cores
from llama_serve.parallel.group import Group

T = TypeVar("T")

PEER_TIMEOUT_S = 600  # The supervisor gives up on a rank long before its peer does.


@dataclass(frozen=True)
class Target:
    backend: str
    dtype: torch.dtype
    num_gpus: int  # 0 to run on the CPU
    is_quick: bool

    def size(self, full: T, quick: T) -> T:
        return quick if self.is_quick else full


class Rig:
    def __init__(self, target: Target, rank: int, num_stages: int = 1) -> None:
        self.target = target
        gpus = target.num_gpus
        self.device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
        configure_nccl(num_stages)
        self.group = Group.join(self.device, PEER_TIMEOUT_S, num_stages=num_stages)
        self._num_threads = max(1, usable_cores() // self.group.world_size)
        # Idle torch threads spin, and would take cores from the cpu back end's own thread pool.
        torch.set_num_threads(1 if target.backend == "cpu" else self._num_threads)
        self.figures: dict[Hashable, float] = {}  # what earlier checks in this process measured
        self._held: dict[Hashable, Any] = {}

    def backend(self, graph_tokens: int = 0) -> AnyBackend:
        name, dtype = self.target.backend, self.target.dtype
        if name == "cuda":
            from llama_serve.backends.cuda.backend import CudaBackend  # Needs Triton.

            return CudaBackend(self.group, dtype, graph_tokens)
        if name == "cpu":
            return CpuBackend(self.group, dtype, self._num_threads, PEER_TIMEOUT_S)
        return ReferenceBackend(self.group, dtype)

    def hold(self, key: Hashable, load: Callable[[], T]) -> T:
        """Keep one large thing between checks. It goes before the next one is loaded."""
        if key not in self._held:
            self.let_go()
            self._held[key] = load()
        held: T = self._held[key]
        return held

    def let_go(self) -> None:
        self._held.clear()
        self.tidy()

    def tidy(self) -> None:
        """Free what is unused. Raises if a fault or a broken capture has spoilt the device."""
        release_memory()  # Now, since a graph that is collected during a capture breaks it.
        torch.rand(1, device=self.device).item()

    def best_time_s(self, action: Callable[[], object], num_calls: int = 1) -> float:
        """One call's time in the best of three rounds. The first round also warms up."""
        times = []
        for _ in range(3):
            self.group.synchronize()
            start = time.perf_counter()
            for _ in range(num_calls):
                action()
            self.group.synchronize()
            times.append(time.perf_counter() - start)
        return min(times) / num_calls


Check = Callable[[Rig], Result]  # It is pickled, so a top-level function or a partial of one.
