"""Which rows the table has on this machine, and why some of them cannot run."""

import importlib
import platform
from collections.abc import Callable, Iterable
from functools import partial

import torch

from llama_serve.check import kernels, model, speed
from llama_serve.check.compare import Case, judge
from llama_serve.check.rig import Check, Rig, Target
from llama_serve.check.supervisor import Part
from llama_serve.check.table import Result
from llama_serve.config.settings import make_settings
from llama_serve.engine.startup.backend import count_gpus
from llama_serve.errors import FatalError
from llama_serve.host import usable_cores
from llama_serve.quant.format import FORMATS
from llama_serve.weights.checkpoint import FLOAT_DTYPES

GRAPH_TOKENS = 8  # the largest bucket in a comparison


def choose_target(backend: str, dtype: str, is_quick: bool) -> Target:
    num_gpus = count_gpus(make_settings({"backend": backend}))
    if backend == "auto":
        backend = "cuda" if num_gpus else "cpu"
    is_interpreted = backend == "cuda" and not num_gpus
    if is_interpreted and dtype == "bfloat16":
        raise FatalError("Triton's interpreter has no bfloat16; use another --dtype")
    if dtype == "auto":
        is_too_old = num_gpus and torch.cuda.get_device_capability(0) < (8, 0)
        dtype = "float16" if is_interpreted or is_too_old else "bfloat16"
    return Target(backend, FLOAT_DTYPES[dtype], num_gpus, is_quick or is_interpreted)


def plan(target: Target) -> list[Part]:
    no_graphs = "" if target.backend == "cuda" else "only the cuda back end has graphs"
    one_rank = {
        "eager": _comparison(model.whole_model, 0, None),
        "graphs": no_graphs or _comparison(model.whole_model, GRAPH_TOKENS, None),
        "int4": _comparison(model.whole_model, GRAPH_TOKENS, "int4"),
        "start-up": partial(model.start_up, is_eager=False),
    }
    link = "over NCCL" if target.num_gpus else "on the processor"
    if target.num_gpus == 1:
        link = "sharing one GPU over gloo"
        no_graphs = no_graphs or "a graph cannot hold gloo's all-reduce, and NCCL needs two GPUs"
    two_ranks = {
        "eager": one_rank["eager"],
        "graphs": no_graphs or one_rank["graphs"],
        "start-up": partial(model.start_up, is_eager=bool(no_graphs)),
        "all-reduce": partial(model.all_reduce, graph_tokens=0 if no_graphs else 1),
    }
    return [
        Part("This machine", {"back end": describe}),
        Part("Kernels, against the reference back end", _kernel_checks()),
        Part("A whole model on one rank", one_rank, reserved_s=50),
        Part(f"A whole model on two ranks, {link}", two_ranks, num_ranks=2, reserved_s=50),
        _speed_part(target),
    ]


def speed_checks(scale: speed.Scale) -> dict[str, Check]:
    """Each model is loaded once, and the rows that matter most come first."""
    return {
        "bandwidth": partial(speed.bandwidth, scale),
        "matrix rate": partial(speed.matrix_rate, scale),
        **{name: partial(speed.ours, scale, name, None) for name in scale.workloads},
        **{f"{name}, transformers": partial(speed.peer, scale, name) for name in scale.workloads},
        **{f"decode, {q}": partial(speed.ours, scale, "decode", q) for q in ("int4", "int8")},
    }


def describe(rig: Rig) -> Result:
    """It builds the back end, so that a missing compiler is the first thing to show."""
    ops, num_gpus = rig.backend(), rig.target.num_gpus
    facts = [ops.name, str(ops.dtype).removeprefix("torch."), f"torch {torch.__version__}"]
    if ops.name == "cuda":
        facts.append(f"Triton {importlib.import_module('triton').__version__}")
        facts += [] if num_gpus else ["interpreted"]
    if num_gpus:
        card = torch.cuda.get_device_properties(rig.device)
        facts.append(f"{num_gpus} x {card.name} ({card.total_memory / 2**30:.0f} GiB)")
    facts.append(f"{usable_cores()} {platform.machine()} cores")
    return Result("ok", ", ".join(facts))


def _kernel_checks() -> dict[str, Check]:
    formats = {name: [name] * 2 for name in ["dense", *FORMATS]}
    formats["mixed"] = ["Q4_K", "dense", "Q6_K"]
    return {
        "embed": _comparison(kernels.embed),
        "rope_table": _comparison(kernels.rope_table),
        "add_norm": _comparison(kernels.add_norm),
        "act_and_mul": _comparison(kernels.act_and_mul),
        **{f"attention, {s}": _comparison(kernels.attention, s) for s in kernels.ATTENTION},
        "sample": _comparison(kernels.sample),
        **{f"linear, {n}": _comparison(kernels.linear, parts) for n, parts in formats.items()},
    }


def _speed_part(target: Target) -> Part:
    title = "Speed of one GPU, at Llama-3.1-8B's shape"
    if not target.num_gpus:
        return Part(title, {"every row": "it needs a GPU"})
    if target.backend != "cuda":
        return Part(title, {"every row": "only the cuda back end is timed"})
    if target.is_quick:
        return Part(title, {"every row": "--quick leaves it out"})
    return Part(title, speed_checks(speed.LLAMA_8B), reserved_s=130, is_optional=True)


def _comparison(cases: Callable[..., Iterable[Case]], *arguments: object) -> Check:
    return partial(judge, cases, arguments)
