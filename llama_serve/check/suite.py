"""Which rows the table has on this machine, and why some of them cannot run."""

import importlib
import platform
from collections import Counter
from functools import partial

import torch

from llama_serve.backends.cases import CASES, list_cases
from llama_serve.check import model, server, speed
from llama_serve.check.rig import Check, Rig, Target
from llama_serve.check.supervisor import Part
from llama_serve.check.table import Finding, Result, judge
from llama_serve.config.settings import make_settings
from llama_serve.engine.startup.backend import count_gpus
from llama_serve.engine.startup.cards import require_usable_cards
from llama_serve.errors import FatalError
from llama_serve.host import usable_cores
from llama_serve.models.registry import FAMILIES
from llama_serve.weights.checkpoint import FLOAT_DTYPES

GRAPH_TOKENS = 8  # the largest bucket in a comparison
ROW_NAMES = {"rope_table": "rotation", "act_and_mul": "gated"}  # where the report has its own


def choose_target(backend: str, dtype: str, is_quick: bool) -> Target:
    num_gpus = count_gpus(make_settings({"backend": backend}))
    if num_gpus:
        require_usable_cards(num_gpus)
    if backend == "auto":
        backend = "cuda" if num_gpus else "cpu"
    is_interpreted = backend == "cuda" and not num_gpus
    if is_interpreted and dtype == "bfloat16":
        raise FatalError("Triton's interpreter has no bfloat16; use another --dtype")
    if dtype == "auto":
        is_too_old = any(torch.cuda.get_device_capability(i) < (8, 0) for i in range(num_gpus))
        dtype = "float16" if is_interpreted or is_too_old else "bfloat16"
    return Target(backend, FLOAT_DTYPES[dtype], num_gpus, is_quick or is_interpreted)


def plan(target: Target) -> list[Part]:
    no_graphs = "" if target.backend == "cuda" else "only the cuda back end has graphs"
    kernels = {ROW_NAMES.get(row, row): partial(compare_op, row=row) for row in CASES}
    one_rank = {
        "eager": partial(model.whole_model, graph_tokens=0, quantize=None),
        "graphs": no_graphs or partial(model.whole_model, graph_tokens=GRAPH_TOKENS, quantize=None),
        "int4": partial(model.whole_model, graph_tokens=GRAPH_TOKENS, quantize="int4"),
        "start-up": model.start_up,
    }
    return [
        Part("This machine", {"back end": describe}),
        Part("Kernels, against the reference back end", kernels),
        Part("A whole model on one rank", one_rank, reserved_s=50),
        _families_part(target),
        *_split_parts(target, one_rank["eager"], one_rank["graphs"]),
        _server_part(target),
        _speed_part(target, "Llama-3.1-8B", speed_checks(speed.LLAMA_8B), reserved_s=60),
        _speed_part(target, "Qwen3-30B-A3B", brief_checks(speed.QWEN3_30B_A3B), reserved_s=30),
        _speed_part(target, "Qwen3.6-35B-A3B", brief_checks(speed.QWEN3_6_35B_A3B), reserved_s=20),
        _speed_part(target, "Qwen3.8-27B", brief_checks(speed.QWEN3_8_27B), reserved_s=20),
    ]


def speed_checks(scale: speed.Scale) -> dict[str, Check]:
    """Each model is loaded once, and the rows that matter most come first."""
    return {
        "bandwidth": partial(speed.bandwidth, scale),
        "matrix rate": partial(speed.matrix_rate, scale),
        "short turn": partial(speed.short_turn, scale),
        **{name: partial(speed.ours, scale, name, None) for name in scale.workloads},
        **{f"{name}, transformers": partial(speed.peer, scale, name) for name in scale.workloads},
        **{f"decode, {q}": partial(speed.ours, scale, "decode", q) for q in ("int4", "int8")},
    }


def brief_checks(scale: speed.Scale) -> dict[str, Check]:
    """The rows for the other shapes. If time is short, both decode rows have run first."""
    return {
        "decode, int4": partial(speed.ours, scale, "decode", "int4"),
        **{name: partial(speed.ours, scale, name, None) for name in scale.workloads},
    }


def describe(rig: Rig) -> Result:
    """It builds the back end, so that a missing compiler is the first thing to show."""
    ops, num_gpus = rig.backend(), rig.target.num_gpus
    facts = [ops.name, str(ops.dtype).removeprefix("torch."), f"torch {torch.__version__}"]
    if ops.name == "cuda":
        facts.append(f"Triton {importlib.import_module('triton').__version__}")
        facts += [] if num_gpus else ["interpreted"]
    if num_gpus:
        cards = map(torch.cuda.get_device_properties, range(num_gpus))
        kinds = Counter(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards)
        facts += [f"{number} x {kind}" for kind, number in kinds.items()]
    facts.append(f"{usable_cores()} {platform.machine()} cores")
    return Result("ok", ", ".join(facts))


def compare_op(rig: Rig, row: str) -> Result:
    """Run one row of the table of op cases."""
    findings = []
    for case in list_cases(row, rig.target.is_quick):
        ops = rig.backend(case.graph_tokens)
        findings.append(Finding(str(case), case.error(ops), case.limit(ops)))
    return judge(findings)


def _families_part(target: Target) -> Part:
    """A row for each `Family.tiny` variant. Triton's interpreter has time for one a family."""
    is_interpreted = target.backend == "cuda" and not target.num_gpus
    names = [name for family in FAMILIES for name in [*family.tiny][-1 if is_interpreted else 0 :]]
    checks = {n: partial(model.tiny_variant, graph_tokens=GRAPH_TOKENS, name=n) for n in names}
    return Part("A tiny model of each family", checks, reserved_s=30)


def _split_parts(target: Target, eager: Check | str, graphs: Check | str) -> list[Part]:
    """A rank on each GPU, and at least two: as one stage, as a stage each, and as a mixture."""
    num_ranks, parts = max(target.num_gpus, 2), []
    link = {0: "on the processor", 1: "sharing one GPU over NCCL"}.get(target.num_gpus, "over NCCL")
    mixtures = [2] if num_ranks > 2 and num_ranks % 2 == 0 else []
    for num_stages in (1, *mixtures, num_ranks):
        checks: dict[str, Check | str] = {
            "links": model.links,
            "eager": eager,
            "graphs": graphs,
            "start-up": model.start_up,
        }
        if num_stages == 1:
            checks["all-reduce"] = model.all_reduce
        stages = f" in {num_stages} stages" if num_stages > 1 else ""
        title = f"A whole model on {num_ranks} ranks{stages}, {link}"
        parts.append(
            Part(title, checks | {"stop": model.leave}, num_ranks, num_stages, reserved_s=25)
        )
    return parts


def _server_part(target: Target) -> Part:
    title = "The server, over HTTP"
    if target.backend == "cuda" and not target.num_gpus:
        return Part(title, {"every row": "Triton's interpreter is too slow"})
    checks = [server.start, server.stream, server.crowd, server.tools, server.schema, server.stop]
    return Part(title, {check.__name__: check for check in checks}, reserved_s=35)


def _speed_part(target: Target, shape: str, checks: dict[str, Check], reserved_s: float) -> Part:
    title = f"Speed of one GPU, at {shape}'s shape"
    if not target.num_gpus:
        return Part(title, {"every row": "it needs a GPU"})
    if target.backend != "cuda":
        return Part(title, {"every row": "only the cuda back end is timed"})
    if target.is_quick:
        return Part(title, {"every row": "--quick leaves it out"})
    return Part(title, checks, reserved_s=reserved_s, is_optional=True)
