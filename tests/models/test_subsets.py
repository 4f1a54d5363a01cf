"""A model on some of three ranks, with rank 0 or without, answers as it does on one rank."""

import pytest

from tests.models.on_subsets import serve, serve_on_ranks
from tests.support import forks

pytestmark = pytest.mark.slow

# Dense, sliding, experts, latent attention, the gated delta rule, and Qwen4's layers.
NAMES = ["llama2", "gemma3_text", "qwen3_moe", "glm4_moe_lite", "qwen3_next", "qwen4_moe_text"]
CASES = [(name, "cpu", ranks) for name in NAMES for ranks in [(0, 2), (1, 2)]]
CASES += [("llama2", "cpu", (0,)), ("llama2", "cpu", (2,))]
CASES += [("llama2", "reference", ranks) for ranks in [(0, 1), (1, 2)]]  # Its tensors go by gloo.


@pytest.fixture(scope="module")
def seen(families, tiny):
    tasks = [(families[name], backend, ranks) for name, backend, ranks in CASES]
    return forks.on_ranks(3, serve_on_ranks, tasks, tiny)


def flatten(outputs):
    """Return a job's tokens, and all its logprobs."""
    entries = [entry for each in outputs for entry in (*each.prompt_logprobs, *each.logprobs)]
    logprobs = [value for e in entries for value in (e.logprob, *(top for _, top in e.top))]
    return [token for output in outputs for token in output.tokens], logprobs


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_subset_gives_one_ranks_tokens_and_logprobs(seen, families, case):
    name, backend, _ = case
    served, alone = seen.served[CASES.index(case)], serve(families[name], backend)
    for job_id, outputs in alone.items():
        (tokens, logprobs), expected = flatten(served[job_id]), flatten(outputs)
        assert tokens == expected[0] != []
        assert logprobs == pytest.approx(expected[1], abs=3e-4)
    assert len(flatten(served[0])[1]) == 4 * (89 + 4)  # The prompt was scored.
    assert sum(output.num_accepted for output in served[4]) > 0
    assert sum(output.num_drafted - output.num_accepted for output in served[5]) > 0


def test_only_a_models_own_ranks_limit_its_cache(seen):
    ample, short_outside, short_inside = seen.cache_sizes
    assert ample == short_outside > short_inside


def test_the_next_model_on_the_same_ranks_makes_no_process_group(seen):
    assert seen.num_new_groups == 0


def test_shared_memory_names_a_silent_peer_by_its_world_rank(seen):
    assert seen.timeout_error.startswith("rank 2 did not answer")
