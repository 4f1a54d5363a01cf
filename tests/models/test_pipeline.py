"""Pipeline parallelism, with and without tensor parallelism, gives a single rank's results."""

import pytest
import torch

from tests.models.on_stages import CONCURRENT, DRAFTED, make_engine, run_stages, serve
from tests.support import drive, forks, models


def joined(outputs, field):
    return [item for output in outputs for item in getattr(output, field)]


@pytest.fixture(scope="module")
def folder(families):
    return families["code-llama"]


@pytest.fixture(scope="module")
def expected(folder):
    """The outputs on one rank, with enough KV blocks that nothing is preempted."""
    with torch.inference_mode():
        engine = make_engine(folder, "reference", [drive.ALONE] * 2, num_blocks=99)
        outputs, num_preempted = serve(engine, folder)
    assert not num_preempted
    assert joined(outputs[1], "tokens") == models.oracle_greedy(folder, CONCURRENT[1].prompt, 26)
    return outputs


@pytest.mark.parametrize(("num_ranks", "num_stages"), [(3, 3), (4, 2)])
def test_fp32_tokens_and_logprobs_match_a_single_rank(expected, folder, num_ranks, num_stages):
    results = forks.on_ranks(num_ranks, run_stages, num_stages, folder)
    assert sorted(results) == sorted(drive.BACKENDS)
    for outputs, num_preempted in results.values():
        for job in [*CONCURRENT, *DRAFTED]:
            ours, theirs = outputs[job.id], expected[job.id]
            assert joined(ours, "tokens") == joined(theirs, "tokens"), job.id
            assert ours[-1].finish == theirs[-1].finish != "error"
            for field in ("logprobs", "prompt_logprobs"):
                logprobs = pytest.approx([e.logprob for e in joined(theirs, field)], abs=1e-3)
                assert [e.logprob for e in joined(ours, field)] == logprobs
        assert num_preempted
        assert outputs[1][0].num_cached_tokens == 32
        assert any(output.num_accepted for output in outputs[9])
        assert any(output.num_accepted < output.num_drafted for output in outputs[10])
