"""A tiny model through the real engine gives `reference`'s tokens, from the same logits."""

import pytest
import torch

from llama_serve.backends.cuda.backend import CudaBackend
from tests.kernels.cuda.device import ALONE
from tests.kernels.cuda.on_ranks import generate, generate_together
from tests.support import drive, forks


def assert_like_reference(result):
    replies, logits = generate(drive.make_backend("reference"))
    assert result[0] == replies
    torch.testing.assert_close(result[1], logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("graph_tokens", [0, 8])
def test_on_one_rank(graph_tokens):
    assert_like_reference(generate(CudaBackend(ALONE, torch.float32, graph_tokens)))


def test_on_two_ranks_with_graphs_and_without():
    results = forks.on_ranks(2, generate_together)
    assert results
    for result in results:
        assert_like_reference(result)
