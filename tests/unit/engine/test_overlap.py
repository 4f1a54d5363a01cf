"""One request's grammar, penalties or draft leave the batch its overlap, and change no reply."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.speculative.ngram import NgramProposer
from llama_serve.engine.speculative.proposer import Guess
from llama_serve.engine.speculative.speculator import Speculator
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.text.load import read_model_text
from tests.support import drive

NUM_TOKENS = 40
# Each token's mask depends on the tokens before it. The forced words give drafts something to find.
GRAMMAR = 'start: (/[a-c]/ " and so on, " /[0-9]/ ";")+ "!"{500}'
PENALTIES = {"repeat_penalty": 1.5, "frequency_penalty": 2.0}


@pytest.fixture(scope="module")
def model(tiny):
    return drive.load(tiny, "cpu")


@pytest.fixture(scope="module")
def start(model, tiny):
    compiler = GrammarCompiler(read_model_text(tiny), model.config.vocab_size)

    def start(jobs, **options):
        engine = drive.make_engine(model, **options)
        scheduler = engine.scheduler
        scheduler.speculator = Speculator(scheduler.cache, "cuda", None)  # It drafts in a batch.
        for job in jobs:
            engine.add(job, compiler._compile(job) if job.grammar else None)
        return engine

    return start


def make_job(job_id, grammar="", **sampling):
    sampling = Sampling(temperature=0.3, seed=job_id, **sampling)
    return Job(job_id, [1, 5 + job_id], NUM_TOKENS, sampling, grammar=grammar, num_top_logprobs=1)


def replies(outputs):
    return [
        [pair for output in each for pair in zip(output.tokens, output.logprobs, strict=True)]
        for each in outputs.values()
    ]


def log_calls(events, event, owner, name, monkeypatch):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: (events.append(event), method(*a))[1])


@pytest.mark.parametrize("history", [{"grammar": GRAMMAR}, PENALTIES], ids=["grammar", "penalties"])
def test_a_step_is_collected_between_the_next_ones_layers_and_sampling(start, history, monkeypatch):
    jobs, events = [make_job(0), make_job(1, **history), make_job(2)], []
    expected = replies(drive.drain(start(jobs)))
    engine = start(jobs, overlap=True)
    runner = engine.runner
    log_calls(events, "layers", runner, "_forward", monkeypatch)
    log_calls(events, "collect", runner, "collect", monkeypatch)
    log_calls(events, "sample", runner.model.ops, "sample", monkeypatch)
    assert replies(drive.drain(engine)) == expected
    later_steps = ["layers", "collect", "sample"] * (NUM_TOKENS - 1)
    assert events == ["layers", "sample", *later_steps, "collect"]
    assert all(step.token_ids.tolist() == [-1, -2, -3] for step in runner.steps[1:])


@pytest.mark.parametrize(("num_others", "sits_out"), [(1, False), (15, True)])
def test_a_draft_sits_out_a_step_only_in_a_large_batch(start, num_others, sits_out):
    jobs = [make_job(0, GRAMMAR), *map(make_job, range(1, 1 + num_others))]
    expected = replies(drive.drain(start(jobs)))
    engine = start([replace(jobs[0], max_draft_tokens=3), *jobs[1:]], overlap=True)
    outputs = drive.drain(engine)
    assert replies(outputs) == expected
    assert any(len(output.tokens) > 1 for output in outputs[0])
    steps = engine.runner.steps
    after_drafts = [
        later.token_ids for step, later in pairwise(steps[:NUM_TOKENS]) if step.token_starts[1] > 1
    ]
    assert len(after_drafts) > 2
    for token_ids in after_drafts[1:]:  # The first step, too, has several tokens of each request.
        assert (token_ids.max() < 0 and len(token_ids) == num_others) == sits_out


def test_a_draft_that_the_grammar_bans_is_only_rejected(start, monkeypatch):
    """A draft that follows a token in flight cannot be trimmed to the grammar."""
    jobs = [make_job(0, GRAMMAR, **PENALTIES), *map(make_job, range(1, 16))]
    expected = replies(drive.drain(start(jobs)))
    monkeypatch.setattr(NgramProposer, "_guess", lambda *_: Guess(5, 1.0))
    outputs = drive.drain(start([replace(jobs[0], max_draft_tokens=3), *jobs[1:]], overlap=True))
    assert replies(outputs) == expected
    assert sum(output.num_drafted for output in outputs[0]) > NUM_TOKENS / 2
