"""The made-up steps of a warm-up, which take the paths and the memory that real ones can."""

from collections.abc import Sequence

from llama_serve.engine import loop
from llama_serve.engine.bidirectional import count_largest_step
from llama_serve.engine.request import Request, Row
from llama_serve.engine.runner import Runner
from llama_serve.engine.scheduler import ScheduledStep
from llama_serve.engine.speculative.mtp import MtpRunner
from llama_serve.engine.startup.capacity import Capacity, count_step_tokens
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.layers.decoder import Decoder
from llama_serve.parallel.step import Command, Step, count_blocks

COSTLIEST_JOB = Job(
    id=0,
    prompt=[0],
    max_tokens=1,
    sampling=Sampling(logit_bias={0: 1.0}, repeat_penalty=1.1, top_k=1000, top_p=0.9, min_p=0.01),
    num_top_logprobs=100,
)


def count_max_tokens(model: Decoder, limits: Capacity) -> int:
    max_token_budget = count_step_tokens(model.ops.group, limits.max_batch_size)
    return count_largest_step(model, max_token_budget, limits.max_batch_size)


def run_steps(runner: Runner, steps: Sequence[Step]) -> None:
    """Run steps through the same path as real ones, and wait for them to finish."""
    if isinstance(runner, MtpRunner):
        _run_with_head(runner, steps)
    elif runner.group.world_rank == 0:
        _drive(runner, steps)
        runner.group.send(Command.STOP)
    else:
        loop.worker_loop(runner.group, runner)
    runner.group.synchronize()


def _run_with_head(runner: MtpRunner, steps: Sequence[Step]) -> None:
    """Run the steps and a drafting step. Even after a failure, all ranks read up to the STOP."""
    group = runner.group
    if group.world_rank == 0:
        try:
            _drive(runner, steps)
            runner.draft(one_token_step(), [Row(Request(COSTLIEST_JOB))])
        finally:
            group.send(Command.STOP)
        return
    try:
        loop.worker_loop(group, runner)
    except Exception:
        while group.receive() is not Command.STOP:
            pass
        raise


def _drive(runner: Runner, steps: Sequence[Step]) -> None:
    for step in steps:
        rows = [Row(Request(COSTLIEST_JOB))] * len(step.logit_rows)
        runner.submit(ScheduledStep(step, rows, []))
    for _ in steps:
        runner.collect()


def list_costliest_steps(model: Decoder, limits: Capacity) -> list[Step]:
    """Return the largest prefill, the largest decode batch and one decode, all at full context."""
    context, num_tokens = limits.max_seq_len, count_max_tokens(model, limits)
    prompts = [min(context, num_tokens - start) for start in range(0, num_tokens, context)]
    # The placeholder -1 exercises the broadcast.
    sampled_id = -1 if model.ops.group.num_stages == 1 else 0
    return [
        _dummy_step(0, prompts[: limits.max_batch_size], context),
        _dummy_step(sampled_id, [1] * limits.max_batch_size, context),
        _dummy_step(sampled_id, [1], context),
    ]


def one_token_step() -> Step:
    return _dummy_step(0, [1], context=1)


def _dummy_step(token_id: int, lengths: list[int], context: int) -> Step:
    """Return a step with sequences of these `lengths`. The first ends at position `context`."""
    starts = [context - lengths[0]] + [0] * (len(lengths) - 1)
    # Every sequence uses block 0 and state slot 0, so a cache of any size will do.
    tables = [[0] * count_blocks(s + n) for s, n in zip(starts, lengths, strict=True)]
    return Step.of([[token_id] * n for n in lengths], starts, tables, range(sum(lengths)))
