"""Chooses the device, dtype and back end. A tuned back end is used only if its self-test passes."""

import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.startup.capacity import DEFAULT_BATCH_SIZE
from llama_serve.engine.startup.cards import require_usable_cards
from llama_serve.engine.startup.self_test import compare_with_reference
from llama_serve.errors import FatalError, first_line
from llama_serve.host import usable_cores
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.group import Group
from llama_serve.weights.checkpoint import FLOAT_DTYPES

log = logging.getLogger(__name__)


def count_gpus(settings: Settings) -> int:
    """Return how many GPUs a decoder with these settings could use, and refuse conflicting flags.

    Under Triton's interpreter, the cuda back end runs with no GPU.
    """
    device, backend = settings.device, settings.backend
    if ":" in device:
        raise FatalError(
            f"--device {device} is for a model in a transformers worker, and this one runs on the "
            "ranks; use --device cuda, and choose their GPUs with CUDA_VISIBLE_DEVICES"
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


def list_possible_decoders(settings: Settings) -> list[Settings]:
    """Return the models that may later load on the ranks, for which these must have their GPUs."""
    later = [model for model in settings.local_models if not model.loads_with_ranks]
    later += [settings] if settings.models_dir else []  # Its models take the top level's settings.
    return [m for m in later if m.role not in ("embedding", "rerank") and ":" not in m.device]


def choose_device(decoders: Sequence[Settings], local_rank: int) -> torch.device:
    """Return this rank's GPU if any of the decoders uses GPUs, and otherwise the CPU."""
    if not (num_gpus := max(map(count_gpus, decoders), default=0)):
        return torch.device("cpu")
    if local_rank >= num_gpus:
        raise FatalError(f"more ranks than the {num_gpus} GPUs; use fewer, or --backend cpu")
    require_usable_cards(local_rank + 1)
    return torch.device("cuda", local_rank)


def choose_backend(settings: Settings, group: Group, source: ModelSource) -> AnyBackend:
    """Return the back end for a model. Every rank must call this, and all make the same choice.

    If the tuned back end fails on any rank, --backend auto falls back to the reference back end.
    """
    name = group.device.type if settings.backend == "auto" else settings.backend
    lacks_bfloat16 = any(group.all_gather_int(_lacks_bfloat16(name, group.device)))
    dtype = FLOAT_DTYPES.get(settings.dtype) or choose_dtype(source, lacks_bfloat16)
    has_int8_cache = settings.kv_dtype == "int8"
    kv_dtype = torch.int8 if has_int8_cache else dtype
    if (
        has_int8_cache
        and group.world_rank == 0
        and any(s.indexer for s in source.whole.cache_specs)
    ):
        log.info(
            "--kv_dtype int8 leaves the indexer's keys in %s: they are few, and rounding them "
            "would change which tokens are attended to",
            str(dtype).removeprefix("torch."),
        )
    num_threads = settings.threads or max(1, usable_cores() // group.num_local_ranks)

    def make_tuned(group: Group, graph_tokens: int, kv_dtype: torch.dtype) -> AnyBackend:
        if name == "cpu":
            return CpuBackend(group, dtype, num_threads, settings.collective_timeout, kv_dtype)
        from llama_serve.backends.cuda.backend import CudaBackend  # CPU-only torch has no Triton.

        return CudaBackend(group, dtype, graph_tokens, kv_dtype)

    # Idle torch threads spin, and would take cores from the cpu back end's own thread pool.
    torch.set_num_threads(1 if name == "cpu" else num_threads)
    if name != "reference":
        problem = None
        try:
            single_rank = make_tuned(Group(group.device), graph_tokens=0, kv_dtype=dtype)
            specs = source.whole.cache_specs + source.whole.state_specs
            unsupported = map(single_rank.find_unsupported, specs)
            problem = next(filter(None, unsupported), None)
            if problem is None:
                compare_with_reference(single_rank, source, has_int8_cache)
        except Exception as error:  # Triton and the compilers that it runs raise many types.
            problem = explain(error)
            _require_working_device(group, problem)
        if not any(group.all_gather_int(problem is not None)):
            return make_tuned(group, _count_graph_tokens(settings), kv_dtype)
        problem = f"the {name} back end cannot be used: {problem or 'it failed on another rank'}"
        if settings.backend != "auto":
            raise FatalError(problem)
        log.warning("%s. FALLING BACK to the reference back end, which is much slower", problem)
    torch.set_num_threads(num_threads)
    return ReferenceBackend(group, dtype, kv_dtype)


def choose_dtype(source: ModelSource, lacks_bfloat16: bool) -> torch.dtype:
    """Return the dtype for --dtype auto: the checkpoint's, or the other one of 16 bits."""
    if (stored := source.checkpoint.dtype) == torch.float32:
        return stored
    if source.family.overflows_float16:
        return torch.bfloat16  # On an old GPU, torch emulates it.
    return torch.float16 if lacks_bfloat16 else stored


def _lacks_bfloat16(backend: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) < (8, 0)
    return backend == "cuda"  # Triton's interpreter computes bfloat16 wrongly.


def _count_graph_tokens(settings: Settings) -> int:
    """Return the most tokens in a CUDA graph: a full decode batch, or a token and its draft."""
    if settings.eager:
        return 0
    return max(settings.max_batch_size or DEFAULT_BATCH_SIZE, 1 + settings.draft_tokens)


def explain(error: BaseException) -> str:
    """Return one line that gives the root cause of an error."""
    if isinstance(error, FatalError):
        return str(error)
    while error.__cause__:
        error = error.__cause__
    # The text of Triton's CompilationError starts with the kernel's source.
    message = getattr(error, "error_message", None)
    return str(message).partition("\n")[0] if message else first_line(error)


def _require_working_device(group: Group, problem: str) -> None:
    """Refuse to fall back if the GPU is unusable, as after a kernel's illegal memory access."""
    try:
        group.synchronize()
    except RuntimeError:
        raise FatalError(
            f"the cuda back end's self-test left the GPU unusable: {problem}; "
            "use --backend reference"
        ) from None
