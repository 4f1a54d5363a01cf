"""The choices that are made before serving: back end, threads and capacity."""

import dataclasses
from itertools import cycle

import pytest
import torch

from llama_serve.backends.cpu.backend import CpuBackend
from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import CacheCost
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.backend import choose_backend, choose_device, count_gpus
from llama_serve.engine.startup.cache_shares import CacheRequest, count_affordable_blocks
from llama_serve.engine.startup.capacity import Capacity, plan_capacity
from llama_serve.engine.startup.fit import announce_weights
from llama_serve.engine.startup.self_test import compare_with_reference
from llama_serve.errors import FatalError
from llama_serve.layers.source import ModelSource
from llama_serve.models.registry import open_model
from llama_serve.parallel.group import Group
from llama_serve.quant.format import FORMATS, format_of
from tests.support import drive
from tests.support.shapes import shaped


@pytest.fixture
def pick(tiny):
    def pick(group=drive.ALONE, **flags):
        return choose_backend(Settings(**flags), group, open_model(tiny))

    yield pick
    torch.set_num_threads(1)


@pytest.fixture(params=["no compiler", "bad flags", "wrong kernel", "wrong sampler"])
def fault(request, monkeypatch):
    if request.param == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
        return "no C\\+\\+ compiler"
    if request.param == "bad flags":
        monkeypatch.setenv("LLAMA_SERVE_CPU_FLAGS", "-mno-such-flag")
        return "-mno-such-flag"
    if request.param == "wrong sampler":
        monkeypatch.setattr(CpuBackend, "sample", lambda _, logits, *__: logits.argmax(1).int())
        return "sampled tokens differ"
    rope_table = CpuBackend.rope_table
    monkeypatch.setattr(CpuBackend, "rope_table", lambda *a: rope_table(*a[:3], amplitude=1.1))
    return "differ from the reference"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_tuned_back_end_passes_its_self_test(pick, dtype):
    ops = pick(dtype=dtype)
    assert (ops.name, ops.dtype) == ("cpu", getattr(torch, dtype))


def test_a_broken_back_end_falls_back_loudly_unless_it_was_asked_for(pick, fault, caplog):
    assert pick().name == "reference"
    assert "FALLING BACK" in caplog.text
    with pytest.raises(FatalError, match=fault):
        pick(backend="cpu")


def test_a_back_end_says_what_it_lacks_before_any_weight_is_read(caplog):
    source = ModelSource.random(*shaped(32, 32, 1, 1, head_dim=640), torch.float32)
    source.checkpoint.read = None
    assert choose_backend(Settings(), drive.ALONE, source).name == "reference"
    assert "up to 512, not 640" in caplog.text
    with pytest.raises(FatalError, match=r"cpu back end cannot be used.*up to 512, not 640"):
        choose_backend(Settings(backend="cpu"), drive.ALONE, source)
    torch.set_num_threads(1)


def stored_as(folder, *names):
    """A checkpoint whose matrices are said to take these formats in turn."""
    source, formats = open_model(folder), cycle(FORMATS[name] for name in names)
    source.checkpoint.format_of = dict(zip(source.whole.matrix_shapes, formats, strict=False)).get
    return source


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_quantized_format_passes_the_self_test(tiny, dtype):
    compare_with_reference(drive.make_backend("cpu", dtype), stored_as(tiny, *FORMATS))


def test_the_self_test_covers_just_the_formats_in_use(tiny, monkeypatch):
    matrix = CpuBackend.matrix

    def misread(ops, parts, bias=None):
        if format_of(parts[0]) == FORMATS["Q6_K"]:
            parts = [dataclasses.replace(part, codes=part.codes ^ 16) for part in parts]
        return matrix(ops, parts, bias)

    monkeypatch.setattr(CpuBackend, "matrix", misread)
    ops = drive.make_backend("cpu", torch.bfloat16)
    compare_with_reference(ops, stored_as(tiny, "Q4_K"))
    with pytest.raises(FatalError, match="on Q6_K weights"):
        compare_with_reference(ops, stored_as(tiny, "Q4_K", "Q6_K"))


def test_a_failure_on_another_rank_makes_this_one_fall_back(pick, monkeypatch, caplog):
    monkeypatch.setattr(Group, "all_gather_int", lambda _, value: [value, 1])
    assert pick().name == "reference"
    assert "it failed on another rank" in caplog.text


@pytest.mark.parametrize(("flag", "expected"), [(None, 4), (3, 3)])
def test_the_cores_are_divided_among_the_ranks(pick, monkeypatch, flag, expected):
    monkeypatch.setattr("llama_serve.engine.startup.backend.usable_cores", lambda: 13)
    pick(dataclasses.replace(drive.ALONE, num_local_ranks=3), backend="reference", threads=flag)
    assert torch.get_num_threads() == expected


@pytest.mark.parametrize(
    ("flags", "affordable_blocks", "expected"),
    [
        ({}, 10**6, Capacity((64 * 256,), 4096, 64)),
        ({}, 20, Capacity((20,), 320, 20)),
        ({"max_seq_len": 500, "max_batch_size": 4}, 10**6, Capacity((4 * 32,), 500, 4)),
        ({"kv_cache_tokens": 1600}, 10**6, Capacity((100,), 1600, 64)),
    ],
)
def test_limits_follow_the_model_the_memory_and_the_flags(flags, affordable_blocks, expected):
    assert plan_capacity(Settings(**flags), 4096, (affordable_blocks,)) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_seq_len": 400}, "400 tokens does not fit: free memory allows 320"),
        ({"max_seq_len": 200, "kv_cache_tokens": 160}, "--kv_cache_tokens allows 160"),
        ({"kv_cache_tokens": 321}, "does not fit in memory"),
    ],
)
def test_limits_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(FatalError, match=message):
        plan_capacity(Settings(**flags), 4096, (20,))


def test_weights_that_do_not_fit_are_refused_before_loading(smollm, monkeypatch):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 300 * 2**20)
    with pytest.raises(FatalError, match=r"needs 513\.0 MiB for its weights but has 300\.0 MiB"):
        announce_weights(Settings(), open_model(smollm), drive.make_backend("reference"))


@pytest.mark.parametrize(
    ("flags", "blocks"),
    [
        ([{}], [500]),
        ([{"memory_fraction": 0.2}], [200]),
        ([{"kv_cache_tokens": 16 * 990}], [990]),
        ([{"kv_cache_tokens": 16 * 2000}], [1000]),
        ([{}, {}], [250, 125]),
        ([{}, {"max_seq_len": 16 * 10, "max_batch_size": 2}], [460, 20]),
        ([{}, {"max_seq_len": 16 * 200}], [100, 200]),
        ([{}, {"kv_cache_tokens": 16 * 400}], [100, 400]),
        ([{"max_seq_len": 16 * 400}, {"max_seq_len": 16 * 400}], [400, 50]),
    ],
    ids=str,
)
def test_kv_caches_on_a_cpu_share_a_fraction_of_free_memory(monkeypatch, flags, blocks):
    """The second model's blocks are twice as large."""
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 10_000)
    requests = [
        CacheRequest(Settings(**own), 4096, CacheCost((None,), (10 * size,)), 576)
        for size, own in enumerate(flags, 1)
    ]
    assert count_affordable_blocks(requests, drive.ALONE) == [(count,) for count in blocks]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "cuda:1"}, "transformers worker"),
        ({"device": "cuda"}, "--device cuda needs a GPU"),
        ({"device": "cpu", "backend": "cuda"}, "--backend cuda cannot run on --device cpu"),
    ],
)
def test_a_device_that_a_decoder_cannot_have_is_refused(monkeypatch, flags, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(FatalError, match=message):
        count_gpus(Settings(**flags))


def test_the_ranks_take_gpus_only_if_a_decoder_needs_them(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    on_host = Settings(device="cpu")
    assert choose_device([on_host, Settings()], 1) == torch.device("cuda", 1)
    assert choose_device([on_host], 5) == choose_device([], 5) == torch.device("cpu")
