import math
from itertools import product

import numpy as np
import pytest
import torch

from llama_serve.backends.base import DRAW, NO_TOKEN
from llama_serve.backends.cuda.kernels.sample import mask_logits, sample
from tests.kernels.cuda.compiler import SHARED_BYTES, check_compiles
from tests.kernels.cuda.device import DEVICE
from tests.kernels.sweep import IS_SWEEP
from tests.support import drive

# Like a GPU, the interpreter computes both sides of a `where`. Unlike one, it remarks on them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def choose_alike(logits, settings):
    """`settings` has (temperature, top_k, top_p, min_p) for each row."""
    keys = np.random.default_rng(0).integers(2**32, size=len(settings))
    draws = np.array([(*row, key) for row, key in zip(settings, keys, strict=True)], DRAW)
    uploaded = torch.from_numpy(draws.view(np.int32)).view(len(draws), -1)
    expected = drive.make_backend("reference").sample(logits.clone(), draws, uploaded)
    tokens = sample(logits.to(DEVICE, copy=True), uploaded.to(DEVICE))
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == expected.tolist()
    return tokens.tolist()


def test_every_mix_of_filters():
    settings = [*product([0.7, 2], [0, 3, 40], [0, 0.6, 1], [0, 0.2])]
    choose_alike(randn(len(settings), 1001) * 2, settings)


def test_a_vocabulary_of_several_tiles():
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (1, 0, 0.5, 0), (3, 0, 0.9, 0), (1e-30, 0, 0.9, 0)]
    settings += [(2, top_k, 0.9, 0) for top_k in (1, 50, 3000, 9000)]
    choose_alike(randn(len(settings), 6200), settings)


def test_likely_tokens_that_are_neighbours():
    logits = randn(8, 1000).sort(descending=True).values
    choose_alike(logits, [(5, 7, 0.7, 0), (1, 0, 0.1, 0)] * 4)


def test_ties_stay_together_and_greedy_takes_the_first():
    settings = [(0, 0, 1, 0), (1, 2, 1, 0), (1, 0, 0, 0), (1, 0, 1, 1), (3, 70, 0.5, 0)] * 2
    choose_alike(randn(len(settings), 2500).round().clamp(max=2), settings)


@pytest.mark.parametrize("setting", [(0, 0, 1, 0), (1, 0, 0.9, 0), (1e6, 40, 0.9, 0.05)], ids=str)
def test_banned_tokens_are_never_drawn_and_bad_logits_give_no_token(setting):
    logits = randn(4, 2100)
    logits[0, :2099] = logits[3] = -math.inf
    logits[1, 2080], logits[2, 36] = math.nan, math.inf
    assert choose_alike(logits, [setting] * 4) == [2099, NO_TOKEN, NO_TOKEN, NO_TOKEN]


def launch(dtype):
    for vocab_size, rows in product([32_001, 262_144], [1, 2, 16]):
        words = torch.empty(rows + rows * len(DRAW), dtype=torch.int32, device="meta")
        sample(torch.empty(rows, vocab_size, device="meta"), words[rows:].view(rows, -1))


def test_it_compiles_once_for_a_vocabulary():
    cards = list(SHARED_BYTES) if IS_SWEEP else [86, 120]
    kernels = check_compiles(launch, [(card, "float32") for card in cards])  # as logits are
    assert len(kernels) == 2 * 2 * len(cards)


def launch_masks(dtype):
    for vocab_size, count in product([100, 32_001, 262_144], [1, 2, 16]):
        rows, masks = torch.empty(2, count, dtype=torch.int32, device="meta")
        mask_logits(torch.empty(count + 1, vocab_size, device="meta")[1:], rows, masks)


def test_masks_compile_once_for_all_vocabularies():
    assert len(check_compiles(launch_masks, [(86, "float32"), (120, "float32")])) == 2
