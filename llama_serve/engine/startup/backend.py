"""Picks the device, dtype and back end, and trusts a tuned one only after a trial."""

import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.startup.memory import DEFAULT_BATCH_SIZE
from llama_serve.engine.startup.self_test import compare_with_reference
from llama_serve.errors import FatalError, first_line
from llama_serve.host import usable_cores
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.group import Group
from llama_serve.weights.checkpoint import FLOAT_DTYPES

log = logging.getLogger(__name__)


def count_gpus(settings: Settings) -> int:
    """The GPUs that a decoder would use. Triton's interpreter runs `cuda` on none."""
    device, backend = settings.device, settings.backend
    if ":" in device:
        raise FatalError(
            f"--device {device} is for a model in a side process, and this one runs on the ranks; "
            "use cuda, and choose their GPUs with CUDA_VISIBLE_DEVICES"
        )
    if {device, backend} == {"cpu", "cuda"}:
        raise FatalError(f"--backend {backend} cannot run on --device {device}")
    num_gpus = 0 if "cpu" in (device, backend) else torch.cuda.device_count()
    is_interpreted = device == "auto" and os.environ.get("TRITON_INTERPRET") == "1"
    if "cuda" in (device, backend) and not (num_gpus or is_interpreted):
        flag = "--device" if device == "cuda" else "--backend"
        cause = "sees none" if torch.version.cuda else "was built without CUDA"
        raise FatalError(f"{flag} cuda needs a GPU, and torch {torch.__version__} {cause}")
    if backend == "cuda" and not find_spec("triton"):
        raise FatalError("--backend cuda needs Triton: pip install 'triton>=3.6'")
    return num_gpus


def choose_device(decoders: Sequence[Settings], local_rank: int) -> torch.device:
    """A GPU if any of the decoders needs one."""
    if not (num_gpus := max(map(count_gpus, decoders), default=0)):
        return torch.device("cpu")
    if local_rank >= num_gpus:
        raise FatalError(f"more ranks than the {num_gpus} GPUs; use fewer, or --backend cpu")
    return torch.device("cuda", local_rank)


def choose_backend(settings: Settings, group: Group, source: ModelSource) -> AnyBackend:
    """All ranks come to the same choice."""
    name = group.device.type if settings.backend == "auto" else settings.backend
    dtype = FLOAT_DTYPES.get(settings.dtype, source.checkpoint.dtype)
    lacks_bfloat16 = any(group.all_gather_int(_lacks_bfloat16(name, group.device)))
    if lacks_bfloat16 and (settings.dtype, dtype) == ("auto", torch.bfloat16):
        dtype = torch.float16
    num_threads = settings.threads or max(1, usable_cores() // group.num_local_ranks)

    def make_tuned(group: Group, graph_tokens: int) -> AnyBackend:
        if name == "cpu":
            return CpuBackend(group, dtype, num_threads, settings.collective_timeout)
        from llama_serve.backends.cuda.backend import CudaBackend  # Only a GPU's torch has Triton.

        return CudaBackend(group, dtype, graph_tokens)

    # torch's threads would spin on the cores that the cpu back end's need.
    torch.set_num_threads(1 if name == "cpu" else num_threads)
    if name != "reference":
        problem = None
        try:
            single_rank = make_tuned(Group(group.device), graph_tokens=0)
            problem = next(
                filter(None, map(single_rank.find_unsupported, source.whole.cache_specs)), None
            )
            if problem is None:
                compare_with_reference(single_rank, source)
        except Exception as error:  # Triton and the compilers that it runs raise many kinds.
            problem = explain(error)
            _require_working_device(group, problem)
        if not any(group.all_gather_int(problem is not None)):
            return make_tuned(group, _count_graph_tokens(settings))
        problem = f"the {name} back end cannot be used: {problem or 'it failed on another rank'}"
        if settings.backend != "auto":
            raise FatalError(problem)
        log.warning("%s. FALLING BACK to the reference back end, which is much slower", problem)
    torch.set_num_threads(num_threads)
    return ReferenceBackend(group, dtype)


def _lacks_bfloat16(backend: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) < (8, 0)
    return backend == "cuda"  # Triton's interpreter gets it wrong.


def _count_graph_tokens(settings: Settings) -> int:
    """Enough for a full batch of streams, and for one stream with its longest draft."""
    if settings.eager:
        return 0
    return max(settings.max_batch_size or DEFAULT_BATCH_SIZE, 1 + settings.draft_tokens)


def explain(error: BaseException) -> str:
    if isinstance(error, FatalError):
        return str(error)
    while error.__cause__:
        error = error.__cause__
    # The text of Triton's CompilationError starts with the kernel's source.
    message = getattr(error, "error_message", None)
    return str(message).partition("\n")[0] if message else first_line(error)


def _require_working_device(group: Group, problem: str) -> None:
    """After a kernel's illegal access, every CUDA call in this process fails."""
    try:
        group.synchronize()
    except RuntimeError:
        raise FatalError(
            f"the cuda back end's trial left the GPU unusable: {problem}; use --backend reference"
        ) from None
