"""Each kernel against `reference`."""

import random

import pytest
import torch

from llama_serve.backends.base import AttentionSpec, Norm
from llama_serve.backends.cuda import metadata
from llama_serve.backends.cuda.backend import CudaBackend
from llama_serve.backends.cuda.graphs import Graphs
from llama_serve.backends.cuda.kernels import attention
from llama_serve.backends.reference import ReferenceBackend
from llama_serve.layers.rope import Rope
from llama_serve.parallel.step import BLOCK_SIZE, Step
from tests.kernels.cuda.device import ALONE, DEVICE

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def both(dtype):
    return CudaBackend(ALONE, dtype), ReferenceBackend(ALONE, dtype)


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shape", [(1, 1), (19, 72), (3, 4096), (2, 5120)], ids=str)
def test_add_norm(dtype, shape):
    ours, reference = both(dtype)
    x, norm = noise(*shape, dtype=dtype), Norm(noise(shape[1]), eps=0.1)
    for residual in (None, noise(*shape), noise(*shape) * 1e5):  # beyond the range of fp16
        normed, total = ours.add_norm(x, residual, norm)
        expected, expected_total = reference.add_norm(x, residual, norm)
        assert normed.dtype == dtype
        assert_close(normed, expected, dtype)
        assert torch.equal(total, expected_total)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(("rows", "width"), [(1, 2), (19, 150), (3, 2500)])
def test_the_gate(dtype, rows, width):
    ours, reference = both(dtype)
    gate_up = noise(rows, 2 * width, dtype=dtype) * 3
    gate_up[0, :2] = torch.tensor([-1000, 1000])
    assert_close(ours.act_and_mul(gate_up), reference.act_and_mul(gate_up), dtype)


def attend_on(ops, spec, step, qkv, history):
    """`history` is [slots, 2, kv_heads, head_dim], as `reference` keeps it; so is the new cache."""
    cache, is_ours = history.clone(), ops.name == "cuda"
    if is_ours:
        cache = cache.unflatten(0, (-1, BLOCK_SIZE)).permute(0, 3, 2, 1, 4).contiguous()
    assert cache.shape == ops.cache_shape(spec, len(history) // BLOCK_SIZE)
    frequencies = ops.vector(Rope(dim=spec.head_dim).frequencies())

    def forward(batch):
        rotation = ops.rope_table(batch, frequencies, 1.1)
        return ops.attention(batch, qkv[: len(rotation)], rotation, cache, spec)

    inputs = [torch.from_numpy(words).to(DEVICE) for words in (step.token_ids, ops.lay_out(step))]
    mixed = ops.capture(forward, len(qkv))(step, *inputs)
    return mixed, cache.permute(0, 3, 2, 1, 4).flatten(0, 1) if is_ours else cache


def check_attention(ours, spec, spans):
    """Each span is a sequence's (earlier tokens, new tokens), on scattered pages amid NaN."""
    dtype, num_blocks = ours.dtype, sum(sum(span) // BLOCK_SIZE + 1 for span in spans) + 1
    pages = random.Random(0).sample(range(1, num_blocks), num_blocks - 1)
    tables = [[pages.pop() for _ in range(sum(span) // BLOCK_SIZE + 1)] for span in spans]
    kv = (2, spec.num_kv_heads, spec.head_dim)
    history = torch.full((num_blocks * BLOCK_SIZE, *kv), torch.nan, dtype=dtype, device=DEVICE)
    for (earlier, _), table in zip(spans, tables, strict=True):
        slots = [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(earlier)]
        history[slots] = noise(earlier, *kv, dtype=dtype)
    step = Step.of([[0] * new for _, new in spans], [earlier for earlier, _ in spans], tables, [])
    width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    qkv = noise(len(step.token_ids) + 7, width, dtype=dtype)  # with rows to pad a bucket

    mixed, cache = attend_on(ours, spec, step, qkv, history)
    expected, expected_cache = attend_on(ReferenceBackend(ALONE, dtype), spec, step, qkv, history)
    assert_close(mixed, expected, dtype)
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert_close(cache.nan_to_num(), expected_cache.nan_to_num(), dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "has_norms"),
    [
        (6, 2, 64, None, False),
        (4, 1, 128, 70, True),
        (1, 1, 256, None, False),
        (2, 2, 80, 1, True),
        (7, 1, 96, 17, False),
    ],
)
def test_attention_in_a_mixed_batch(dtype, heads, kv_heads, head_dim, window, has_norms):
    norms = [Norm(1 + noise(head_dim) / 4, eps) if has_norms else None for eps in (0.1, 0.3)]
    spec = AttentionSpec(heads, kv_heads, head_dim, window, *norms)
    check_attention(CudaBackend(ALONE, dtype), spec, [(0, 1), (21, 49), (190, 1), (62, 6)])


@pytest.mark.parametrize("window", [None, 40])
def test_attention_over_a_prompt_of_several_tiles(dtype, window):
    spec = AttentionSpec(3, 1, 12, window, None, None)
    check_attention(CudaBackend(ALONE, dtype), spec, [(0, metadata.LONG_TILE + 3)])


def test_attention_with_more_query_heads_than_a_program_has_rows(dtype):
    spec = AttentionSpec(17, 1, 256, None, None, None)
    check_attention(CudaBackend(ALONE, dtype), spec, [(30, 4)])


@pytest.mark.parametrize("spans", [[(16, 1), (5, 1), (31, 1)], [(14, 5)]], ids=["decode", "draft"])
def test_padding_rows_never_touch_the_cache(dtype, spans, monkeypatch):
    monkeypatch.setattr(Graphs, "_agrees_with_eager", lambda *_: True)  # It writes to page 0.
    ours = CudaBackend(ALONE, dtype, graph_tokens=8)
    check_attention(ours, AttentionSpec(2, 1, 16, None, None, None), spans)


@pytest.mark.parametrize("window", [None, 1100])
def test_a_long_context_in_as_many_splits_as_a_large_card_makes(dtype, window):
    ours = CudaBackend(ALONE, dtype)
    ours._num_programs = 1000
    context = (attention.MERGED_SPLITS + 3) * 64 - 2
    check_attention(ours, AttentionSpec(2, 1, 32, window, None, None), [(context, 4), (3, 1)])
