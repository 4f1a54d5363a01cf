"""Rank 0's part in loading and unloading models while it serves: it answers the API server.

Only finding files and reading weights take long, and threads do both. The other ranks hear of each
change between two steps, when none is in flight.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.engine import Engine
from llama_serve.engine.model_state import ModelState, make_scheduler
from llama_serve.engine.rank_models import RankModels
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.startup.capacity import count_step_tokens
from llama_serve.engine.startup.discover import locate_and_log, ranks_of
from llama_serve.errors import FatalError, LoadError, first_line, needs_more_room
from llama_serve.ipc.messages import Answer, Close, Failed, Load, Locate, Open, Outputs, ToEngine
from llama_serve.ipc.pipe import Pipe
from llama_serve.parallel.group import Group
from llama_serve.parallel.step import Command, Unload

MAX_DOWNLOADS = 8

log = logging.getLogger(__name__)


class ModelDriver:
    """The engine's ModelChanges. It keeps `engine` and `compilers` in step with a rank's models."""

    def __init__(
        self,
        rank: RankModels,
        group: Group,
        pipe: Pipe[ToEngine],
        step_deadline: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.engine = Engine()
        self.compilers: dict[int, GrammarCompiler] = {}
        self._rank, self._group, self._pipe, self._step_deadline = rank, group, pipe, step_deadline
        self._finders = ThreadPoolExecutor(MAX_DOWNLOADS, thread_name_prefix="locating")
        self._opening = 0  # the id of the model that is loading
        for model_id in rank.models:
            self._serve(model_id)

    @property
    def is_busy(self) -> bool:
        return self._rank.is_loading

    def handle(self, message: ToEngine) -> None:
        match message:
            case Locate():
                self._finders.submit(self._locate, message)
            case Open():
                self._command(Command.LOAD)
                self._opening = message.id
                self._rank.begin_load(message)
            case Close(id=model_id):
                self._command(Unload(model_id))
                del self.engine.models[model_id], self.compilers[model_id]
                self._rank.unload(model_id)
                self._pipe.send(Answer(model_id))

    def advance(self) -> None:
        if not self._rank.has_read:
            return
        self._command(Command.WARM_UP)
        try:
            self._serve(self._rank.finish_load())
        except LoadError as error:
            self._pipe.send(Answer(self._opening, _describe_failure(error)))
        else:
            self._pipe.send(Answer(self._opening, self._rank.models[self._opening].ready))

    def _command(self, command: Command | Unload) -> None:
        with self._step_deadline():
            outputs = self.engine.collect_all()
        if outputs:
            self._pipe.send(Outputs(outputs))
        self._group.send(command)

    def _serve(self, model_id: int) -> None:
        loaded = self._rank.models[model_id]
        runner, limits = loaded.runner, loaded.limits
        scheduler = make_scheduler(
            runner.model, limits.all_pools, limits.max_batch_size, loaded.proposer
        )
        budget = TokenBudget(count_step_tokens(runner.group, limits.max_batch_size))
        assert loaded.compiler
        self.engine.models[model_id] = ModelState(runner, scheduler, budget)
        self.compilers[model_id] = loaded.compiler

    def _locate(self, order: Locate) -> None:
        result: Load | Failed
        try:
            result, _ = locate_and_log(order.settings, ranks_of(self._group))
        except Exception as error:
            if not isinstance(error, FatalError):
                log.error("could not find a model", exc_info=error)
            result = _describe_failure(error)
        with suppress(EOFError):  # The main thread notices that too.
            self._pipe.send(Answer(order.id, result))


def _describe_failure(error: Exception) -> Failed:
    reason = first_line(error).encode(errors="backslashreplace").decode()  # It may quote any path.
    return Failed(reason, needs_more_room(error))
