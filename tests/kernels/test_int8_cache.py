"""The int8 KV cache against an unrounded one. The op cases compare its kernels with `reference`."""

import random
from itertools import pairwise

import pytest
import torch

from llama_serve.backends.compare import capture
from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.backends.reference import int8_cache
from llama_serve.backends.specs import AttentionSpec
from llama_serve.config.settings import Settings
from llama_serve.engine.runner import Runner
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.backend import choose_backend
from llama_serve.engine.startup.fit import estimate_context_tokens
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.models.registry import tiny_config
from llama_serve.parallel.step import Step
from tests.support import drive
from tests.support.shapes import shaped

TOKENS = random.Random(0).choices(range(3, 700), k=300)
# Between them: windows, shared layers, sinks, sparse attention and latent attention.
KINDS = ["gemma4_text-e2b", "gpt_oss", "qwen4_moe_text", "glm4_moe_lite"]


@pytest.fixture(autouse=True)
def _as_when_serving():
    with torch.inference_mode():
        yield
    torch.set_num_threads(1)


def make_backend(name, kv_dtype=torch.int8, dtype=torch.float32):
    ops = drive.make_backend(name, dtype)
    ops.kv_dtype = kv_dtype
    return ops


@pytest.mark.parametrize("size", [2, 16, 128])
def test_the_transform_is_sylvesters_matrix(size):
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    expected = torch.block_diag(*[torch.tensor(signs) / size**0.5] * 3)
    torch.testing.assert_close(int8_cache.hadamard(torch.eye(3 * size), size), expected)


@pytest.mark.parametrize("backend", drive.BACKENDS)
def test_an_outlier_channel_leaves_the_other_channels_their_precision(backend):
    """Rounded as they are, these keys would give an error of 8%. One value is all zeros."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 48, 64)
    q[:, 5], k[:, 5], v[3] = 0, 60, 0
    ops, spec = make_backend(backend), AttentionSpec(1, 1, 64)
    table, cache = ops.matrix([torch.cat([q, k, v], dim=1)]), ops.cache(spec, 3)
    run = capture(ops, lambda b: ops.attention(b, ops.embed(b, table, 0), None, cache, spec), 48)
    found = run(Step.of([range(48)], [0], [range(3)], []))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("backend", drive.BACKENDS)
@pytest.mark.parametrize("name", KINDS)
def test_logits_stay_near_those_of_an_unrounded_cache(name, backend):
    source = ModelSource.random(*tiny_config(name), torch.float32)
    found = drive.all_logits(Decoder(source, make_backend(backend)), TOKENS[:60])
    expected = drive.all_logits(Decoder(source, drive.make_backend("reference")), TOKENS[:60])
    # The median, since rounding may change a token's experts.
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert 1e-4 < errors.median() < 0.03


@pytest.mark.parametrize("name", ["llama3.2", "gpt_oss", "glm4_moe_lite"])
def test_cpu_logits_depend_on_neither_the_batch_nor_what_the_cache_held(name):
    source = ModelSource.random(*tiny_config(name), torch.bfloat16)
    model = Decoder(source, make_backend("cpu", dtype=torch.bfloat16))
    together = drive.all_logits(model, TOKENS)
    runner, tables, pieces = Runner(model, 40, 300), [range(20), range(20, 40)], []
    for tensor in model.cache.tensors():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -128)
    for index, (start, stop) in enumerate(pairwise([0, 1, 3, 6, 10, 15, 250, 257, 258, 300])):
        step = Step.of([TOKENS[start:stop], [7]], [start, index], tables, range(stop - start))
        pieces += [chunk.clone() for chunk in runner.logits(step)]
    assert torch.equal(torch.cat(pieces), together)


@pytest.mark.parametrize("backend", drive.BACKENDS)
def test_it_holds_1_8_times_the_tokens_at_head_size_64(backend):
    source, sizes = ModelSource.random(*shaped(32, 32, 6, 3, 64), torch.bfloat16), []
    for kv_dtype in (torch.bfloat16, torch.int8):
        cache = Decoder(source, make_backend(backend, kv_dtype, torch.bfloat16)).cache
        cache.allocate(5)
        sizes.append(sum(tensor.nbytes for tensor in cache.tensors()))
        assert cache.block_bytes() == (sizes[-1] / 5,)
    assert sizes[0] >= 1.8 * sizes[1]


def test_the_estimate_before_loading_counts_codes_and_scales(monkeypatch):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 2**30)
    source = ModelSource.random(*shaped(32, 32, 6, 3, 64), torch.bfloat16)
    plain, int8 = (
        estimate_context_tokens(Settings(kv_dtype=name), source, drive.ALONE.shard, 1)
        for name in ("auto", "int8")
    )
    assert int8 / plain == pytest.approx(128 / 68, rel=1e-3)


def test_the_flag_takes_effect_and_the_log_names_what_stays_unrounded(caplog):
    caplog.set_level("INFO")
    source = ModelSource.random(*tiny_config("qwen4_moe_text"), torch.float32)
    cache = Decoder(source, choose_backend(Settings(kv_dtype="int8"), drive.ALONE, source)).cache
    cache.allocate(1)
    types = {(layer.blocks.dtype, layer.index_keys.dtype) for layer in cache.layers.values()}
    assert types == {(torch.int8, torch.float32)}
    assert "leaves the indexer's keys in float32" in caplog.text
    assert "FALLING BACK" not in caplog.text


def test_kernels_that_misread_only_an_int8_cache_fail_the_self_test(monkeypatch):
    attention = CpuBackend.attention

    def lose_scales(ops, batch, qkv, rope_table, cache, *rest):
        if cache.scales is not None:
            ops.stale = torch.full_like(cache.scales, 0.02)
            cache = cache._replace(scales=ops.stale)
        return attention(ops, batch, qkv, rope_table, cache, *rest)

    monkeypatch.setattr(CpuBackend, "attention", lose_scales)
    source = ModelSource.random(*tiny_config("llama3.2"), torch.float32)
    assert choose_backend(Settings(), drive.ALONE, source).name == "cpu"
    with pytest.raises(FatalError, match=r"attention's results differ.*int8 cache"):
        choose_backend(Settings(backend="cpu", kv_dtype="int8"), drive.ALONE, source)
    fallback = choose_backend(Settings(kv_dtype="int8"), drive.ALONE, source)
    assert (fallback.name, fallback.kv_dtype) == ("reference", torch.int8)
