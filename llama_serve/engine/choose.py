"""Picks the device, dtype and back end, and trusts a tuned one only after a trial."""

import dataclasses
import logging

import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.engine.runner import Runner
from llama_serve.errors import FatalError
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.group import Group
from llama_serve.parallel.machine import usable_cores
from llama_serve.parallel.step import Step
from llama_serve.settings import Settings
from llama_serve.weights.checkpoint import FLOAT_DTYPES, Checkpoint
from llama_serve.weights.config import ModelConfig
from llama_serve.weights.synthetic import RandomCheckpoint

log = logging.getLogger(__name__)

# For logits near 1, on a model that only a wrong kernel could move by much more.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def count_gpus(settings: Settings) -> int:
    """The GPUs that these settings would use."""
    if settings.backend == "cuda":
        raise FatalError("there is no tuned cuda back end yet; --backend reference runs on GPUs")
    return 0 if settings.backend == "cpu" else torch.cuda.device_count()


def choose_device(settings: Settings, local_rank: int) -> torch.device:
    if not (num_gpus := count_gpus(settings)):
        return torch.device("cpu")
    if local_rank >= num_gpus:
        raise FatalError(f"more ranks than the {num_gpus} GPUs; use fewer, or --backend cpu")
    return torch.device("cuda", local_rank)


def choose_backend(settings: Settings, group: Group, checkpoint: Checkpoint) -> AnyBackend:
    """All ranks come to the same choice."""
    dtype = FLOAT_DTYPES.get(settings.dtype, checkpoint.dtype)
    if group.device.type == "cuda":
        is_too_old = torch.cuda.get_device_capability(group.device) < (8, 0)
        if any(group.collect(is_too_old)) and (settings.dtype, dtype) == ("auto", torch.bfloat16):
            dtype = torch.float16
        return ReferenceBackend(group, dtype)

    num_threads = settings.threads or max(1, usable_cores() // group.num_local_ranks)
    if settings.backend != "reference":
        torch.set_num_threads(1)  # Its threads would spin on the cores that ours need.
        problem = None
        try:
            alone = CpuBackend(Group(group.device), dtype, num_threads, settings.collective_timeout)
            compare_with_reference(alone, checkpoint.config)
        except (FatalError, OSError) as error:
            problem = str(error)
        if not any(group.collect(problem is not None)):
            return CpuBackend(group, dtype, num_threads, settings.collective_timeout)
        problem = f"the cpu back end cannot be used: {problem or 'it failed on another rank'}"
        if settings.backend == "cpu":
            raise FatalError(problem)
        log.warning("%s. FALLING BACK to the reference back end, which is much slower", problem)
    torch.set_num_threads(num_threads)
    return ReferenceBackend(group, dtype)


def compare_with_reference(ops: AnyBackend, like: ModelConfig) -> None:
    """Run a small random model that has the real one's kind of attention on both back ends."""
    config = dataclasses.replace(
        like,
        vocab_size=100,
        hidden_size=72,
        ffn_size=100,
        num_layers=2,
        num_heads=2 * like.num_heads // like.num_kv_heads,
        num_kv_heads=2,
        windows=(None, 24),
    )
    checkpoint = RandomCheckpoint(config, ops.dtype)
    expected = _trial_logits(Decoder(checkpoint, ReferenceBackend(ops.group, torch.float32)))
    error = (_trial_logits(Decoder(checkpoint, ops)) - expected).abs().max().item()
    if not error <= TOLERANCES[ops.dtype]:
        raise FatalError(f"its logits differ from the reference back end's by {error:.3g}")


def _trial_logits(model: Decoder) -> Tensor:
    runner = Runner(model, num_blocks=4, max_tokens=64)
    tables = [[2, 0, 3], [1]]
    prefill = Step.of([range(40), range(50, 55)], [0, 0], tables, logit_rows=range(45))
    decode = Step.of([[7], [8]], [40, 5], tables, logit_rows=range(2))
    return torch.cat([*runner.logits(prefill), *runner.logits(decode)])
