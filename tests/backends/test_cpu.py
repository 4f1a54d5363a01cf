"""The C++ kernels against plain torch, in each build that this processor can run."""

import random
from pathlib import Path

import psutil
import pytest
import torch

from llama_serve.backends.base import AttentionSpec
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.engine.runner import Runner
from llama_serve.models.decoder import Decoder
from llama_serve.parallel.step import Step
from llama_serve.weights.config import ModelConfig
from llama_serve.weights.rotary import Rotary
from llama_serve.weights.synthetic import RandomCheckpoint
from tests.engine import drive

BUILDS = {512: ("avx512vl", "-march=x86-64-v4"), 256: ("avx2", "-march=x86-64-v3"), 128: ("", "")}
RUNNABLE = [bits for bits in BUILDS if BUILDS[bits][0] in Path("/proc/cpuinfo").read_text()]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module", params=[(b, d) for b in RUNNABLE for d in DTYPES], ids=str)
def ops(request):
    bits, dtype = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_SERVE_CPU_FLAGS", BUILDS[bits][1])
        ops = CpuBackend(drive.ALONE, dtype, num_threads=3, timeout_s=1)
    assert ops.library.constant("vector_bits") == bits
    return ops


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (70, 45), (64, 128), (2100, 33)])
def test_products_of_every_height(ops, inputs, outputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).to(ops.dtype), torch.randn(outputs)
    weight[0, 0] = 1e-6  # subnormal in fp16
    matrix = ops.matrix(weight.split(20), bias)
    for rows in [*range(1, 15), 25, 150, 333]:
        x = torch.randn(rows, inputs)
        expected = (x.double() @ weight.double().T + bias).float()
        torch.testing.assert_close(ops.linear(x, matrix), expected, atol=5e-4, rtol=0)


def test_the_gate_holds_at_extremes(ops):
    gate = torch.cat([torch.linspace(-100, 100, 1001), torch.tensor([-1e30, 1e30, 0])])
    gate_up = torch.cat([gate, torch.full_like(gate, 0.5)])[None]
    expected = torch.nn.functional.silu(gate)[None] / 2
    torch.testing.assert_close(ops.gated(gate_up)[:, :-3], expected[:, :-3], atol=1e-30, rtol=2e-6)
    torch.testing.assert_close(ops.gated(gate_up), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(9, 3, 64, None), (2, 2, 256, 300), (14, 1, 6, 17), (4, 2, 80, 1)],
)
def test_long_mixed_batches_over_scattered_dirty_pages(ops, heads, kv_heads, head_dim, window):
    config = ModelConfig(
        vocab_size=50,
        hidden_size=40,
        ffn_size=24,
        num_layers=1,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=1e-5,
        rotary=Rotary(),
        trained_seq_len=1024,
        windows=(window,),
        qk_norm=head_dim == 80,
    )
    rng = random.Random(0)
    pages, tokens = rng.sample(range(100), 100), rng.choices(range(50), k=600)
    tables = [pages[:50], pages[50:]]
    steps = [
        Step.of([tokens[:530], tokens[9:10]], [0, 0], tables, range(531)),
        Step.of([[1], tokens[:270]], [530, 1], tables, range(271)),
        Step.of([[2], [3]], [531, 271], tables, range(2)),
    ]

    def run(ops, dtype):
        model = Decoder(RandomCheckpoint(config, dtype), ops)
        runner = Runner(model, num_blocks=100, max_tokens=600)
        model.layers[0].mixer.cache.fill_(torch.nan)
        return torch.cat([chunk for step in steps for chunk in runner.logits(step)])

    # The weights are the same, so only the rounding of the cache is left.
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[ops.dtype]
    expected = run(drive.make_backend("reference"), ops.dtype)
    torch.testing.assert_close(run(ops, ops.dtype), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("backend", drive.BACKENDS)
def test_the_cache_takes_no_memory_until_it_is_used(backend):
    ops, process = drive.make_backend(backend), psutil.Process()
    before = process.memory_info().rss
    cache = ops.cache(AttentionSpec(8, 8, 128, None, None, None), num_blocks=8192)
    assert process.memory_info().rss - before < cache.nbytes / 50
