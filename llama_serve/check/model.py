"""A whole random-weight model beside the reference back end's, and the links between ranks."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from llama_serve.backends.base import AnyBackend
from llama_serve.backends.compare import (
    capture,
    count_cache_blocks,
    make_steps,
    relative_error,
    rounds_activations,
    truth,
)
from llama_serve.check.drive import Prompts, generate, make_engine
from llama_serve.check.rig import Rig, Target
from llama_serve.check.table import Finding, Result, judge
from llama_serve.config.settings import make_settings
from llama_serve.engine.loop import worker_loop
from llama_serve.engine.runner import Runner
from llama_serve.engine.startup.backend import choose_backend
from llama_serve.engine.startup.self_test import QUANTIZED_TOLERANCE, logits_tolerance, run_logits
from llama_serve.engine.startup.warmup import warm_up
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.models import qwen3
from llama_serve.models.registry import tiny_config
from llama_serve.parallel.links import check_links
from llama_serve.parallel.step import BLOCK_SIZE, Command, Step
from llama_serve.weights.quantize_on_load import CHOICES

NUM_KV_HEADS = 3
# Two ranks get unequal shares of its heads, FFN columns and vocabulary.
CONFIG = qwen3.Config(
    vocab_size=2000,
    hidden_size=512,
    intermediate_size=1376,
    num_hidden_layers=2,
    num_attention_heads=12,
    num_key_value_heads=NUM_KV_HEADS,
    head_dim=128,
    max_position_embeddings=4096,
    attention_bias=True,
    use_sliding_window=True,
    sliding_window=24,
    max_window_layers=1,
)
QUICK_CONFIG = msgspec.structs.replace(
    CONFIG, vocab_size=200, hidden_size=96, intermediate_size=96, num_attention_heads=3, head_dim=32
)
# A schedule for logits, then the lengths of prompts and of their replies. A graph is replayed with
# other sequences and lengths than before, and with padding rows.
FULL_WORK = (
    [[600, 15, 1], [1, 1, 1], [1, 0, 0], [0, 1, 0], [1, 90, 1], [5, 1, 0], [1, 1, 1]],
    [14, 1, 7],
    24,
)
QUICK_WORK = [[50, 0, 1], [1, 1, 1], [0, 3, 0]], [2, 1], 3


def whole_model(rig: Rig, graph_tokens: int, quantize: str | None) -> Result:
    source = _random_model(rig)
    if quantize:
        source = source.quantized(CHOICES[quantize])
    return _compare(rig.backend(graph_tokens), source, rig.target.is_quick)


def tiny_variant(rig: Rig, graph_tokens: int, name: str) -> Result:
    """One of the variants in a `Family.tiny`."""
    family, config = tiny_config(name)
    if rig.target.dtype != torch.float32:
        config = config.with_few_experts(config.intermediate_size).with_usual_scale()
    source = ModelSource.random(family, config, rig.target.dtype)
    return _compare(rig.backend(graph_tokens), source, is_quick=True)


def _compare(ops: AnyBackend, source: ModelSource, is_quick: bool) -> Result:
    """Compare logits, then greedy replies. Every rank must call it, and rank 0 judges."""
    schedule, prompt_lengths, reply_tokens = QUICK_WORK if is_quick else FULL_WORK
    num_blocks, step_tokens = count_cache_blocks(schedule), max(map(sum, schedule))
    engine = make_engine(Decoder(source, ops), num_blocks, step_tokens, num_streams=3)
    runner = engine.models[0].runner
    has_stages = ops.group.num_stages > 1  # whose logits only the engine can compute
    found = None if has_stages else run_logits(runner, schedule)
    if ops.group.world_rank > 0:
        worker_loop(ops.group, runner)
        return Result("ok", "")
    prompts = [list(range(length, 2 * length)) for length in prompt_lengths]
    replies = generate(engine, prompts, reply_tokens)
    ops.group.send(Command.STOP)

    is_rounded = source.list_formats() and rounds_activations(ops)
    limit = QUANTIZED_TOLERANCE if is_rounded else logits_tolerance(source, ops.dtype, schedule)
    reference = Runner(Decoder(source, truth()), num_blocks, step_tokens)
    errors = {}
    if found is not None:
        errors["logits"] = relative_error(found, run_logits(reference, schedule))
    errors["greedy tokens"] = regret(reference, prompts, replies)
    return judge([Finding(label, error, limit) for label, error in errors.items()])


def start_up(rig: Rig) -> Result:
    """The server's own way from a checkpoint to a runner: its self-test, capture and warm-up."""
    target, source = rig.target, _random_model(rig)
    context, num_streams = target.size((512, 16), (16, 1))
    flags = {"max_seq_len": context, "max_batch_size": num_streams, "draft_tokens": 0}
    settings = make_settings({"backend": target.backend, **flags})
    ops = choose_backend(settings, rig.group, source)
    ((_, limits),) = warm_up([(settings, Decoder(source, ops))])
    return Result("ok", f"ready, with a KV cache of {limits.num_blocks * BLOCK_SIZE} tokens")


def choose_config(target: Target, num_ranks: int, num_stages: int = 1) -> qwen3.Config:
    """Return a config with a KV head for each of a stage's ranks, and a layer for each stage."""
    config = target.size(CONFIG, QUICK_CONFIG)
    factor = -(-num_ranks // NUM_KV_HEADS)
    return msgspec.structs.replace(
        config,
        num_attention_heads=factor * config.num_attention_heads,
        num_key_value_heads=factor * NUM_KV_HEADS,
        intermediate_size=factor * config.intermediate_size,
        num_hidden_layers=max(config.num_hidden_layers, num_stages),
    )


def _random_model(rig: Rig) -> ModelSource:
    config = choose_config(rig.target, rig.group.size, rig.group.num_stages)
    return ModelSource.random(qwen3.FAMILY, config, rig.target.dtype)


def regret(reference: Runner, prompts: Prompts, replies: list[list[int]]) -> float:
    """The furthest that a chosen token's logit is below the best, as a share of the logits' RMS.

    Tokens cannot simply be compared, since rounding may swap near ties.
    """
    gaps = []
    for prompt, reply in zip(prompts, replies, strict=True):
        text = prompt + reply[:-1]
        table, rows = range(len(text) // BLOCK_SIZE + 1), range(len(prompt) - 1, len(text))
        logits = torch.cat([*reference.logits(Step.of([text], [0], [table], rows))])
        chosen = logits[torch.arange(len(reply)), reply]
        gaps.append((logits.amax(dim=1) - chosen) / logits.square().mean().sqrt())
    return torch.cat(gaps).max().item()


def links(rig: Rig) -> Result:
    check_links(rig.group, rig.backend())
    return Result("ok", "known values, few and many, arrive unchanged")


def leave(rig: Rig) -> Result:
    """As the server does, now that the earlier rows' graphs are gone. No check can follow it."""
    rig.group.leave()
    return Result("ok", "the process groups are destroyed")


def all_reduce(rig: Rig) -> Result:
    """At an 8B model's width, inside a step: in a graph for one token, if there are graphs."""
    ops, width, many = rig.backend(graph_tokens=1), 4096, rig.target.size(512, 32)
    count = rig.target.size(64, 4)  # in a step
    table = ops.matrix([torch.zeros(1, width)])

    def forward(batch: Any) -> Tensor:
        x = ops.embed(batch, table, 0)
        for _ in range(count):
            x = ops.all_reduce(x)
        return x

    run = capture(ops, forward, many)
    one, prompt = make_steps([[1], [many]], vocab_size=1)
    one_s = rig.best_time_s(lambda: run(one), rig.target.size(10, 1)) / count
    many_s = rig.best_time_s(lambda: run(prompt)) / count
    rate = run(prompt).nbytes / many_s
    return Result(
        "ok",
        f"{one_s * 1e6:,.0f} us for 1 x {width}; "
        f"{many_s * 1e6:,.0f} us for {many} x {width}, or {rate / 1e9:.3g} GB/s",
    )
