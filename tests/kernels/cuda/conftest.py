import pytest
import torch

from tests.kernels.cuda.device import DTYPES


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _as_when_serving():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield
