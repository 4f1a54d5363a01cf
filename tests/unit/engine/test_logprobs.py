"""Prompt logprobs, output logprobs and top logprobs, against transformers."""

import random

import pytest
import torch

from llama_serve.ipc.messages import Job, Sampling
from tests.support import drive, models

PROMPT = random.Random(4).choices(range(700), k=150)


@pytest.mark.parametrize("backend", drive.BACKENDS)
@pytest.mark.parametrize("options", [{}, {"token_budget": 23, "overlap": True, "num_blocks": 13}])
def test_prompt_and_reply_have_transformers_logprobs(tiny, backend, options):
    engine = drive.make_engine(drive.load(tiny, backend), **options)
    drive.generate(engine, drive.greedy_jobs([PROMPT[:100]], 1))  # A cached prefix is scored too.
    skewed = Sampling({9: 3.0}, repeat_penalty=1.5, temperature=2, top_k=9, seed=0)
    engine.scheduler.add(Job(0, [7] * 30, 40))
    engine.scheduler.add(Job(1, PROMPT, 20, skewed, num_top_logprobs=3, score_prompt=True))
    engine.scheduler.add(Job(2, PROMPT[:9], 0, num_top_logprobs=0, score_prompt=True))
    plain, scored, (only_scored,) = drive.drain(engine).values()
    assert not any(output.logprobs or output.prompt_logprobs for output in plain)

    tokens = PROMPT + [output.tokens[0] for output in scored]
    table = models.oracle_logits(tiny, tuple(tokens[:-1])).log_softmax(dim=1)
    expected = table[range(len(table)), tokens[1:]].tolist()
    entries = [entry for output in scored for entry in output.prompt_logprobs + output.logprobs]
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-4)
    best = torch.stack([table.topk(3).indices, table.topk(3).values], dim=2)
    torch.testing.assert_close(torch.tensor([e.top for e in entries]), best, atol=1e-4, rtol=0)
    assert [e.logprob for e in only_scored.prompt_logprobs] == pytest.approx(expected[:8], abs=1e-4)
    assert (only_scored.logprobs, only_scored.prompt_logprobs[0].top) == ([], [])
