"""A folder that transformers loads, we load and read alike."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llama_serve.errors import FatalError
from llama_serve.models.registry import open_model
from llama_serve.weights.checkpoint import EMBEDDING, HEAD
from tests.models.on_ranks import TEXT
from tests.support import drive, models


def assert_like_transformers(folder):
    ours = drive.all_logits(drive.load(folder, "reference"), TEXT)
    torch.testing.assert_close(ours, models.oracle_logits(folder, tuple(TEXT)), atol=3e-4, rtol=0)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(families, tmp_path):
    """An untied model in one safetensors file."""
    return shutil.copytree(families["qwen3"], tmp_path / "model")


def take_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (lambda tensors: None, False),
        (lambda tensors: tensors[HEAD].copy_(tensors[EMBEDDING]), True),
        (lambda tensors: tensors[HEAD][:-1].copy_(tensors[EMBEDDING][:-1]), False),
        (lambda tensors: tensors.pop(HEAD), True),
        (lambda tensors: tensors.pop(EMBEDDING), True),
    ],
    ids=["another head", "a copy", "one row differs", "no head", "no embedding"],
)
def test_a_stored_head_that_differs_overrules_the_tie(folder, change, is_tied, monkeypatch):
    monkeypatch.setattr("llama_serve.weights.huggingface.COMPARED_ROWS", 100)
    change(tensors := take_tensors(folder))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, tie_word_embeddings=True)
    assert open_model(folder).config.tie_word_embeddings == is_tied
    assert_like_transformers(folder)


def test_a_mistral_config_with_layer_types_has_windows_only_where_they_say(families, tmp_path):
    folder = shutil.copytree(families["ministral"], tmp_path / "model")
    edit_config(folder, model_type="mistral", architectures=["MistralForCausalLM"])
    assert [spec.window for spec in open_model(folder).whole.cache_specs] == [None, 9, 9]
    assert_like_transformers(folder)


@pytest.mark.parametrize("keeps_scaling", [True, False])
def test_a_ministral3_config_in_the_spelling_of_transformers_4(families, tmp_path, keeps_scaling):
    folder = shutil.copytree(families["ministral3"], tmp_path / "model")
    values = json.loads((folder / "config.json").read_text())
    scaling = values.pop("rope_parameters")
    del scaling["rope_theta"]
    values |= {"rope_theta": 100.0, "rope_scaling": scaling if keeps_scaling else None}
    (folder / "config.json").write_text(json.dumps(values))
    assert_like_transformers(folder)


def respell(folder, dropped, **added):
    """Replace some of the config's values. transformers must compute the same from both forms."""
    before = models.oracle_logits(folder, tuple(TEXT))
    folder = folder.rename(folder.with_name("respelt"))
    values = json.loads((folder / "config.json").read_text())
    values = {key: value for key, value in values.items() if key not in dropped} | added
    (folder / "config.json").write_text(json.dumps(values))
    assert torch.equal(models.oracle_logits(folder, tuple(TEXT)), before)
    return folder


def test_a_gemma_3_config_in_the_spelling_of_transformers_4(families, tmp_path):
    folder = shutil.copytree(families["gemma3_text"], tmp_path / "model")
    older = {"rope_theta": 5e5, "rope_local_base_freq": 300.0, "sliding_window_pattern": 6}
    older["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    assert_like_transformers(respell(folder, ["rope_parameters", "layer_types"], **older))


def test_a_gemma_4_config_from_before_per_layer_config(families, tmp_path):
    folder = shutil.copytree(families["gemma4_text"], tmp_path / "model")
    older = {"global_head_dim": 32, "num_global_key_value_heads": 1}
    assert_like_transformers(respell(folder, ["per_layer_config"], **older))


def test_gemma_4_does_not_read_gemma_3s_attention_scale(families, tmp_path):
    folder = shutil.copytree(families["gemma4_text"], tmp_path / "model")
    assert_like_transformers(respell(folder, [], query_pre_attn_scalar=256))


@pytest.mark.parametrize("unused", [{"sliding_window": 0}, {"rope_theta": None}], ids=str)
def test_a_value_that_is_not_in_use_may_be_empty(folder, unused):
    edit_config(folder, use_sliding_window=False, layer_types=None, **unused)
    assert_like_transformers(folder)


def save_sharded(tensors, folder):
    places = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def save_whole(tensors, folder, **options):
    torch.save(tensors, folder / "pytorch_model.bin", **options)


def save_before_torch_1_6(tensors, folder):
    save_whole(tensors, folder, _use_new_zipfile_serialization=False)


def save_with_old_buffers(tensors, folder):
    save_whole(tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}, folder)


def save_beside_stale_shards(tensors, folder):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    save_sharded({name: -tensor for name, tensor in tensors.items()}, folder)
    save_file({HEAD: -tensors[HEAD]}, folder / "model-00001-of-00002.safetensors")


@pytest.mark.parametrize(
    "save",
    [
        save_whole,
        save_sharded,
        save_before_torch_1_6,
        save_with_old_buffers,
        save_beside_stale_shards,
    ],
)
def test_weights_in_every_form_of_file(folder, save):
    save(take_tensors(folder), folder)
    assert_like_transformers(folder)


def test_tensors_saved_without_the_model_prefix(families, tmp_path):
    model = transformers.AutoModel.from_pretrained(families["llama3.2"])
    model.save_pretrained(tmp_path)
    assert "embed_tokens.weight" in load_file(tmp_path / "model.safetensors")
    assert_like_transformers(tmp_path)


def test_the_code_in_a_pytorch_model_bin_is_not_run(folder):
    class MakesAFolder:
        def __reduce__(self):
            return shutil.copytree, (str(folder), str(folder.with_name("ran")))

    save_whole(take_tensors(folder) | {"extra": MakesAFolder()}, folder)
    with pytest.raises(FatalError, match="pickled code is not run"):
        open_model(folder)
    assert not folder.with_name("ran").exists()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma4_text", {"head_dim": 10**12}, "heads of size 1000000000000"),
        ("glm4_moe_lite", {"num_attention_heads": 10**12}, "1000000000000 heads"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types has no entry"),
    ],
)
def test_an_impossible_config_is_refused_at_once(families, tmp_path, name, changes, cause):
    folder = shutil.copytree(families[name], tmp_path / "model")
    edit_config(folder, **changes)
    with pytest.raises(FatalError, match=cause):
        open_model(folder)
