"""Reports how far prefill has come, and preemptions, for the jobs that ask.

A step's cost depends on the batch, and not on the length of the queue.
"""

import time
from weakref import WeakKeyDictionary

from llama_serve.engine.request import Request
from llama_serve.engine.scheduler import Scheduler
from llama_serve.ipc.messages import Job, Output


class ProgressReporter:
    def __init__(self) -> None:
        # For each model, the computed tokens of the jobs that were running at the last report, by
        # job id. The keys are weak, so that an unloaded model is freed.
        self._seen: WeakKeyDictionary[Scheduler, dict[int, int]] = WeakKeyDictionary()

    def watch(self, job: Job, scheduler: Scheduler) -> None:
        if job.reports_progress:
            self._seen.setdefault(scheduler, {})

    def report(self) -> list[Output]:
        """Return an Output for each prompt that has advanced. A chunk counts once it is submitted.

        The last chunk is left out, since the job's next token tells of it. A preempted job gets an
        Output with no tokens and none processed.
        """
        outputs = []
        for scheduler, seen in list(self._seen.items()):
            self._seen[scheduler] = counts = {}
            for request in scheduler.running:
                job, count = request.job, request.num_computed_tokens
                if job.reports_progress:
                    counts[job.id] = count
                    is_prefill = count < len(request.tokens) - 1 or count < len(job.prompt)
                    if is_prefill and count and count != seen.get(job.id):
                        outputs.append(_output(request, count))
            for job_id in seen.keys() - counts.keys():
                if preempted := scheduler.requests.get(job_id):
                    if preempted.num_in_flight:  # The news must come after that token.
                        counts[job_id] = 0
                    else:
                        outputs.append(_output(preempted, 0))
        return outputs


def _output(request: Request, num_processed: int) -> Output:
    assert request.started_at is not None
    elapsed_s = time.perf_counter() - request.started_at
    job_id, num_cached = request.job.id, request.num_cached_tokens
    return Output(job_id, [], num_cached, elapsed_s, num_processed=num_processed)
