"""A job's Outputs always tell whether it is queued, in prefill or decoding."""

import gc
import random
import weakref

import pytest

from llama_serve.engine.progress import ProgressReporter
from llama_serve.engine.request import Status
from llama_serve.ipc.messages import Job
from tests.support import drive


@pytest.fixture(scope="module")
def model(tiny):
    return drive.load(tiny, "reference")


def state_after(output):
    return "decoding" if output.tokens else "prefill" if output.num_processed else "queued"


@pytest.mark.parametrize("overlap", [False, True])
def test_reports_follow_jobs_through_preemption(model, overlap):
    engine = drive.make_engine(model, num_blocks=6, token_budget=8, overlap=overlap)
    scheduler, told = engine.models[0].scheduler, {}
    for job_id in range(4):
        prompt = random.Random(job_id).choices(range(700), k=20)
        engine.add(Job(job_id, prompt, 30, drive.GREEDY, reports_progress=True))
        told[job_id] = ["queued"]
    while engine.is_busy:
        for output in engine.step():
            if state_after(output) != told[output.id][-1]:
                told[output.id].append(state_after(output))
        for job_id, request in scheduler.requests.items() if not overlap else ():
            if request.status is Status.WAITING:
                assert told[job_id][-1] == "queued"
    assert all(states[:3] == ["queued", "prefill", "decoding"] for states in told.values())
    assert all(states[-1] == "decoding" for states in told.values())
    assert any("decoding queued prefill decoding" in " ".join(states) for states in told.values())


def test_the_reporter_keeps_no_model_alive(model):
    engine = drive.make_engine(model)
    reporter, scheduler = ProgressReporter(), engine.models[0].scheduler
    reporter.watch(Job(0, [1], 1, reports_progress=True), scheduler)
    reporter.report()
    reference = weakref.ref(scheduler)
    del engine, scheduler
    gc.collect()
    assert reference() is None
