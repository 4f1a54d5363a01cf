"""Every family, on every back end and rank count, whatever the batching or the cache holds."""

import pytest
import torch

from tests import forks, models
from tests.engine.drive import BACKENDS
from tests.engine.on_ranks import NUM_TOKENS, PROMPTS, TEXT, run_models

pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.parametrize("name", [*models.FAMILIES, "smollm"]),
]


@pytest.fixture(scope="module")
def folders(families, smollm):
    return families | {"smollm": smollm}


@pytest.fixture(scope="module", params=[1, 2, 3, 4], ids="{} ranks".format)
def results(request, folders):
    return forks.on_ranks(request.param, run_models, [*folders.values()])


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
