import json
import os
import shutil

import msgspec
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from llama_serve.errors import FatalError
from llama_serve.layers.family import TINY_SIZES
from llama_serve.models import llama
from llama_serve.models.registry import open_model
from llama_serve.weights.locate import locate
from tests.support import drive
from tests.unit.weights.fairscale_llama import PROMPT


@pytest.mark.parametrize("backend", drive.BACKENDS)
@pytest.mark.parametrize("release", ["llama2", "llama3"])
def test_meta_shards_give_fairscales_logits(meta, release, backend):
    expected = torch.load(meta / release / "expected.pt")["logits"]
    logits = drive.all_logits(drive.load(meta / release, backend), PROMPT)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


ORIGINAL = {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"type": "yarn", "factor": 4.0},
        {"type": "yarn", "factor": 4.0, "attention_factor": 1.5, "truncate": False},
        {"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16},
    ],
    ids=str,
)
def test_rotary_settings_as_published_configs_spell_them(tmp_path, scaling):
    values = TINY_SIZES | {"model_type": "llama", "head_dim": 128, "rope_theta": 500_000}
    values |= {"max_position_embeddings": 32_768, "rope_scaling": scaling and scaling | ORIGINAL}
    (tmp_path / "config.json").write_text(json.dumps(values))
    expected = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path))
    rotary = msgspec.convert(values, llama.Config).rope
    torch.testing.assert_close(rotary.frequencies()[0], expected.inv_freq, rtol=1e-6, atol=0)
    assert rotary.amplitude == pytest.approx(expected.attention_scaling)


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def remove(path):
    path.unlink()


def assert_refused(source, tmp_path, pattern, damage, message):
    folder = shutil.copytree(source, tmp_path / "model")
    damage(max(folder.glob(pattern)))
    with pytest.raises(FatalError, match=message) as error:
        open_model(folder)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", truncate, r"safetensors is truncated"),
        ("*.safetensors", remove, r"safetensors is missing"),
        ("config.json", remove, "neither config.json nor params.json"),
        ("config.json", truncate, r"cannot read .*config\.json"),
        ("config.json", edit(model_type="gpt2"), "unknown architecture 'gpt2'"),
        ("config.json", edit(hidden_size="big"), "hidden_size"),
        ("config.json", edit(intermediate_size=64), "where the config implies"),
        ("config.json", edit(num_hidden_layers=4), "lacks the tensor model.layers.3"),
        ("config.json", edit(num_key_value_heads=4), "impossible shape"),
        ("config.json", edit(hidden_act="gelu"), "hidden_act"),
        ("config.json", edit(rope_scaling={"type": "dynamic"}), "rope_type 'dynamic'"),
        ("config.json", edit(rope_scaling={"type": "longrope"}), "short_factor does not fit"),
        ("config.json", edit(quantization_config={"bits": 4}), "quantized"),
    ],
)
def test_a_bad_hugging_face_folder_gets_one_line(tiny, tmp_path, pattern, damage, message):
    assert_refused(tiny, tmp_path, pattern, damage, message)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.01.pth", truncate, r"01\.pth is truncated"),
        ("*.01.pth", lambda path: path.write_bytes(b""), r"01\.pth is truncated"),
        ("*.01.pth", remove, "is a weights file missing"),
        ("*.00.pth", remove, r"00\.pth is missing"),
        ("*.01.pth", lambda path: torch.save({}, path), "not the shards of one"),
        ("params.json", edit(n_heads=0), "n_heads"),
    ],
)
def test_a_bad_meta_folder_gets_one_line(meta, tmp_path, pattern, damage, message):
    assert_refused(meta / "llama2", tmp_path, pattern, damage, message)


def test_pickled_code_is_not_run(meta, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def plant(path):
        torch.save({"output.weight": MakesAFolder()}, path)

    assert_refused(meta / "llama2", tmp_path, "*.00.pth", plant, "pickled code is not run")
    assert not (tmp_path / "ran").exists()


def test_models_are_found_by_path_by_name_and_by_being_the_only_one(tmp_path, monkeypatch):
    for module in ("weights.locate", "files.on_disk"):
        monkeypatch.setattr(f"llama_serve.{module}.SEARCH_DIRS", [tmp_path])
    monkeypatch.setattr("llama_serve.weights.locate.download", lambda *_: tmp_path / "downloaded")
    assert locate(None).name == "HuggingFaceTB/SmolLM2-360M-Instruct"
    (folder := tmp_path / "mine").mkdir()
    assert {locate(model).folder for model in (None, "mine", f"{folder}/")} == {folder}
    with pytest.raises(FatalError, match="mine is not a model: it is empty"):
        open_model(folder)
    with pytest.raises(FatalError, match="not a folder, a name under checkpoints/ or"):
        locate("/no/such/folder")
