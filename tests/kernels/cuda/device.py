"""Where kernels run: on a GPU if there is one, else in Triton's interpreter (tests/conftest.py)."""

import torch

from llama_serve.parallel.group import Group
from tests.kernels.cuda import interpreter  # noqa: F401

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
ALONE = Group(DEVICE)
# The interpreter has no bf16 arithmetic.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * HAS_GPU
