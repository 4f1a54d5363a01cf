"""Rounding alone must never fail the start-up self-test or `check`, and a wrong kernel must.

`reference` in 16 bits stands in for a GPU: like `cuda`, it rounds every matmul's inputs and output.
"""

from dataclasses import replace

import msgspec
import pytest
import torch

from llama_serve.backends.reference import ReferenceBackend
from llama_serve.check import model as check
from llama_serve.check.rig import Rig, Target
from llama_serve.engine.startup import self_test
from llama_serve.errors import FatalError
from llama_serve.layers.source import ModelSource
from llama_serve.models.registry import find_family
from tests.support import drive
from tests.support.shapes import VARIANTS

HALF_DTYPES = [torch.bfloat16, torch.float16]
# What the self-test keeps of published configs whose attention scores or logits are scaled.
PUBLISHED = {
    "Devstral 2 123B": {
        "model_type": "ministral3",
        "num_attention_heads": 96,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 64.0,
            "beta_fast": 4.0,
            "original_max_position_embeddings": 4096,
        },
    },
    "Phi-4-mini": {
        "model_type": "phi3",
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.75,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131_072,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [8] * 48},
    },
    "Granite 3.3 8B": {
        "model_type": "granite",
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "embedding_multiplier": 12,
        "attention_multiplier": 1 / 128,
        "residual_multiplier": 0.22,
        "logits_scaling": 16,
    },
    "gpt-oss": {"model_type": "gpt_oss"},
    "Gemma 2": {"model_type": "gemma2"},
    "Gemma 3": {"model_type": "gemma3_text"},
    "Gemma 4 E2B": {"model_type": "gemma4_text", "num_key_value_heads": 1},
    "Gemma 4 26B": {
        "model_type": "gemma4_text",
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "Muse Glimmer": {"model_type": "muse_glimmer_text"},
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite"},
    "Qwen3.8-27B": {
        "model_type": "qwen3_5_text",
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "Qwen3.6-35B-A3B": {"model_type": "qwen3_5_moe_text"},
    "Qwen4-35B-A3B": {"model_type": "qwen4_moe_text", "ple_layer_ids": [2], "eos_token_id": 1},
}


@pytest.fixture(autouse=True)
def _as_when_serving():
    with torch.inference_mode():
        yield


@pytest.fixture
def _with_margin(monkeypatch):
    """A GPU rounds a little differently, so passing narrowly here would prove nothing."""
    for dtype, tolerance in list(self_test.TOLERANCES.items()):
        monkeypatch.setitem(self_test.TOLERANCES, dtype, tolerance * 2 / 3)


def run_self_test(ops, name):
    family, values = find_family(PUBLISHED[name])
    source = ModelSource.random(family, msgspec.convert(values, family.config), ops.dtype)
    self_test.compare_with_reference(ops, source)


@pytest.mark.usefixtures("_with_margin")
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", PUBLISHED)
def test_rounding_passes_the_self_test(name, dtype, monkeypatch):
    monkeypatch.setattr(self_test, "INTERPRETED_SCHEDULE", self_test.SCHEDULE)  # as on a GPU
    run_self_test(ReferenceBackend(drive.ALONE, dtype), name)


@pytest.mark.parametrize("name", ["Devstral 2 123B", "Phi-4-mini", "Granite 3.3 8B", "gpt-oss"])
def test_rope_without_its_amplitude_fails_the_self_test(name):
    class Wrong(ReferenceBackend):
        def rope_table(self, batch, frequencies, amplitude, axes=None):
            return super().rope_table(batch, frequencies, 1.0, axes)

    with pytest.raises(FatalError, match="differ from the reference"):
        run_self_test(Wrong(drive.ALONE, torch.bfloat16), name)


@pytest.mark.parametrize(
    ("name", "forgotten"),
    [
        ("gpt-oss", {"sinks": None}),
        ("Gemma 2", {"softcap": None}),
        ("Gemma 3", {"window": None}),
        ("Gemma 3", {"bidirectional_images": False}),
        ("Gemma 4 26B", {"value_norm": None}),
    ],
)
def test_attention_that_forgets_an_option_fails_the_self_test(name, forgotten):
    class Wrong(ReferenceBackend):
        def attention(self, batch, qkv, rope_table, cache, spec, *rest):
            spec = replace(spec, **forgotten)
            return super().attention(batch, qkv, rope_table, cache, spec, *rest)

    with pytest.raises(FatalError, match="differ from the reference"):
        run_self_test(Wrong(drive.ALONE, torch.bfloat16), name)


def test_masks_on_the_wrong_rows_fail_the_self_test():
    class Wrong(ReferenceBackend):
        def mask_logits(self, logits, rows, masks):
            super().mask_logits(logits, rows.sort().values, masks)

    with pytest.raises(FatalError, match="masked logits differ"):
        run_self_test(Wrong(drive.ALONE, torch.float32), "Phi-4-mini")


@pytest.mark.usefixtures("_with_margin")
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_rounding_passes_the_check_of_each_tiny_model(name, dtype, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setattr("llama_serve.check.rig.usable_cores", lambda: 1)
    rig = Rig(Target("reference", dtype, num_gpus=0, is_quick=True), rank=0)
    result = check.tiny_variant(rig, graph_tokens=0, name=name)
    assert result.status == "ok", result.detail
