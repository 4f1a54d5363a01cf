"""--rope-scaling and its kin give what transformers computes from the same RoPE in a config."""

import json
import shutil

import pytest
import torch

from llama_serve.command_line import parse_flags
from llama_serve.engine.startup.placement import Ranks, place
from llama_serve.engine.startup.rope_flags import log_rope
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from tests.models.on_ranks import TEXT
from tests.support import drive, models

YARN_FLAGS = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def placed(folder, flags):
    return place(folder, parse_flags(f"-c 128 {flags}".split()), Ranks(1, 1))


def with_rope(folder, copy, changes):
    """A copy of the model whose config.json has these RoPE parameters for its full layers."""
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    parameters = config["rope_parameters"]
    parameters.get("full_attention", parameters).update(changes)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize(
    ("name", "flags", "changes"),
    [
        ("qwen3", "--rope-scale 2", LINEAR),
        ("qwen3", "--rope-scaling linear --rope-freq-scale 0.5", LINEAR),
        ("qwen3", "--rope-freq-base 500", {"rope_theta": 500.0}),
        ("qwen3", YARN_FLAGS, YARN),
        (
            "qwen3",
            f"{YARN_FLAGS} --yarn-beta-fast 2 --yarn-beta-slow 0.01",
            YARN | {"beta_fast": 2.0, "beta_slow": 0.01},
        ),
        # YaRN's own factor is 1 + 0.1 ln 4.
        ("qwen3", f"{YARN_FLAGS} --yarn-attn-factor 2", YARN | {"attention_factor": 2.277259}),
        ("qwen3", f"{YARN_FLAGS} --yarn-ext-factor 0", LINEAR | {"factor": 4.0}),
        ("llama-linear", "--rope-scaling none", {"factor": 1.0}),
        ("llama-linear", YARN_FLAGS, YARN),
        ("gpt_oss", "--rope-scale 2", {"factor": 2.0}),  # It has YaRN already.
        ("glm4_moe", YARN_FLAGS, YARN),  # Only part of each head turns.
        ("glm4_moe_lite", "--rope-freq-base 50", {"rope_theta": 50.0}),
        ("phi4-mini", "--rope-freq-base 50", {"rope_theta": 50.0}),
        ("gemma4_text", "--rope-scale 2", {"factor": 2.0}),
        ("gemma3_text", "--rope-scale 2 --rope-freq-base 50", LINEAR | {"rope_theta": 50.0}),
    ],
)
def test_logits_equal_those_of_transformers(families, tmp_path, name, flags, changes):
    source = placed(families[name], flags).source
    ours = drive.all_logits(
        Decoder(source, drive.make_backend("reference", torch.float32, drive.ALONE)), TEXT
    )
    expected = models.oracle_logits(with_rope(families[name], tmp_path / "m", changes), tuple(TEXT))
    torch.testing.assert_close(ours, expected, atol=3e-4, rtol=0)
    assert (ours - models.oracle_logits(families[name], tuple(TEXT))).abs().max() > 0.01


def test_scaling_adds_to_llama_3s_own_as_in_llama_cpp(families):
    (own,) = open_model(families["llama3.2"]).whole.ropes
    (scaled,) = placed(families["llama3.2"], "--rope-scale 2").source.whole.ropes
    torch.testing.assert_close(scaled.frequencies(), own.frequencies() / 2, atol=0, rtol=1e-5)


def test_the_context_stretches_with_the_rope(families):
    folder = families["qwen3"]
    trained = open_model(folder).trained_seq_len
    assert placed(folder, "--rope-scale 2").source.trained_seq_len == 2 * trained
    assert placed(folder, "--rope-freq-base 500").source.trained_seq_len == trained
    assert placed(folder, YARN_FLAGS).source.trained_seq_len == 4 * 64


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("glm4_moe_lite", "", "latent attention takes only unscaled RoPE"),
        ("phi4-mini", "", "its LongRoPE takes no other scaling"),
        ("qwen3", "--rope-scaling yarn --yarn-beta-fast 0.5", "beta_fast .* is below beta_slow"),
        ("phi3", "--device cuda:1", "it runs through transformers"),
    ],
)
def test_a_model_that_cannot_take_the_flags_is_refused(families, name, flags, reason):
    with pytest.raises(FatalError, match=f"^cannot apply .*--rope_scale.* this model: {reason}"):
        placed(families[name], f"--rope-scale 2 {flags}")


def test_a_variable_that_the_model_cannot_take_is_a_warning(families, monkeypatch, caplog):
    monkeypatch.setenv("LLAMA_ARG_ROPE_SCALE", "2")
    source = placed(families["glm4_moe_lite"], "").source
    assert [rope.rope_type for rope in source.whole.ropes] == ["default"]
    log_rope("glm", source, parse_flags([]))
    assert "ignoring the variables for --rope_scale: glm cannot take them" in caplog.text


def test_flags_that_change_nothing_are_a_warning(families, caplog):
    flags = "--rope-scaling yarn"  # with no factor
    log_rope("qwen", placed(families["qwen3"], flags).source, parse_flags(flags.split()))
    assert "qwen: its RoPE is the same with --rope_scaling as without" in caplog.text
