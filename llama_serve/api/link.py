"""The facade's end of the pipe: sends Jobs, and deals each step's Outputs out to their readers."""

import contextlib
import itertools
from collections.abc import Callable, Generator
from queue import Empty, SimpleQueue

import msgspec

from llama_serve.api.errors import ApiError, EngineGoneError
from llama_serve.jobs import Cancel, Job, Output, Outputs, Pipe, ToFacade

DISCONNECT_POLL_S = 0.1  # how soon a client is missed while its job is queued or in prefill


class EngineLink:
    def __init__(self, pipe: Pipe[ToFacade]) -> None:
        self._pipe = pipe
        self._job_ids = itertools.count()
        # Unbounded, so that no reader can hold up the others. None says that the pipe has closed.
        self._inboxes: dict[int, SimpleQueue[Output | None]] = {}
        self._is_closed = False

    def deliver_outputs(self) -> None:
        """Drain the pipe until it closes, which raises EOFError."""
        while True:
            outputs = self._pipe.receive()
            assert isinstance(outputs, Outputs)
            for output in outputs.items:
                if inbox := self._inboxes.get(output.id):
                    inbox.put(output)

    def close(self) -> None:
        """Fail every job, present and future."""
        self._is_closed = True
        for inbox in list(self._inboxes.values()):
            inbox.put(None)

    def run(
        self, job: Job, is_abandoned: Callable[[], bool]
    ) -> Generator[list[Output], None, None]:
        """Submit a job under a fresh id, and yield each time all the Outputs that have arrived.

        Closing the generator before the last one cancels the job.
        """
        job = msgspec.structs.replace(job, id=next(self._job_ids))
        inbox = self._inboxes[job.id] = SimpleQueue()
        is_finished = False
        try:
            if self._is_closed:  # checked after the inbox is listed, so `close` cannot miss it
                raise EOFError
            self._pipe.send(job)
            while not is_finished:
                outputs = _take_all(inbox, is_abandoned)
                is_finished = outputs[-1].finish is not None
                yield outputs
        except EOFError:
            raise EngineGoneError from None
        finally:
            del self._inboxes[job.id]
            if not is_finished:
                with contextlib.suppress(EOFError):
                    self._pipe.send(Cancel(job.id))


def _take_all(inbox: SimpleQueue[Output | None], is_abandoned: Callable[[], bool]) -> list[Output]:
    outputs: list[Output] = []
    while not outputs or not inbox.empty():
        if is_abandoned():
            raise ApiError(499, "The client closed the connection")
        try:
            output = inbox.get(timeout=DISCONNECT_POLL_S)
        except Empty:
            continue
        if output is None:
            if not outputs:
                raise EOFError
            inbox.put(None)  # what came before the end is still owed to the client
            break
        outputs.append(output)
    return outputs
