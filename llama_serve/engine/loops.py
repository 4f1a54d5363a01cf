"""What the ranks do once they are ready: rank 0 leads, and the workers follow."""

import gc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from llama_serve.engine.engine import Engine
from llama_serve.engine.grammar import GrammarCompiler
from llama_serve.engine.runner import Runner
from llama_serve.jobs import Cancel, Job, Outputs, Pipe, ToEngine
from llama_serve.parallel.step import Order, Step

IDLE_POLL_S = 0.2
COMPILING_POLL_S = 0.002


def lead(
    engine: Engine,
    compiler: GrammarCompiler,
    pipe: Pipe[ToEngine],
    should_stop: Callable[[], bool],
    heartbeat_s: float,
    step_deadline: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    group = engine.runner.group
    gc.freeze()  # A full collection would walk all of torch's objects, for many steps' time.
    last_sent_at = time.monotonic()
    while not should_stop():
        if not engine.is_busy:
            pipe.poll(COMPILING_POLL_S if compiler.is_busy else min(IDLE_POLL_S, heartbeat_s))
        while pipe.poll():
            match pipe.receive():
                case Job() as job if job.grammar:
                    compiler.add(job)
                case Job() as job:
                    engine.scheduler.add(job)
                case Cancel(id=job_id):
                    compiler.remove(job_id)
                    engine.scheduler.remove(job_id)
        for job, matcher in compiler.take_finished():
            engine.scheduler.add(job, matcher)
        if engine.is_busy:
            with step_deadline():
                outputs = engine.step()
            if outputs:
                pipe.send(Outputs(outputs))
            last_sent_at = time.monotonic()
        elif time.monotonic() - last_sent_at >= heartbeat_s:
            group.send(Order.WAIT)
            last_sent_at = time.monotonic()
    gc.unfreeze()
    pipe.close()
    group.send(Order.STOP)


def follow(runner: Runner) -> None:
    while (message := runner.group.receive()) is not Order.STOP:
        if isinstance(message, Step):
            runner.follow(message)
