"""The serving loops: rank 0 drives the engine, and the other ranks execute its steps."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from llama_serve.engine.engine import Engine
from llama_serve.engine.images import ImageError
from llama_serve.engine.pipeline import FirstStage
from llama_serve.engine.runner import Runner
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import (
    Cancel,
    Drained,
    DropRows,
    Failed,
    Job,
    KeepRows,
    Occupancy,
    Output,
    Outputs,
    ToEngine,
)
from llama_serve.ipc.pipe import Pipe
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Command, Step, Unload

IDLE_POLL_S = 0.2
BUSY_POLL_S = 0.002  # while a thread compiles a grammar or loads a model

Compilers = Mapping[int, GrammarCompiler]  # by model id


class ModelChanges(Protocol):
    """Loads and unloads the engine's models, as the API server asks."""

    @property
    def is_busy(self) -> bool: ...

    def handle(self, message: ToEngine) -> None: ...

    def advance(self) -> None:
        """Do whatever is ready to be done between two steps."""


def driver_loop(
    group: Group,
    engine: Engine,
    compilers: Compilers,
    pipe: Pipe[ToEngine],
    should_stop: Callable[[], bool],
    heartbeat_s: float,
    step_deadline: Callable[[], AbstractContextManager[None]] = nullcontext,
    changes: ModelChanges | None = None,
) -> None:
    """Serve on rank 0 until the API server has drained or `should_stop` returns True."""
    last_sent_at = time.monotonic()
    reported = _occupancy(engine, compilers)
    while not should_stop():
        is_loading = changes and changes.is_busy
        if not engine.is_busy:
            is_awaiting = is_loading or any(compiler.is_busy for compiler in compilers.values())
            pipe.poll(BUSY_POLL_S if is_awaiting else min(IDLE_POLL_S, heartbeat_s))
        if not _receive_messages(engine, compilers, pipe, changes):
            break
        if changes and is_loading:
            changes.advance()
        outputs = []
        if engine.is_busy:
            with step_deadline():
                outputs = engine.step()
            last_sent_at = time.monotonic()
        elif time.monotonic() - last_sent_at >= heartbeat_s:
            group.send(Command.WAIT)
            last_sent_at = time.monotonic()
        if (occupancy := _occupancy(engine, compilers)) != reported:
            pipe.send(Outputs(outputs, reported := occupancy))
        elif outputs:
            pipe.send(Outputs(outputs))
    pipe.close()
    group.send(Command.STOP)


def _receive_messages(
    engine: Engine, compilers: Compilers, pipe: Pipe[ToEngine], changes: ModelChanges | None
) -> bool:
    """Apply the API server's waiting messages. Return False once the API server has drained."""
    while pipe.poll():
        match pipe.receive():
            case Job() as job:
                _accept(job, engine, compilers, pipe)
            case KeepRows(model=model_id, digest=digest, rows=rows):
                if model := engine.models.get(model_id):  # It may have been unloaded.
                    model.image_rows[digest] = rows
            case DropRows(model=model_id, digest=digest):
                if model := engine.models.get(model_id):
                    model.image_rows.pop(digest, None)
            case Cancel(id=job_id):
                engine.remove(job_id)
                for compiler in compilers.values():
                    compiler.remove(job_id)
            case Failed(reason=reason):
                raise FatalError(reason)
            case Drained():
                return False
            case message if changes:
                changes.handle(message)
    for compiler in compilers.values():
        for job, matcher in compiler.take_finished():
            engine.add(job, matcher)
    return True


def _accept(job: Job, engine: Engine, compilers: Compilers, pipe: Pipe[ToEngine]) -> None:
    """Take a new job. One with a grammar reaches the engine only after its grammar has compiled."""
    if job.images:
        try:
            job = engine.models[job.model].hold_images(job)
        except ImageError as error:
            pipe.send(Outputs([Output(job.id, [], 0, 0.0, "error", str(error))]))
            return
    if job.is_constrained:
        compilers[job.model].add(job)
    else:
        engine.add(job)


def _occupancy(engine: Engine, compilers: Compilers) -> dict[int, Occupancy]:
    return {
        model_id: model.scheduler.occupancy(num_compiling=compilers[model_id].num_jobs)
        for model_id, model in engine.models.items()
    }


def worker_loop(group: Group, *runners: Runner) -> None:
    """Execute rank 0's steps until it sends STOP. `runners` has one runner for each model."""
    execute_steps(group, dict(enumerate(runners)))


def execute_steps(group: Group, runners: Mapping[int, Runner]) -> Command | Unload:
    """Execute rank 0's steps until it sends STOP, WARM_UP, LOAD or an Unload, and return that.

    Rank 0 has collected every step in flight before it sends one of the last three.
    """
    unfinished: deque[FirstStage] = deque()
    while True:
        if isinstance(message := group.receive(), Step):
            runner = runners[message.model]
            runner.execute(message)
            if isinstance(runner, FirstStage):
                unfinished.append(runner)
        elif message is Command.FINISH:
            unfinished.popleft().finish()
        elif message is not Command.WAIT:
            return message
