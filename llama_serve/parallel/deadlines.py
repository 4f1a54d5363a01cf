"""Time limits for waits that torch does not bound, and the hints shown when one is exceeded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch

from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError, first_line
from llama_serve.parallel.group import Group
from llama_serve.parallel.watchdog import Watchdog

STALL_HINT = (
    "check that every rank was started, MASTER_ADDR, and the interfaces in GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME; between GPUs, try NCCL_P2P_DISABLE=1 and NCCL_DEBUG=INFO"
)
GPU_HINT = (
    "try --eager, which runs without CUDA graphs, or --backend reference; between GPUs, also "
    "NCCL_P2P_DISABLE=1, NCCL_NVLS_ENABLE=0 and NCCL_DEBUG=INFO"
)


@contextmanager
def startup_deadline(
    goal: str, settings: Settings, watchdog: Watchdog, hint: str
) -> Iterator[None]:
    """End this rank if the block outlasts --startup_timeout. `goal` is a verb, for the error."""
    timeout_s = settings.startup_timeout
    failure = f"the ranks did not {goal} within --startup_timeout ({timeout_s:g} s)"
    try:
        with watchdog.deadline(timeout_s, f"{failure}; {hint}"):
            yield
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        cause = f"{first_line(error)}; see what nvidia-smi says of this rank's GPU"
        raise FatalError(f"the ranks could not {goal}: {cause}, or {GPU_HINT}") from None
    except RuntimeError as error:
        raise FatalError(f"the ranks could not {goal}: {first_line(error)}; {hint}") from None


def extend_deadline_on_compile(watchdog: Watchdog) -> None:
    """Restart the deadline after each Triton compilation: a first start may compile for minutes."""
    with suppress(ImportError, AttributeError):  # The self-test reports a missing or old Triton.
        import triton

        triton.knobs.compilation.listener = lambda **_: watchdog.renew()


def step_deadline(
    settings: Settings, group: Group, watchdog: Watchdog
) -> AbstractContextManager[None]:
    """End this rank if a step on several GPUs outlasts --collective_timeout.

    NCCL's own watchdog does not see the collectives in a CUDA graph (pytorch/pytorch#103503).
    """
    if group.device.type != "cuda" or group.world_size == 1:
        return nullcontext()
    return watchdog.deadline(
        settings.collective_timeout,
        f"another rank is not answering: a step outlasted --collective_timeout; {GPU_HINT}",
    )
