"""How owners share a transformers worker."""

from collections import Counter
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from llama_serve.hf_worker import generate
from llama_serve.ipc.messages import Job, Sampling
from tests.support import hf_models
from tests.support.hf_models import GPT2_IDS, InProcessWorker, tokens_of

GREEDY = Sampling(temperature=0)
pytestmark = pytest.mark.usefixtures("inference_mode")


@pytest.fixture
def inference_mode():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    hf_models.write(folder, "AutoModelForCausalLM", "gpt2", "gpt2", **GPT2_IDS)
    return InProcessWorker(folder, max_batch_size=4)


def take_steps(worker, jobs, num_steps):
    for job in jobs:
        worker.runner.add(job)
    return [output for _ in range(num_steps) for output in worker.runner.step()]


def test_a_newcomer_takes_a_place_and_changes_no_reply(writer):
    scored = {"score_prompt": True, "num_top_logprobs": 1}
    jobs = [Job(i, [7 + i, 8, 9], 6, GREEDY, owner="a", **scored) for i in range(5)]
    alone = writer.run(jobs)
    outputs = take_steps(writer, jobs, 8)
    outputs += take_steps(writer, [Job(5, [4], 1, GREEDY, owner="b")], 2)
    assert tokens_of(outputs, 5)
    outputs += writer.run([])
    for job in jobs:
        assert tokens_of(outputs, job.id) == tokens_of(alone, job.id)
        assert sum(len(each.prompt_logprobs) for each in outputs if each.id == job.id) == 2


def test_turns_follow_the_weights_and_not_the_number_of_jobs(writer, monkeypatch):
    monkeypatch.setattr(generate, "time", SimpleNamespace(perf_counter=count(1).__next__))
    jobs = [Job(i, [5], 99, GREEDY, owner="a") for i in range(3)]
    outputs = take_steps(writer, [*jobs, Job(3, [5], 99, GREEDY, owner="b", weight=3)], 40)
    for job_id in range(4):
        writer.runner.remove(job_id)
    assert Counter(output.id for output in outputs)[3] == pytest.approx(30, abs=1)


def test_embedding_batches_follow_the_weights(tmp_path):
    worker = InProcessWorker(
        hf_models.write(tmp_path, "AutoModel", "bert", "bert"), max_batch_size=2
    )
    take_steps(worker, [Job(i, [5] * 9, 0, owner="a") for i in range(100)], 3)
    jobs = [Job(i, [5] * 9, 0, owner="b", weight=3) for i in range(100, 200)]
    is_b = [output.id >= 100 for output in take_steps(worker, jobs, 20)]
    assert is_b[0]
    assert sum(is_b) == pytest.approx(30, abs=2)
