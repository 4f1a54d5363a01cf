"""Triton's cache after a power cut. Each compile has a new process, as after a restart."""

import os

import torch

from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.parallel.group import Group
from tests.kernels.cuda import compiler
from tests.support import forks


def gate(dtype):
    meta = torch.device("meta")
    CudaBackend(Group(meta), dtype).act_and_mul(torch.empty(1, 64, dtype=dtype, device=meta))


def test_a_half_written_kernel_is_compiled_again_and_a_whole_one_is_not(tmp_path):
    def start():
        with forks.helper(TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path) as helper:
            return helper.submit(compiler._compile, gate, [(90, "float16")]).result()

    kernels = start()
    (cubin,) = tmp_path.glob("*/_act_and_mul.cubin")
    written = cubin.stat()
    assert (start(), cubin.stat().st_mtime_ns) == (kernels, written.st_mtime_ns)
    os.truncate(cubin, written.st_size // 2)
    assert (start(), cubin.stat().st_size) == (kernels, written.st_size)
