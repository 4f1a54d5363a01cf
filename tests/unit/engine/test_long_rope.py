"""LongRoPE: a sequence's length chooses the frequencies for all of its tokens."""

import random

import pytest
import torch

from llama_serve.ipc.messages import Job
from tests.support import drive, models

TOKENS = random.Random(1).choices(range(3, 700), k=60)
SHORT_CONTEXT = 34


@pytest.fixture(scope="module")
def folder(families):
    return families["phi4-mini"]


@pytest.fixture(scope="module")
def model(folder):
    model = drive.load(folder, "reference")
    assert model.short_context == SHORT_CONTEXT
    return model


def test_short_and_long_sequences_with_one_prefix_share_no_kv(model, folder):
    engine = drive.make_engine(model)
    for job_id, (length, num_cached) in enumerate([(33, 0), (50, 0), (33, 32), (40, 32)]):
        engine.add(Job(job_id, TOKENS[:length], 1, drive.GREEDY))
        ((output,),) = drive.drain(engine).values()
        assert output.num_cached_tokens == num_cached
        expected = models.oracle_reply(folder, TOKENS[:length], 1)[1][0]
        torch.testing.assert_close(engine.runner.seen[job_id][0], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", range(SHORT_CONTEXT - 2, SHORT_CONTEXT + 2))
def test_a_reply_that_crosses_the_short_context_matches_transformers(
    model, folder, length, overlap
):
    engine = drive.make_engine(model, overlap=overlap)
    engine.add(Job(0, TOKENS[:length], 5, drive.GREEDY, num_top_logprobs=0, score_prompt=True))
    (outputs,) = drive.drain(engine).values()
    tokens, logits = models.oracle_reply(folder, TOKENS[:length], 5)
    assert [token for output in outputs for token in output.tokens] == tokens
    logprobs = [entry.logprob for output in outputs for entry in output.logprobs]
    assert logprobs == pytest.approx(logits.log_softmax(dim=1).amax(dim=1).tolist(), abs=1e-3)
    assert sum(len(output.prompt_logprobs) for output in outputs) == length - 1
