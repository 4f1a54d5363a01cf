"""Choosing how decode reads the weights, on a clock that the test sets."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from llama_serve.backends.cpu import read_pattern
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.cpu.read_pattern import CANDIDATES, choose_fastest, swap_pattern
from tests.support import drive
from tests.support.random_quantized import random_quantized, shuffled


def noisy_seconds(costs):
    """Matrices of very different sizes, and a tenth of the trials interrupted."""
    rng = np.random.default_rng(0)
    seconds = np.outer(costs, rng.lognormal(0, 2, 60))
    return seconds * np.where(rng.random(seconds.shape) < 0.1, 50, 1)


@pytest.mark.parametrize(
    ("costs", "best"), [([1, 1.3, 0.95, 1.1], 2), ([1, 0.995, 1.2], 0), ([1, 1.1, 1.2], 0)]
)
def test_only_a_clear_gain_displaces_the_default(costs, best):
    assert choose_fastest(noisy_seconds(costs)) == best


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.setattr(read_pattern, "_tuned", set())
    monkeypatch.setattr(read_pattern, "MIN_SAMPLE_BYTES", 1 << 20)
    monkeypatch.setattr(read_pattern, "MAX_MATRIX_BYTES", 1 << 18)
    ops = CpuBackend(drive.ALONE, torch.bfloat16, num_threads=2, timeout_s=1)
    usual = swap_pattern(ops.library, CANDIDATES[0])
    yield ops
    swap_pattern(ops.library, usual)


def load_and_capture(ops, monkeypatch, num_layers, fastest):
    """Return the pattern that holds after a load during which `fastest` takes half the time."""

    def ticks():
        while True:
            current = swap_pattern(ops.library, fastest)
            swap_pattern(ops.library, current)
            yield 1 if current == fastest else 2

    clock = accumulate(ticks())
    monkeypatch.setattr(read_pattern, "perf_counter", lambda: next(clock))
    for _ in range(num_layers):
        ops.matrix([torch.randn(600, 512)])
        ops.stack(lambda _: [shuffled(random_quantized("UINT4 g128", 64, 256))], 2)
    ops.capture(lambda batch: batch, 1)
    current = swap_pattern(ops.library, fastest)
    swap_pattern(ops.library, current)
    return current


def test_the_first_model_that_misses_the_caches_chooses_the_pattern(ops, monkeypatch):
    assert load_and_capture(ops, monkeypatch, 1, CANDIDATES[5]) == CANDIDATES[0]
    assert load_and_capture(ops, monkeypatch, 4, CANDIDATES[7]) == CANDIDATES[7]
    assert load_and_capture(ops, monkeypatch, 4, CANDIDATES[9]) == CANDIDATES[7]
