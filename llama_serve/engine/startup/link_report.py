"""Checks the links that a model's steps use, and logs what its all-reduces cost."""

import logging
import time

from llama_serve.engine.runner import Runner
from llama_serve.parallel.links import check_links, time_all_reduce
from llama_serve.parallel.step import Step

SLOW_S = 50e-6  # A shorter time is mostly that of the call from Python, which a replay saves.

log = logging.getLogger(__name__)


def report_links(name: str, runner: Runner) -> None:
    """Every rank must call this, after the model's warm-up and before its first request."""
    model, group = runner.model, runner.group
    check_links(group, model.ops)
    if group.size == 1:
        return
    latency_s, advice = time_all_reduce(group, model.ops, model.config.hidden_size), ""
    if latency_s > SLOW_S and group.size == group.world_size:
        num_all_reduces = len(model.residuals) + 1  # One follows the embedding.
        if num_all_reduces * latency_s > _time_decode_step(runner) / 2:
            stages = f" {group.size}" if group.is_on_one_node else ", with a stage for each machine"
            advice = f", and {num_all_reduces} take most of a decode step; try --pipeline{stages}"
    if group.rank == group.stage == 0:
        log.info("%s: an all-reduce of one token takes %.0f us%s", name, latency_s * 1e6, advice)


def _time_decode_step(runner: Runner) -> float:
    """The step writes to KV block 0 and state slot 0, which no request holds yet."""
    start = time.perf_counter()
    runner.execute(Step.of([[0]], [0], [[0]], [0]))
    runner.group.synchronize()
    return time.perf_counter() - start
