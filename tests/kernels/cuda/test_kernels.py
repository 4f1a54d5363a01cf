"""The Triton kernels against `reference`, on the table of op cases."""

import pytest
import torch

from llama_serve.backends.attention_cases import Attention
from llama_serve.backends.cases import CASES, list_cases
from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.backends.cuda.kernels import attention
from llama_serve.engine.startup import self_test
from llama_serve.layers.source import ModelSource
from tests.kernels.cuda.device import ALONE
from tests.support.shapes import shaped

# Tighter than the limits of `check`, which must also hold at real sizes.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


# Like a GPU, the interpreter overflows and computes both sides of a `where`. It also warns of both.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", CASES)
def test_the_op_cases(dtype, row):
    if row in ("mask_logits", "sample") and dtype != torch.float32:
        pytest.skip("logits are always fp32")
    for case in list_cases(row, is_quick=True):
        ops = CudaBackend(ALONE, dtype, case.graph_tokens)
        if row in ("attention, long", "attention, short turn"):
            ops._num_programs = 1000  # as many splits as a large GPU makes
        assert case.error(ops) <= min(case.limit(ops), TOLERANCES[dtype]), case


def test_a_short_turn_is_split_and_a_gpus_self_test_would_see_a_wrong_merge(monkeypatch):
    ops = CudaBackend(ALONE, torch.float32)
    ops._num_programs = 1000
    served = ModelSource.random(*shaped(64, 64, 2, 1, 32), torch.float32)
    (case,) = self_test._attention_cases(served, Attention, self_test.LONG_SPAN)
    kernel, grids = type(attention._merge), []

    def skip_long_merges(function, grid, launch=kernel.__getitem__):
        if function is attention._merge and grid[2] > 1:
            grids.append(grid)
            return lambda parts, logs, tiles, out, *_: out.zero_()
        return launch(function, grid)

    assert case.error(ops) <= TOLERANCES[torch.float32]
    monkeypatch.setattr(kernel, "__getitem__", skip_long_merges)
    assert case.error(ops) > self_test.TOLERANCES[torch.bfloat16]
    assert len(grids) == 1


def test_the_short_turn_cases_are_long_enough_to_be_split():
    for case in list_cases("attention, short turn", is_quick=False):
        num_keys = min(sum(next(zip(*case.schedule, strict=True))), case.spec.window or 1 << 30)
        assert attention.count_long_splits(96, num_keys, 8 * 132) > 1, case
