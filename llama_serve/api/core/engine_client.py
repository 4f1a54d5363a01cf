"""The facade's end of the pipe: sends Jobs, and deals each step's Outputs out to their readers."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from llama_serve.api.http.errors import EngineGoneError
from llama_serve.ipc.messages import Cancel, Drain, Job, Occupancy, Output, Outputs
from llama_serve.ipc.pipe import Pipe

POLL_S = 0.1  # how soon a client is missed while its job is queued or in prefill
EVENT_S = 0.00025  # generously, what one event costs when hundreds of threads are streaming
MIN_SWITCH_S = sys.getswitchinterval()
MAX_LAGGING_READERS = (
    64  # With more readers than this a step behind, the next step's news waits for them.
)

_READERS_BY_LINK: dict["EngineLink", int] = {}  # The links share one interpreter.


class EngineLink:
    """To rank 0's engine, which may run several models, or to a side process."""

    def __init__(self, pipe: Pipe[Any]) -> None:
        self.drain_requested = threading.Event()
        self._pipe = pipe
        self._job_ids = itertools.count()
        # Unbounded, so that no reader can hold up the others. None says that the pipe has closed.
        self._inboxes: dict[int, SimpleQueue[Output | None]] = {}
        self._models: dict[int, int] = {}  # of the same jobs
        self._occupancy: list[Occupancy] = []
        self._is_closed = False

    def count_jobs(self, model: int) -> int:
        """Running and queued."""
        return list(self._models.values()).count(model)

    def occupancy(self, model: int) -> Occupancy:
        """Jobs that the engine has not yet seen, as it may not in a long step, are waiting too."""
        heard = self._occupancy[model] if self._occupancy else Occupancy()
        num_jobs = self.count_jobs(model)
        num_running = min(heard.num_running, num_jobs)
        num_waiting = num_jobs - num_running
        return msgspec.structs.replace(heard, num_running=num_running, num_waiting=num_waiting)

    def deliver_outputs(self) -> None:
        """Drain the pipe until it closes, which raises EOFError."""
        while True:
            outputs = self._receive()
            # Threads that wait for the interpreter wake at this interval, in vain, and lose their
            # places in its queue. So it must outlast a round of all the streams.
            inboxes = {*self._inboxes.values()}  # One reader may have thousands of jobs.
            _READERS_BY_LINK[self] = len(inboxes)
            num_readers = sum([*_READERS_BY_LINK.values()])
            sys.setswitchinterval(max(2 * num_readers * EVENT_S, MIN_SWITCH_S))
            num_behind = sum(not inbox.empty() for inbox in inboxes)
            if num_behind > MAX_LAGGING_READERS:
                # Fewer and fuller events leave time for new requests, and a core for the engine.
                time.sleep(num_behind * EVENT_S)
                with contextlib.suppress(EOFError):  # It comes again, once these are dealt out.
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
        assert isinstance(outputs, Outputs)
        self._occupancy = outputs.occupancy or self._occupancy
        return outputs.items

    def close(self) -> None:
        """Fail every job, present and future."""
        self._is_closed = True
        for inbox in list(self._inboxes.values()):
            inbox.put(None)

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
            # Outputs may have come before the pipe closed, so the end is left to `close` to tell.
            with contextlib.suppress(EOFError):
                for job in jobs:
                    self._pipe.send(job)
            yield handle
        except EOFError:
            raise EngineGoneError from None
        finally:
            for index, job in enumerate(jobs):
                del self._inboxes[job.id], self._models[job.id]
                handle.cancel(index)


class JobHandle:
    """One request's jobs, known by their places in the list that was submitted."""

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
        """All that has arrived for each job. After a short wait, that may be nothing."""
        taken: dict[int, list[Output]] = {}
        while not taken or not self.inbox.empty():
            try:
                output = self.inbox.get(timeout=POLL_S)
            except Empty:
                break
            if output is None:
                if not taken:
                    raise EOFError
                self.inbox.put(None)  # what came before the end is still owed to the client
                break
            if (index := self.unfinished.get(output.id)) is not None:
                taken.setdefault(index, []).append(output)
                if output.finish:
                    del self.unfinished[output.id]
        return taken
