"""Recurrent state under random traffic: every reply is that of a cold run alone."""

import random
from collections import Counter, defaultdict

import pytest
import torch
from msgspec import structs

from llama_serve.ipc.messages import Job, Sampling
from tests.support import drive
from tests.support.drafts import script_drafts

END = 2  # It ends messages, and Qwen4's n-grams.


class SometimesRightDrafter:
    def __init__(self, text, rng):
        self.text, self.rng = text, rng

    def __call__(self, tokens, limit):
        draft = self.text[len(tokens) :][: min(limit, self.rng.choice([0, 2, 9, 47]))]
        return [token if self.rng.random() < 0.85 else 7 for token in draft]


def run_cold(model, job):
    """The reply, and the logits at each of its positions."""
    engine = drive.make_engine(model, num_blocks=16)
    (reply,) = drive.generate(engine, [job])
    return reply, engine.runner.at_position[job.id]


def make_jobs(model, rng, count):
    """Prompts that fork from shared prefixes, or that go on from an earlier reply or part of it."""
    texts, jobs = [rng.choices([END, *range(3, 60)], k=70) for _ in range(2)], []
    for index in range(count):
        earlier = rng.choice(texts)
        kept = len(earlier) if rng.random() < 0.5 else rng.randint(1, len(earlier))
        prompt = earlier[: min(kept, 120)] + rng.choices(range(2, 60), k=rng.choice([0, 3, 30]))
        sampling, limit = Sampling(seed=index), rng.randint(1, 40)
        job = Job(index, prompt, limit, sampling, frozenset([END]))
        jobs.append((job, *run_cold(model, job)))
        texts.append(prompt + jobs[-1][1])
    return jobs


# The cpu back end adds in a fixed order, so there a rejected draft must leave no trace at all.
@pytest.mark.parametrize(
    ("name", "backend", "tolerance", "num_slots"),
    [
        ("qwen3_5_text", "cpu", 0, 5),
        ("qwen4_moe_text", "cpu", 0, 20),
        ("qwen3_next", "reference", 1e-4, 12),
    ],
)
@torch.inference_mode()
def test_every_reply_equals_its_cold_run(families, name, backend, tolerance, num_slots):
    model, rng = drive.load(families[name], backend), random.Random(num_slots)
    jobs = make_jobs(model, rng, 80 if backend == "cpu" else 30)
    engine = drive.make_engine(model, (18, num_slots), 37, overlap=True, max_batch_size=4)
    scheduler, coming = engine.scheduler, jobs[::-1]
    replies, seen, cancelled = defaultdict(list), Counter(), set()
    while coming or engine.is_busy:
        for _ in range(rng.choice([1, 1, 4]) if rng.random() < 0.08 else 0):
            if coming:
                job, reply, _ = coming.pop()
                engine.add(structs.replace(job, max_draft_tokens=47))
                script_drafts(scheduler, job, SometimesRightDrafter(job.prompt + reply, rng))
        if scheduler.requests and rng.random() < 0.02:
            cancelled.add(victim := rng.choice([*scheduler.requests]))
            engine.remove(victim)
        for output in engine.step():
            replies[output.id] += output.tokens
            seen["hits"] += bool(output.num_cached_tokens)
            seen["accepted"] += output.num_accepted
            seen["rejected"] += output.num_drafted - output.num_accepted
        scheduler.check_invariants()

    for job, reply, logits in jobs:
        ours = replies[job.id]
        assert ours == reply[: len(ours) if job.id in cancelled else None]
        for position in range(len(job.prompt) - 1, len(job.prompt) - 1 + len(ours)):
            found = engine.runner.at_position[job.id][position]
            torch.testing.assert_close(found, logits[position], atol=tolerance, rtol=0)
    assert scheduler.cache.is_idle
    counts = len(cancelled), scheduler.num_preemptions, scheduler.cache.num_snapshot_misses
    assert all([*counts, seen["hits"], seen["accepted"], seen["rejected"]]), (counts, seen)
