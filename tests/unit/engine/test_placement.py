"""Which models the ranks take, and which stay with transformers."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from llama_serve.config.settings import Settings
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.placement import Ranks, place
from llama_serve.errors import FatalError
from llama_serve.models.registry import RANKS_ONLY
from tests.support import models

NEWER = [n for n, family in models.VARIANTS.items() if family.model_types[0] not in RANKS_ONLY]
ONE = Ranks(1, 1)

# Flags that transformers takes or ignores, and that the ranks refuse.
CONFLICTS = [
    ({"device": "cuda:1"}, ONE, "--device cuda:1"),
    ({"device": "cpu", "backend": "cuda"}, ONE, "--backend cuda"),
    ({}, Ranks(16, 16), "outnumber the model's"),
    ({"pipeline": 7}, Ranks(7, 7), "layers"),
    ({"max_seq_len": 4096, "kv_cache_tokens": 64}, ONE, "--kv_cache_tokens"),
]


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def copy_with(source, tmp_path, **changes):
    folder = shutil.copytree(source, tmp_path / "model")
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | changes))
    return folder


@pytest.mark.parametrize("name", [*models.VARIANTS, *models.WRAPPED])
def test_every_family_runs_on_the_ranks(families, name):
    placement = place(families[name], Settings(max_seq_len=256), Ranks(2, 2))
    assert (placement.kind, placement.reason) == ("decoder", "")


@pytest.mark.parametrize(("flags", "ranks", "reason"), CONFLICTS)
def test_flags_that_the_ranks_refuse_keep_a_newer_family_on_transformers(
    families, flags, ranks, reason
):
    for name in [*NEWER, *models.WRAPPED]:
        placement = place(families[name], Settings(**flags), ranks)
        assert placement.kind == "causal"
        assert reason in placement.reason


@pytest.mark.parametrize(("flags", "ranks", "reason"), CONFLICTS)
def test_the_same_flags_are_an_error_for_a_ranks_only_family(tiny, flags, ranks, reason):
    with pytest.raises(FatalError, match=reason):
        place(tiny, Settings(**flags), ranks)


def test_a_context_that_does_not_fit_keeps_a_newer_family_on_transformers(families, monkeypatch):
    """A token takes 3 layers * 2 * 6 heads * 12 * 4 bytes, and half of what is free may be used.

    Every layer slides, so a context of any length needs 20 blocks: a window and a prefill chunk.
    """
    weights = (families["phi3"] / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: weights + 2 * 304 * 1728)
    assert place(families["phi3"], Settings(max_seq_len=304), ONE).kind == "decoder"
    placement = place(families["phi3"], Settings(max_seq_len=305), ONE)
    assert placement.kind == "causal"
    assert "less than --max_seq_len" in placement.reason
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: weights + 2 * 320 * 1728)
    assert place(families["phi3"], Settings(max_seq_len=4096), ONE).kind == "decoder"


def test_weights_beyond_the_memory_fraction_keep_a_newer_family_on_transformers(
    families, monkeypatch
):
    """Those who shared a GPU with a transformers worker were told to lower that flag."""
    gpu = SimpleNamespace(total_memory=10 * memory.GPU_STEP_BYTES)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert place(families["phi3"], Settings(memory_fraction=0.11), ONE).kind == "decoder"
    placement = place(families["phi3"], Settings(memory_fraction=0.1), ONE)
    assert placement.kind == "causal"
    assert "raise --memory_fraction" in placement.reason


@pytest.mark.parametrize("name", ["llama2", "granite"])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
    ],
)
def test_maths_that_no_family_has_goes_to_transformers(families, tmp_path, name, changes, reason):
    placement = place(copy_with(families[name], tmp_path, **changes), Settings(), ONE)
    assert placement.kind == "causal"
    assert reason in placement.reason


@pytest.mark.parametrize(
    ("name", "tensor", "is_ignored"),
    [
        ("qwen3", "model.layers.1.self_attn.sinks", False),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.9.w1.weight", False),
        ("gemma3_text", "model.layers.6.input_layernorm.weight", False),
        ("glm4_moe", "model.layers.2.eh_proj.weight", False),
        ("glm4_moe", "model.layers.3.eh_proj.weight", True),  # MTP
        ("gemma4_text-e2b", "model.layers.3.self_attn.k_proj.weight", True),  # It shares KV.
    ],
)
def test_a_tensor_that_the_ranks_would_not_use_goes_to_transformers(
    families, tmp_path, name, tensor, is_ignored
):
    folder = copy_with(families[name], tmp_path, num_nextn_predict_layers=int(name == "glm4_moe"))
    tensors = load_file(families[name] / "model.safetensors")
    save_file(tensors | {tensor: torch.ones(6)}, folder / "model.safetensors")
    placement = place(folder, Settings(), ONE)
    assert placement.kind == ("decoder" if is_ignored else "causal")
    assert (tensor in placement.reason) != is_ignored


def test_layers_that_share_kv_are_not_parted_by_a_pipeline(families):
    placement = place(families["gemma4_text-e2b"], Settings(pipeline=2), Ranks(2, 2))
    assert placement.kind == "causal"
    assert "--pipeline cannot part layers that share KV" in placement.reason


def test_a_tokenizer_that_only_transformers_builds_goes_to_transformers(families, tmp_path):
    folder = copy_with(families["granite"], tmp_path)
    (folder / "tokenizer.model").rename(folder / "vocab.json")
    assert "not vocab.json" in place(folder, Settings(), ONE).reason


def test_a_role_still_decides_first(families):
    assert place(families["granite"], Settings(role="embedding"), ONE).kind == "embedding"


def test_only_a_models_own_ranks_must_each_have_a_head(tiny):
    assert place(tiny, Settings(tensor_split="0,1,1"), Ranks(16, 16)).source
    with pytest.raises(FatalError, match="16 ranks outnumber"):
        place(tiny, Settings(tensor_split="0,1,oops"), Ranks(16, 16))
