"""A rank's life, from meeting the others to leaving them."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

import torch

from llama_serve.engine import capacity, loops, warmup
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.choose import choose_backend, choose_device
from llama_serve.engine.engine import Engine
from llama_serve.engine.grammar import GrammarCompiler
from llama_serve.engine.scheduler import Scheduler
from llama_serve.errors import FatalError, first_line
from llama_serve.jobs import Failed, Load, Pipe, Ready, ToEngine
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import BLOCK_SIZE
from llama_serve.parallel.watchdog import GRACE_S, Watchdog
from llama_serve.settings import Settings
from llama_serve.text.folder import read_served_text
from llama_serve.weights.locate import locate, open_checkpoint

log = logging.getLogger(__name__)

LOADING_TIMEOUT_S = 86_400  # Downloads and disks take their time. A rank's death is seen anyway.
STALL_HINT = (
    "check that every rank was started, MASTER_ADDR, and the interfaces in GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME; between GPUs, try NCCL_P2P_DISABLE=1 and NCCL_DEBUG=INFO"
)
GPU_HINT = (
    "try --eager, which runs without CUDA graphs, or --backend reference; between GPUs, also "
    "NCCL_P2P_DISABLE=1, NCCL_NVLS_ENABLE=0 and NCCL_DEBUG=INFO"
)


@torch.inference_mode()
def serve(settings: Settings, watchdog: Watchdog, pipe: Pipe[ToEngine] | None, url: str) -> None:
    """Only rank 0 has a pipe, and the URL of the facade at its other end."""
    device = choose_device(settings, int(os.environ.get("LOCAL_RANK", 0)))
    with _must_not_stall("meet", settings, watchdog, STALL_HINT):
        group = Group.join(device, settings.startup_timeout)
    _load_and_run(settings, group, watchdog, pipe, url)
    warmup.release_memory()
    group.leave()


def _load_and_run(
    settings: Settings, group: Group, watchdog: Watchdog, pipe: Pipe[ToEngine] | None, url: str
) -> None:
    """When this returns, the device is idle and nothing refers to the graphs."""
    device = group.device
    group.set_timeout(LOADING_TIMEOUT_S)
    files = locate(settings.model or settings.ckpt_dir)
    name = settings.alias or files.name
    checkpoint = open_checkpoint(files.folder, settings.quantize, device)
    config = checkpoint.config
    if pipe:
        pipe.send(Load(name, str(files.folder)))
        if isinstance(reply := pipe.receive(), Failed):
            raise FatalError(reply.reason)
        compiler = GrammarCompiler(read_served_text(files.folder, settings), config.vocab_size)
    _excuse_compiling(settings, device, watchdog)
    trial_deadline = _must_not_stall("try the GPU's kernels", settings, watchdog, GPU_HINT)
    with trial_deadline if device.type == "cuda" else nullcontext():
        ops = choose_backend(settings, group, checkpoint)
    torch.cuda.empty_cache()  # of the trial
    capacity.announce_weights(settings, checkpoint, ops)
    with capacity.must_fit(group, "load its weights"):
        model = Decoder(checkpoint, ops)
    group.collect(0)  # The deadline starts once the slowest rank has loaded.

    hint = GPU_HINT if ops.name == "cuda" else STALL_HINT
    with _must_not_stall("warm up", settings, watchdog, hint):
        runner, limits = warmup.warm_up(settings, model)
        group.collect(0)
    group.set_timeout(settings.collective_timeout)
    watchdog.grace_s = GRACE_S

    if pipe:
        ready = Ready(
            backend=ops.name,
            dtype=str(ops.dtype).removeprefix("torch."),
            num_ranks=group.size,
            vocab_size=config.vocab_size,
            max_seq_len=limits.max_seq_len,
            trained_seq_len=config.trained_seq_len,
            max_batch_size=limits.max_batch_size,
            kv_cache_tokens=limits.num_blocks * BLOCK_SIZE,
            quantization=checkpoint.quantization,
        )
        pipe.send(ready)
        _log_ready(name, ready, url)
        scheduler = Scheduler(limits.num_blocks, limits.max_batch_size, device.type)
        engine = Engine(runner, scheduler, TokenBudget(warmup.count_step_tokens(ops, limits)))
        heartbeat_s = min(settings.collective_timeout / 4, 2.0)
        deadline = partial(step_deadline, settings, group, watchdog)
        loops.lead(engine, compiler, pipe, lambda: watchdog.stopping, heartbeat_s, deadline)
    else:
        loops.follow(runner)
    group.synchronize()


def step_deadline(
    settings: Settings, group: Group, watchdog: Watchdog
) -> AbstractContextManager[None]:
    """NCCL's own watchdog does not see the collectives in a graph (pytorch/pytorch#103503)."""
    if group.device.type != "cuda" or group.size == 1:
        return nullcontext()
    return watchdog.deadline(
        settings.collective_timeout,
        f"another rank is not answering: a step outlasted --collective_timeout; {GPU_HINT}",
    )


def _excuse_compiling(settings: Settings, device: torch.device, watchdog: Watchdog) -> None:
    """A first start may compile kernels for minutes. Each one that is done is progress."""
    if device.type == "cuda" and settings.backend != "reference":
        with suppress(ImportError, AttributeError):  # The trial reports a missing or old Triton.
            import triton

            triton.knobs.compilation.listener = lambda **_: watchdog.renew()


@contextmanager
def _must_not_stall(goal: str, settings: Settings, watchdog: Watchdog, hint: str) -> Iterator[None]:
    timeout_s = settings.startup_timeout
    failure = f"the ranks did not {goal} within --startup_timeout ({timeout_s:g} s)"
    try:
        with watchdog.deadline(timeout_s, f"{failure}; {hint}"):
            yield
    except RuntimeError as error:
        raise FatalError(f"the ranks could not {goal}: {first_line(error)}; {hint}") from None


def _log_ready(name: str, ready: Ready, url: str) -> None:
    if ready.max_seq_len > ready.trained_seq_len:
        log.warning("--max_seq_len is beyond the model's own %d tokens", ready.trained_seq_len)
    log.info(
        f"serving {name} at {url}: {ready.num_ranks} rank(s), {ready.backend} back end, "
        f"{ready.quantization or ready.dtype}, context {ready.max_seq_len}, "
        f"{ready.max_batch_size} requests at once, KV cache of {ready.kv_cache_tokens} tokens"
    )
