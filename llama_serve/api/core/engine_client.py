"""The API server's end of the pipe: sends Jobs, and routes each step's Outputs to requests."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from llama_serve.api.http.errors import ApiError, EngineGoneError
from llama_serve.ipc.messages import (
    Answer,
    Cancel,
    Close,
    Drain,
    DropRows,
    Job,
    KeepRows,
    Locate,
    Occupancy,
    Open,
    Output,
    Outputs,
    Result,
)
from llama_serve.ipc.pipe import Pipe

POLL_S = 0.1  # how soon a disconnect is noticed while a job is queued or in prefill
EVENT_S = 0.00025  # the CPU time of one event when hundreds of threads stream, rounded up
MIN_SWITCH_S = sys.getswitchinterval()
MAX_LAGGING_READERS = 64  # Beyond this many, outputs are delivered several steps at a time.

_READERS_BY_LINK: dict["EngineLink", int] = {}  # across links, since they share one GIL


class EngineLink:
    """A connection to rank 0's engine, with all its models, or to a transformers worker."""

    def __init__(self, pipe: Pipe[Any]) -> None:
        self.drain_requested = threading.Event()
        self.failure = ""  # why a transformers worker has died
        self._pipe = pipe
        self._job_ids = itertools.count()
        # By job id. Unbounded, so that no reader can hold up the others. None means that the pipe
        # has closed.
        self._inboxes: dict[int, SimpleQueue[Output | None]] = {}
        self._models: dict[int, int] = {}  # each job's model, by job id
        self._occupancy: dict[int, Occupancy] = {}
        self._answers: dict[int, SimpleQueue[Answer | None]] = {}  # likewise, by the question's id
        self._is_closed = False

    def count_jobs(self, model: int) -> int:
        """How many of the model's jobs are running or queued."""
        return list(self._models.values()).count(model)

    def occupancy(self, model: int) -> Occupancy:
        """The engine's last report, with the jobs that it has not yet read counted as waiting."""
        heard = self._occupancy.get(model) or Occupancy()
        num_jobs = self.count_jobs(model)
        num_running = min(heard.num_running, num_jobs)
        num_waiting = num_jobs - num_running
        return msgspec.structs.replace(heard, num_running=num_running, num_waiting=num_waiting)

    def deliver_outputs(self) -> None:
        """Drain the pipe until it closes, which raises EOFError."""
        while True:
            outputs = self._receive()
            # Threads that wait for the GIL wake at the switch interval, in vain, and lose their
            # places in its queue. So the interval must outlast one event for every stream.
            inboxes = {*self._inboxes.values()}  # One reader may have thousands of jobs.
            _READERS_BY_LINK[self] = len(inboxes)
            num_readers = sum([*_READERS_BY_LINK.values()])
            sys.setswitchinterval(max(2 * num_readers * EVENT_S, MIN_SWITCH_S))
            num_behind = sum(not inbox.empty() for inbox in inboxes)
            if num_behind > MAX_LAGGING_READERS:
                # Fewer and fuller events leave time for new requests, and a core for the engine.
                time.sleep(num_behind * EVENT_S)
                with contextlib.suppress(EOFError):  # raised again by the next receive
                    while self._pipe.poll():
                        outputs += self._receive()
            for output in outputs:
                if inbox := self._inboxes.get(output.id):
                    inbox.put(output)

    def _receive(self) -> list[Output]:
        outputs = self._pipe.receive()
        if isinstance(outputs, Drain):
            self.drain_requested.set()
            return []
        if isinstance(outputs, Answer):
            self._answers[outputs.id].put(outputs)
            return []
        assert isinstance(outputs, Outputs)
        self._occupancy = outputs.occupancy or self._occupancy
        return outputs.items

    def close(self, failure: str = "") -> None:
        """Fail every job, present and future. Without a `failure`, the server is stopping."""
        self.failure, self._is_closed = self.failure or failure, True
        _READERS_BY_LINK.pop(self, None)
        for inbox in list(self._inboxes.values()):
            inbox.put(None)
        for answers in list(self._answers.values()):
            answers.put(None)

    def ask(self, question: Locate | Open | Close) -> Result:
        """Send the engine a question, and wait for its answer."""
        answers = self._answers[question.id] = SimpleQueue()
        with contextlib.suppress(EOFError):
            if not self._is_closed:  # checked after the queue is listed, so `close` cannot miss it
                self._pipe.send(question)
                if answer := answers.get():
                    del self._answers[question.id]
                    return answer.result
        raise EngineGoneError

    def tell(self, message: KeepRows | DropRows) -> None:
        with contextlib.suppress(EOFError):  # The jobs will report that.
            self._pipe.send(message)

    def unload(self, model: int) -> None:
        """Unload a decoder, and wait until every rank has freed its memory."""
        with contextlib.suppress(EngineGoneError):
            self.ask(Close(model))

    @contextlib.contextmanager
    def counting_as_queued(self, model: int) -> Iterator[None]:
        """Count a job that cannot be submitted yet."""
        self._models[job_id := next(self._job_ids)] = model
        try:
            yield
        finally:
            del self._models[job_id]

    @contextlib.contextmanager
    def submit(self, jobs: Sequence[Job]) -> Iterator["JobHandle"]:
        """Send jobs under fresh ids. Those unfinished when the block ends are cancelled."""
        jobs = [msgspec.structs.replace(job, id=next(self._job_ids)) for job in jobs]
        handle = JobHandle(self._pipe, [job.id for job in jobs])
        self._inboxes.update({job.id: handle.inbox for job in jobs})
        self._models.update({job.id: job.model for job in jobs})
        try:
            if self._is_closed:  # checked after the inbox is listed, so `close` cannot miss it
                raise EOFError
            # Outputs may have come before the pipe closed, so leave it to `close` to report the
            # end.
            with contextlib.suppress(EOFError):
                for job in jobs:
                    self._pipe.send(job)
            yield handle
        except EOFError:
            raise (ApiError(503, self.failure) if self.failure else EngineGoneError()) from None
        finally:
            for index, job in enumerate(jobs):
                del self._inboxes[job.id], self._models[job.id]
                handle.cancel(index)


class JobHandle:
    """One request's jobs, known by their indexes in the list that was submitted."""

    def __init__(self, pipe: Pipe[Any], job_ids: list[int]) -> None:
        self.inbox: SimpleQueue[Output | None] = SimpleQueue()
        self.unfinished = {job_id: index for index, job_id in enumerate(job_ids)}
        self._pipe = pipe
        self._job_ids = job_ids

    def cancel(self, index: int) -> None:
        if self.unfinished.pop(self._job_ids[index], None) is not None:
            with contextlib.suppress(EOFError):
                self._pipe.send(Cancel(self._job_ids[index]))

    def take(self) -> dict[int, list[Output]]:
        """The outputs that have arrived, by job index. Empty if none comes within POLL_S."""
        taken: dict[int, list[Output]] = {}
        while not taken or not self.inbox.empty():
            try:
                output = self.inbox.get(timeout=POLL_S)
            except Empty:
                break
            if output is None:
                if not taken:
                    raise EOFError
                self.inbox.put(None)  # Deliver these outputs first, and raise on the next call.
                break
            if (index := self.unfinished.get(output.id)) is not None:
                taken.setdefault(index, []).append(output)
                if output.finish:
                    del self.unfinished[output.id]
        return taken
