"""Where kernels run: on a GPU if there is one, else in Triton's interpreter (tests/conftest.py)."""

from dataclasses import replace

import torch
from triton.runtime.interpreter import interpreter_builder

from llama_serve.parallel.group import Group

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
ALONE = Group(DEVICE)
# The interpreter has no bf16 arithmetic.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * HAS_GPU

# A third of the interpreter's time goes on overflow checks whose results it ignores.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
