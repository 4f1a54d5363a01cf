"""From a loaded model to a runner that has its KV cache and has shown that it works.

On a GPU, what a step borrows is measured: the costliest steps run over a small cache, torch keeps
the memory that they took, and the real cache gets what is left.
"""

import gc
import logging

import torch

from llama_serve.backends.base import AnyBackend
from llama_serve.engine import capacity, loops
from llama_serve.engine.capacity import Capacity
from llama_serve.engine.request import Request, Row
from llama_serve.engine.runner import Runner
from llama_serve.engine.scheduler import Plan
from llama_serve.errors import GraphMismatchError
from llama_serve.jobs import Job, Sampling
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.step import BLOCK_SIZE, Order, Step
from llama_serve.settings import Settings

log = logging.getLogger(__name__)

REMEDY = f"lower --max_batch_size or --memory_fraction, or {capacity.WAYS_OUT}"
REHEARSAL_BLOCKS = 8
COSTLIEST_JOB = Job(
    id=0,
    prompt=[0],
    max_tokens=1,
    sampling=Sampling(logit_bias={0: 1.0}, repeat_penalty=1.1, top_k=1000, top_p=0.9, min_p=0.01),
    num_top_logprobs=100,
)


def warm_up(settings: Settings, model: Decoder) -> tuple[Runner, Capacity]:
    """Every rank must call it."""
    group = model.ops.group
    with capacity.must_fit(group, "warm up", REMEDY):
        if capacity.read_card(group.device):
            limits = _plan_after_rehearsal(settings, model)
            runner = _make_runner(settings, model, limits, limits.num_blocks)
            _rehearse(runner, limits)  # Better to run out of memory now than under a client.
        else:
            limits = _plan(settings, model)
            runner = _make_runner(settings, model, limits, limits.num_blocks)
            list(runner.logits(Step.of([[0]], [0], [[0]], logit_rows=[0])))
    return runner, limits


def count_step_tokens(ops: AnyBackend, limits: Capacity) -> int:
    return max(capacity.STEP_TOKENS[ops.device.type], 2 * limits.max_batch_size)


def release_memory() -> None:
    """Destroy dropped graphs, even those in a cycle, and hand unused memory back to the card."""
    gc.collect()
    torch.cuda.empty_cache()


def _plan(settings: Settings, model: Decoder) -> Capacity:
    num_blocks = capacity.count_affordable_blocks(settings, model.ops.group, model.block_bytes())
    return capacity.plan_capacity(settings, model.config.trained_seq_len, num_blocks)


def _plan_after_rehearsal(settings: Settings, model: Decoder) -> Capacity:
    release_memory()
    limits = _plan(settings, model)  # as if steps took no memory, so the real ones are no higher
    runner = _make_runner(settings, model, limits, min(limits.num_blocks, REHEARSAL_BLOCKS))
    _rehearse(runner, limits)
    limits = _plan(settings, model)
    del runner
    model.allocate_cache(0)
    release_memory()
    return limits


def _make_runner(settings: Settings, model: Decoder, limits: Capacity, num_blocks: int) -> Runner:
    """A capture that breaks off leaves CUDA and the other ranks in no known state, so is fatal."""
    max_tokens = count_step_tokens(model.ops, limits)
    try:
        return Runner(model, num_blocks, max_tokens)
    except GraphMismatchError as error:
        if settings.backend != "auto":
            raise
        log.warning("%s. FALLING BACK to eager steps, which are slower", str(error))
    from llama_serve.backends.cuda.backend import CudaBackend

    assert isinstance(model.ops, CudaBackend)
    model.ops.buckets = []
    model.allocate_cache(0)
    release_memory()
    return Runner(model, num_blocks, max_tokens)


def _rehearse(runner: Runner, limits: Capacity) -> None:
    """Run the costliest steps by the path that real ones take, and wait for them."""
    if runner.group.rank == 0:
        steps = _costliest_steps(limits, count_step_tokens(runner.model.ops, limits))
        for step in steps:
            runner.submit(Plan(step, [Row(Request(COSTLIEST_JOB))] * len(step.logit_rows), []))
        for _ in steps:
            runner.collect()
        runner.group.send(Order.STOP)
    else:
        loops.follow(runner)
    runner.group.synchronize()


def _costliest_steps(limits: Capacity, num_tokens: int) -> list[Step]:
    """The most tokens and logits, then the most streams, each step reaching the full context."""
    context = limits.max_seq_len

    def step(token_id: int, lengths: list[int]) -> Step:
        starts = [context - lengths[0]] + [0] * (len(lengths) - 1)
        # Every page is page 0, so a cache of any size will do.
        tables = [[0] * -(-(s + n) // BLOCK_SIZE) for s, n in zip(starts, lengths, strict=True)]
        return Step.of([[token_id] * n for n in lengths], starts, tables, range(sum(lengths)))

    prompts = [min(context, num_tokens - start) for start in range(0, num_tokens, context)]
    return [
        step(0, prompts[: limits.max_batch_size]),
        step(-1, [1] * limits.max_batch_size),  # These ids come by broadcast.
        step(-1, [1]),
    ]
