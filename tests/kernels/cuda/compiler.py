"""Compiles the launches that a function makes, for cards that are not there.

The function gets a dtype and works on "meta" tensors, in a process without the interpreter.
Triton's own JIT sees each launch, so it specialises the arguments just as it would in service.
"""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from llama_serve.backends.compare import add_images
from llama_serve.engine.runner import Runner
from llama_serve.parallel.step import Step
from tests.kernels.cuda.shapes import hollow_model
from tests.support import forks

# The most that one program may use, by compute capability.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
# Compiling is slow, so the cards take turns at the dtypes.
EVERY_TARGET = [(80, "float16"), (86, "bfloat16"), (89, "float16"), (90, "bfloat16")]
# The least card has the least shared memory, and the greatest has tensor cores of another kind.
LEAST, GREATEST = (86, "float16"), (90, "bfloat16")

variants = {}  # every kernel compiled for the present target, by its hash


def check_compiles(launch, targets):
    """Fail unless each kernel of `launch(dtype)` fits each (capability, dtype) without spills."""
    kernels = compile_launches(launch, targets)
    assert {(kernel["card"], kernel["dtype"]) for kernel in kernels} == set(targets)
    too_large = [kernel for kernel in kernels if exceeds_shared_memory(kernel) or kernel["stack"]]
    assert not too_large, "\n".join(map(str, too_large))
    return kernels


def compile_launches(launch, targets):
    """Gives what `_describe` says of every variant. `launch` is sent to another process."""
    return _compiler().submit(_compile, launch, targets).result()


def exceeds_shared_memory(kernel):
    return kernel["shared"] > SHARED_BYTES[kernel["card"]]


def serve(dtype, name, **options):
    """Start a hollow model, and fail if any later step compiles. Options are `hollow_model`'s."""
    runner = Runner(hollow_model(name, dtype, **options), num_blocks=64, max_tokens=1024)
    compiled_at_start = set(variants)
    # Triton tells apart 1, multiples of 16 and other integers, and pointers by alignment.
    for lengths in ([1], [1] * 3, [1] * 16, [49], [160], [1, 7, 600]):
        tables = [range(length // 16 + 1) for length in lengths]
        step = Step.of([[0] * n for n in lengths], [0] * len(lengths), tables, [0])
        runner.execute(step)
    runner.execute(add_images(step, torch.zeros(608, runner.model.config.hidden_size)))
    assert set(variants) == compiled_at_start, f"a step of {name} had to compile"


def _compile_only(function, grid):
    def launch(*arguments, **options):
        kernel = function.run(*arguments, grid=grid, warmup=True, **options)
        variants[kernel.hash] = kernel

    return launch


def _pretend(card):
    """The JIT keeps kernels by device, so the capability serves as the device's number."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: card,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", card, 32),
        )
    )


def _describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": kernel.name,
        "constants": str(list(kernel.src.constants.values())),
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),
        "uses_tensor_cores": "mma." in kernel.asm["ptx"] or "mma_async" in kernel.asm["ptx"],
    }


@cache
def _compiler():
    return forks.helper(TRITON_INTERPRET=0)


@torch.inference_mode()
def _compile(launch, targets):
    triton.JITFunction.__getitem__ = _compile_only
    kernels = []
    for card, dtype in targets:
        _pretend(card)
        variants.clear()
        launch(getattr(torch, dtype))
        kernels += [{"card": card, "dtype": dtype} | _describe(k) for k in variants.values()]
    return kernels
