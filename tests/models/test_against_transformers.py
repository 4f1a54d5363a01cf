"""Every family, on every back end and rank count, whatever the batching or the cache holds."""

from functools import cache

import pytest
import torch

from tests.models.on_ranks import NUM_TOKENS, PROMPTS, TEXT, run_models
from tests.support import forks, models
from tests.support.drive import BACKENDS

CASES = [(name, num_ranks) for name in models.FAMILIES for num_ranks in (1, 2, 3, 4)]
CASES += [("smollm", 2), ("smollm", 4)]  # Its three KV heads are dealt out unevenly, then copied.

pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.parametrize(("name", "num_ranks"), CASES),
]


@pytest.fixture(scope="module")
def folders(families, smollm):
    return families | {"smollm": smollm}


@pytest.fixture(scope="module")
def run(folders):
    @cache
    def run(num_ranks):
        chosen = [folders[name] for name, count in CASES if count == num_ranks]
        return forks.on_ranks(num_ranks, run_models, chosen)

    return run


@pytest.fixture
def results(run, num_ranks):
    return run(num_ranks)


def test_fp32_logits_and_greedy_tokens(results, folders, name, backend):
    runs, _ = results[folders[name], backend]
    assert runs
    for situation, replies in runs.items():
        for prompt, (tokens, logits) in zip(PROMPTS * 2, replies, strict=True):
            expected = models.oracle_logits(folders[name], (*prompt, *tokens[:-1]), last=NUM_TOKENS)
            assert tokens == expected.argmax(dim=1).tolist(), situation
            torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)


def test_bf16_is_as_close_to_fp32_as_transformers_own(results, folders, name, backend):
    exact = models.oracle_logits(folders[name], tuple(TEXT)).log_softmax(dim=1)

    def error(logits):
        return (logits.log_softmax(dim=1) - exact).abs().mean().item()

    _, ours = results[folders[name], backend]
    assert error(ours) <= error(models.oracle_logits(folders[name], tuple(TEXT), torch.bfloat16))
