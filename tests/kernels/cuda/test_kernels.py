"""The Triton kernels against `reference`, on the table of op cases."""

import pytest
import torch

from llama_serve.backends.cases import CASES, list_cases
from llama_serve.backends.cuda.backend import CudaBackend
from tests.kernels.cuda.device import ALONE

# Tighter than the limits of `check`, which must also hold at real sizes.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


# Like a GPU, the interpreter overflows and computes both sides of a `where`. It also warns of both.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", CASES)
def test_the_op_cases(dtype, row):
    if row == "sample" and dtype != torch.float32:
        pytest.skip("logits are always fp32")
    for case in list_cases(row, is_quick=True):
        ops = CudaBackend(ALONE, dtype, case.graph_tokens)
        if row == "attention, long":
            ops._num_programs = 1000  # as many splits as a large GPU makes
        assert case.error(ops) <= min(case.limit(ops), TOLERANCES[dtype]), case
