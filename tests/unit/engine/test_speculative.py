"""Speculative decoding saves steps on copied text, wastes few rows, and never changes a reply."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.request import Row
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.speculative.mtp import MtpProposer
from llama_serve.engine.speculative.proposer import Guess
from llama_serve.engine.speculative.speculator import INITIAL_ROW_COSTS
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.text.load import read_model_text
from tests.support import drive, models

FEW_TOKENS = dict.fromkeys([5, 6, 7], 9.0)  # With three to choose from, a random model repeats.
SAMPLINGS = {
    "greedy": Sampling(FEW_TOKENS, temperature=0),
    "seeded": Sampling(FEW_TOKENS, temperature=0.7, top_p=0.95, seed=3),
    "repeats": Sampling(FEW_TOKENS, repeat_penalty=1.2, repeat_last_n=2, temperature=0),
    "counts": Sampling(FEW_TOKENS, frequency_penalty=0.1, presence_penalty=0.5, seed=4),
}


def run(model, jobs, **options):
    engine = drive.make_engine(model, **options)
    for job in jobs:
        engine.scheduler.add(job)
    return list(drive.drain(engine).values())


def joined(outputs, field):
    return [item for output in outputs for item in getattr(output, field)]


@pytest.mark.parametrize("backend", drive.BACKENDS)
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("options", [{}, {"overlap": True, "num_blocks": 9}], ids=str)
def test_a_reply_is_the_same_with_and_without_drafts(tiny, backend, sampling, options, monkeypatch):
    monkeypatch.setitem(INITIAL_ROW_COSTS, "cpu", 0.02)  # for many long drafts, right and wrong
    model = drive.load(tiny, backend)
    jobs = [Job(i, [9 + i] * 20, 70, SAMPLINGS[sampling], num_top_logprobs=2) for i in range(2)]
    drafted = run(model, [replace(job, max_draft_tokens=40) for job in jobs], **options)
    for theirs, ours in zip(run(model, jobs), drafted, strict=True):
        assert joined(ours, "tokens") == joined(theirs, "tokens")
        expected = [entry.logprob for entry in joined(theirs, "logprobs")]
        assert [e.logprob for e in joined(ours, "logprobs")] == pytest.approx(expected, abs=1e-4)
        assert len(ours) < len(theirs)


@pytest.mark.slow
def test_a_real_model_copies_text_in_few_steps_and_matches_transformers(smollm):
    code = "def area(width, height):\n    result = width * height\n    return round(result, 2)\n\n"
    prompt = read_model_text(smollm).tokenizer.encode(code * 3 + "def")
    job = Job(0, prompt, 24, drive.GREEDY, max_draft_tokens=40)
    (outputs,) = run(drive.load(smollm, "cpu"), [job])
    tokens = joined(outputs, "tokens")
    logits = models.oracle_logits(smollm, (*prompt, *tokens[:-1]), last=24)
    assert tokens == logits.argmax(dim=1).tolist()
    assert len(outputs) <= 4


def simulate(prompt, reply):
    """Return how many steps the reply takes, and how many draft tokens are rejected."""
    scheduler, whole = Scheduler(CacheManager(200), max_batch_size=1), prompt + reply
    scheduler.add(Job(0, prompt, len(reply), max_draft_tokens=47))
    num_steps = num_rejected = 0
    while scheduled := scheduler.schedule(2000):
        positions = scheduled.step.positions[scheduled.step.logit_rows]
        (output,) = scheduler.update(scheduled, [whole[at + 1] for at in positions], {})
        num_steps += 1
        num_rejected += output.num_drafted - output.num_accepted
    return num_steps, num_rejected


def test_a_copy_is_picked_up_again_after_a_change():
    file = random.Random(0).choices(range(200_000), k=600)
    num_steps, num_rejected = simulate(file, [*file[:300], 1, 2, 3, *file[305:]])
    assert num_steps < 35
    assert num_rejected < 25


def test_drafting_stops_when_drafts_keep_being_rejected():
    text = [token for i in range(10, 300) for token in (1, 2, 3, 4, 5, i)]
    assert simulate(text[:30], text[30:])[1] <= 10
    dice = random.Random(0).choices(range(16), k=1000)
    assert simulate(dice[:700], dice[700:])[1] <= 6


@pytest.mark.parametrize(
    ("num_jobs", "max_batch_size", "is_drafting"), [(2, 8, True), (8, 8, False), (2, 1, False)]
)
def test_a_large_or_full_batch_does_not_speculate(num_jobs, max_batch_size, is_drafting):
    scheduler = Scheduler(CacheManager(100), max_batch_size=max_batch_size)
    for i in range(num_jobs):
        scheduler.add(Job(i, [1] * 40, 50, max_draft_tokens=10))
    repeat_ones(scheduler)
    assert any(row.draft_tokens for row in scheduler.schedule(500).sampled) == is_drafting


def repeat_ones(scheduler):
    """Run one step of a model that always samples 1."""
    scheduled = scheduler.schedule(500)
    return scheduler.update(scheduled, [1] * len(scheduled.sampled), {})


def test_a_reply_that_ends_in_a_draft_is_cached_whole():
    scheduler = Scheduler(CacheManager(100), max_batch_size=1, device_type="cuda")  # cheap rows
    scheduler.add(Job(0, [1] * 40, 25, max_draft_tokens=47))
    assert [len(repeat_ones(scheduler)[0].tokens) for _ in range(2)] == [1, 24]
    scheduler.add(Job(1, [1] * 70, 1))
    assert repeat_ones(scheduler)[0].num_cached_tokens == 64


def test_a_draft_leaves_the_last_block_to_another_request():
    scheduler = Scheduler(CacheManager(9), max_batch_size=2)
    scheduler.add(Job(0, [1] * 60, 30, max_draft_tokens=47))
    scheduler.add(Job(1, list(range(64)), 8))
    repeat_ones(scheduler)
    assert [len(output.tokens) for output in repeat_ones(scheduler)] == [4, 1]


def test_a_head_leaves_a_block_to_each_request_that_does_not_draft():
    head = MtpProposer(SimpleNamespace(draft=lambda step, rows: [Guess(1, 1.0)] * len(rows)))
    scheduler = Scheduler(CacheManager(8), max_batch_size=4, proposer=head)
    for i in range(4):
        scheduler.add(Job(i, [i] * 15, 30))
    repeat_ones(scheduler)
    rows = [Row(request, [1]) for request in scheduler.running[:2]]  # Each needs a second block.
    assert head.propose(rows) == [Guess(1, 1.0), None]
