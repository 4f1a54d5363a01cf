"""A draft model: what it guesses, what it reads, and that it never changes a reply."""

import random

import pytest
import torch
from msgspec.structs import replace

from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.model_state import make_scheduler
from llama_serve.engine.request import Request, Row
from llama_serve.engine.sampling.grammar import GrammarCompiler
from llama_serve.engine.speculative.draft_model import PASS_TOKENS, DraftModel
from llama_serve.engine.speculative.speculator import INITIAL_ROW_COSTS
from llama_serve.ipc.messages import Job, Sampling
from llama_serve.text.load import read_model_text
from tests.support import drive, models

PROMPT = random.Random(0).choices(range(3, 600), k=50)


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    monkeypatch.setitem(INITIAL_ROW_COSTS, "cpu", 0.02)
    with torch.inference_mode():
        yield


def make_draft(folder, target, num_blocks=32):
    return DraftModel(drive.load(folder, "cpu"), num_blocks, target.config.vocab_size)


def serve(target, draft, jobs, make_matcher=lambda: None, num_blocks=64, overlap=False):
    """Return each job's tokens, and all the Outputs."""
    runner = drive.SpyRunner(target, num_blocks, overlap)
    engine = drive.OneModel(runner, make_scheduler(target, num_blocks, 8, draft), TokenBudget(64))
    for job in jobs:
        engine.add(replace(job, max_draft_tokens=6 if draft else 0), make_matcher())
    replies = drive.drain(engine).values()
    assert not draft or draft.pool.num_used == 0
    tokens = [[token for output in outputs for token in output.tokens] for outputs in replies]
    return tokens, [output for outputs in replies for output in outputs], engine.scheduler


@pytest.mark.parametrize("name", ["llama2", "gemma3_text"])
def test_guesses_equal_transformers_after_rejections_and_cache_hits(families, monkeypatch, name):
    monkeypatch.setitem(PASS_TOKENS, "cpu", 24)
    folder, rng = families[name], random.Random(1)
    draft = make_draft(folder, drive.load(folder, "cpu"))
    for backlog in (49, 1):
        request = Request(Job(0, PROMPT, 99, drive.GREEDY))
        assert draft.count_backlog(request) == backlog
        while draft.count_backlog(request) >= 24:
            assert draft.propose([Row(request)]) == [None]
        for _ in range(8):
            tokens = []
            for _ in range(3):
                (guess,) = draft.propose([Row(request, tokens)])
                logits = models.oracle_logits(folder, (*request.tokens, *tokens))[-1]
                assert guess.token == logits.argmax()
                assert guess.confidence == pytest.approx(logits.softmax(0).max().item(), rel=1e-3)
                tokens.append(guess.token)
            request.tokens += [*tokens[: rng.randint(0, 3)], rng.randrange(3, 600)]
        draft.forget(request)
    assert draft.count_backlog(Request(Job(1, PROMPT, 9, cache_salt=b"another key"))) == 49


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("grammar", ["", "start: /[a-z ]{400}/"])
@pytest.mark.parametrize(
    "sampling", [drive.GREEDY, Sampling(temperature=1.2, repeat_penalty=1.3, seed=5)]
)
def test_a_model_that_drafts_for_itself_is_always_right(tiny, sampling, grammar, overlap):
    """That takes the target's own noise, penalties and grammar."""
    target = drive.load(tiny, "cpu")
    compiler = GrammarCompiler(read_model_text(tiny), target.config.vocab_size)
    jobs = [Job(0, PROMPT, 40, sampling, grammar=grammar)]

    def make_matcher():
        return compiler._compile(jobs[0]) if grammar else None

    plain, _, _ = serve(target, None, jobs, make_matcher)
    drafted, outputs, _ = serve(target, make_draft(tiny, target), jobs, make_matcher, 64, overlap)
    assert drafted == plain
    assert [o.num_accepted for o in outputs] == [o.num_drafted for o in outputs]
    assert len(outputs) < 20


@pytest.mark.parametrize(
    ("name", "draft_blocks", "vocab_size"),
    [("llama2", 32, 704), ("llama2", 7, 650), ("qwen3_5_text", 32, 800)],
)
def test_a_poor_draft_changes_no_reply_under_preemption(
    families, tmp_path, name, draft_blocks, vocab_size
):
    target = drive.load(families[name], "cpu")
    folder = models.write_tiny("llama2", tmp_path, vocab_size=vocab_size)
    sampling = Sampling(dict.fromkeys([5, 6, 7, 690], 9.0), seed=1)  # Some guesses are right.
    jobs = [Job(i, PROMPT[i:], 60, replace(sampling, seed=i)) for i in range(3)]
    plain, _, _ = serve(target, None, jobs)
    draft = make_draft(folder, target, draft_blocks)
    drafted, outputs, scheduler = serve(target, draft, jobs, num_blocks=17, overlap=True)
    assert drafted == plain
    assert scheduler.num_preemptions
    assert 0 < sum(o.num_accepted for o in outputs) < sum(o.num_drafted for o in outputs)


def test_nothing_is_read_before_the_first_token_or_in_a_large_batch(tiny):
    target = drive.load(tiny, "cpu")
    draft = make_draft(tiny, target)
    draft.propose = lambda _: pytest.fail("the draft model ran")
    serve(target, draft, [Job(0, PROMPT, 1)])
    serve(target, draft, [Job(i, [9 + i] * 4, 20) for i in range(6)])
