"""Pipeline parallelism, with and without tensor parallelism, gives a single rank's results."""

from functools import cache

import pytest
import torch

from tests.models.on_stages import CONCURRENT, DRAFTED, SHARING, make_engine, run_stages, serve
from tests.support import drive, forks, models


def joined(outputs, field):
    return [item for output in outputs for item in getattr(output, field)]


@cache
def serve_alone(folder):
    """The outputs on one rank, with enough KV blocks that nothing is preempted."""
    with torch.inference_mode():
        engine = make_engine(folder, "reference", [drive.ALONE] * 2, num_blocks=99)
        outputs, num_preempted = serve(engine, folder)
    assert not num_preempted
    assert joined(outputs[1], "tokens") == models.oracle_greedy(folder, CONCURRENT[1].prompt, 26)
    return outputs


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """One stage has only a recurrent layer and one only attention. A later one looks up n-grams."""
    types = ["linear_attention", "full_attention", "linear_attention"]
    layers = {"num_hidden_layers": 3, "layer_types": types, "ple_layer_ids": [3]}
    return models.write_tiny("qwen4_moe_text", tmp_path_factory.mktemp("hybrid"), **layers)


@pytest.mark.parametrize(
    ("name", "num_ranks", "num_stages"),
    [("code-llama", 3, 3), ("code-llama", 4, 2), ("hybrid", 3, 3)],
)
def test_fp32_tokens_and_logprobs_match_a_single_rank(
    request, families, name, num_ranks, num_stages
):
    folder = request.getfixturevalue(name) if name == "hybrid" else families[name]
    expected = serve_alone(folder)
    results = forks.on_ranks(num_ranks, run_stages, num_stages, folder)
    assert sorted(results) == sorted(drive.BACKENDS)
    for outputs, num_preempted in results.values():
        for job in [*CONCURRENT, *DRAFTED, *SHARING]:
            ours, theirs = outputs[job.id], expected[job.id]
            assert joined(ours, "tokens") == joined(theirs, "tokens"), job.id
            assert ours[-1].finish == theirs[-1].finish != "error"
            for field in ("logprobs", "prompt_logprobs"):
                logprobs = pytest.approx([e.logprob for e in joined(theirs, field)], abs=1e-3)
                assert [e.logprob for e in joined(ours, field)] == logprobs
        assert num_preempted
        assert outputs[12][0].num_cached_tokens == 32
        assert any(output.num_accepted for output in outputs[9])
        assert any(output.num_accepted < output.num_drafted for output in outputs[10])
