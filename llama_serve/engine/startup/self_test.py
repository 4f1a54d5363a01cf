"""The start-up self-test: compares a tuned back end with `reference`, on this rank alone."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from llama_serve.backends import cases
from llama_serve.backends.attention_cases import Attention, Int8Attention, MultiAxisRopeTable
from llama_serve.backends.base import AnyBackend
from llama_serve.backends.compare import (
    Case,
    Schedule,
    count_cache_blocks,
    make_steps,
    to_host,
    truth,
)
from llama_serve.backends.expert_cases import Experts, Route
from llama_serve.backends.recurrent_cases import DRAFTS, Recurrent
from llama_serve.engine.runner import Runner
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.quant.format import UNIT

# As shares of the logits' RMS, on a model that only a wrong kernel could move by much more.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
QUANTIZED_TOLERANCE = 0.4  # Below float32, a matmul may round its activations to 8 bits.

VOCAB_SIZE = 100
# These steps reach every kind of attention tile and matmul, and attend over many rounds of keys.
SCHEDULE = [[300, 1], [60, 1], [1, 1]]
# Triton's interpreter is slow, and compiles nothing that could fail.
INTERPRETED_SCHEDULE = [[50, 1], [1, 1]]
SHORT_SPAN = 37  # in place of a window, budget or interval that no test prompt would pass
LONG_SPAN = 1100  # of a window or a context, over which a GPU splits a short turn's keys
LOW_SOFTCAP = 1.5  # likewise, in place of one that no test score would near


def compare_with_reference(
    ops: AnyBackend, served: ModelSource, has_int8_cache: bool = False
) -> None:
    """Raises FatalError if `ops` goes wrong on the model's layers, weight formats or sampling.

    An int8 cache is tested on attention alone, since its rounding would blur the logits.
    """
    schedule = SCHEDULE if ops.name == ops.device.type else INTERPRETED_SCHEDULE
    for format in [None, *served.list_formats()]:
        sizes = (3 * UNIT, 5 * UNIT) if format else (72, 100)
        config = served.config.shrink(VOCAB_SIZE, *sizes)
        source = ModelSource.random(served.family, config, ops.dtype)
        source = replace(source, rope_override=served.rope_override)
        if format:
            source = source.quantized((format, format))
        ours, expected = (_logits(Decoder(source, each), schedule) for each in (ops, truth()))
        error = ((ours - expected).abs().max() / expected.square().mean().sqrt()).item()
        is_rounded = format and ops.dtype != torch.float32
        limit = QUANTIZED_TOLERANCE if is_rounded else logits_tolerance(source, ops.dtype, schedule)
        if not error <= limit:
            raise FatalError(
                f"on {format or 'dense'} weights its logits differ from the reference back end's "
                f"by {error:.3g} of their size"
            )
    make = Int8Attention if has_int8_cache else Attention
    spans = [SHORT_SPAN, LONG_SPAN] if ops.device.type == "cuda" else [SHORT_SPAN]
    for case in (case for span in spans for case in _attention_cases(served, make, span)):
        if not (error := case.error(ops)) <= TOLERANCES[ops.dtype]:
            raise FatalError(
                f"its attention's results differ from the reference back end's by {error:.3g} of "
                f"their size ({case})"
            )
    for state_spec in {
        str(Recurrent(spec, [])): spec for spec in source.whole.state_specs
    }.values():
        recurrent = Recurrent(state_spec, DRAFTS)  # The shrunk model had no drafts or snapshots.
        if not recurrent.error(ops) <= recurrent.limit(ops):
            raise FatalError(
                f"its recurrent state differs from the reference back end's ({recurrent})"
            )
    for routing in dict.fromkeys(served.whole.routings):
        # The shrunk model's tokens take all of a few experts, so it makes no choice.
        experts = Experts(["dense"] * 3, routing.num_experts, routing.top_k, 32, 32, heights=[20])
        for each in (Route(routing), experts):
            if not each.error(ops) <= each.limit(ops):
                raise FatalError(f"its experts differ from the reference back end's ({each})")
    for image_case in _image_cases(served):
        if not image_case.error(ops) <= image_case.limit(ops):
            raise FatalError(
                f"its images' embeddings or positions differ from the reference back end's "
                f"({image_case})"
            )
    if cases.MaskLogits(VOCAB_SIZE).error(ops):
        raise FatalError("its masked logits differ from the reference back end's")
    if cases.Sample(cases.SAMPLINGS * 2).error(ops):
        raise FatalError("its sampled tokens differ from the reference back end's")


def logits_tolerance(source: ModelSource, dtype: torch.dtype, schedule: Schedule) -> float:
    """The error that rounding to `dtype` explains in a random model's logits.

    YaRN, LongRoPE and query scaling multiply the attention scores, and so their rounding errors.
    """
    length = max(map(sum, zip(*schedule, strict=True)))
    amplitude = max([1.0, *(rope.amplitude for rope in source.whole.ropes)])
    scalings = filter(None, (spec.query_scaling for spec in source.whole.cache_specs))
    growth = max((s.beta * math.log1p(length // s.interval) for s in scalings), default=0.0)
    return TOLERANCES[dtype] * amplitude**2 * (1 + growth)


def run_logits(runner: Runner, schedule: Schedule, last_rows: int = 0) -> Tensor:
    """The logits of each step's `last_rows`, or of all its rows. The caches start as NaN."""
    model = runner.model
    logits: list[Tensor] = []
    for tensor in model.cache.tensors():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    for step in make_steps(schedule, model.config.vocab_size, 2 if model.short_context else 1):
        logits += map(
            to_host, runner.logits(replace(step, logit_rows=step.logit_rows[-last_rows:]))
        )
    return torch.cat(logits)


def _logits(model: Decoder, schedule: Schedule) -> Tensor:
    runner = Runner(model, count_cache_blocks(schedule), max(map(sum, schedule)))
    return run_logits(runner, schedule, last_rows=16)


def _attention_cases(served: ModelSource, make: type[Attention], span: int) -> list[Attention]:
    """One for each kind of attention layer, with at most two KV heads and a window of `span`.

    They show what the shrunk model can hide: its window is longer than its prompt, and multipliers
    such as Granite's leave its logits all but blind to attention.
    """
    found = {}  # by description, which layers of one kind share
    for spec in served.whole.cache_specs:
        num_kv_heads = min(spec.num_kv_heads, 2)
        spec = replace(
            spec,
            num_heads=num_kv_heads * spec.num_heads // spec.num_kv_heads,
            num_kv_heads=num_kv_heads,
            window=spec.window and span,
            softcap=spec.softcap and LOW_SOFTCAP,
            indexer=spec.indexer
            and replace(spec.indexer, top_k=SHORT_SPAN // spec.indexer.group_size),
            query_scaling=spec.query_scaling and replace(spec.query_scaling, interval=SHORT_SPAN),
        )
        for rope in served.whole.ropes:
            rotary_dim, variants = min(rope.dim, spec.head_dim), len(rope.frequencies())
            case = make(spec, [[span + 23, 90], [49, 1]], rotary_dim, variants)
            found[str(case)] = case
            if spec.bidirectional_images:
                case = make(spec, [[span - 7, 60], [49, 1]], rotary_dim, variants, images=True)
                found[str(case)] = case
    return list(found.values())


def _image_cases(served: ModelSource) -> list[Case]:
    """Those that are not attention's. The shrunk model's prompts have no images."""
    ropes = (MultiAxisRopeTable(rope.dim, 20) for rope in served.whole.ropes if rope.sections)
    return [cases.EmbedImages(72), *ropes]
