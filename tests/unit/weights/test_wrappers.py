"""The text half of `mistral3` folders, as they are published."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import models
from tests.unit.weights.test_like_transformers import assert_like_transformers


@pytest.mark.parametrize("is_tied", [False, True])
def test_mistral_small_has_a_plain_mistral_inside(tmp_path, is_tied):
    config = transformers.Mistral3Config(
        text_config=models.make_config("mistral", tie_word_embeddings=is_tied),
        vision_config=models.make_config("mistral3").vision_config,
        tie_word_embeddings=is_tied,
    )
    models.make_model(config).save_pretrained(tmp_path)
    assert_like_transformers(tmp_path)


def test_tensors_under_the_names_of_either_transformers_4_or_5(families, tmp_path):
    tensors = load_file(families["mistral3"] / "model.safetensors")
    assert "language_model.model.norm.weight" in tensors
    renamed = {
        f"model.{name.replace('language_model.model.', 'language_model.')}": torch.clone(tensor)
        for name, tensor in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((families["mistral3"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_like_transformers(tmp_path)
