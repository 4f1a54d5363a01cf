"""A tower from an mmproj file gives the rows that transformers gives from the folder."""

import re

import pytest
import torch

from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.hf_worker.vision.loading import load_tower, open_source
from tests.support.mmproj_files import write_mmproj, write_vision_model
from tests.support.vision_models import VISION_MODELS, make_image, oracle_inputs, oracle_rows

IMAGE = make_image(0)


def encode(path, **flags):
    settings = Settings(**{"threads": 1, "device": "cpu", "dtype": "float32"} | flags)
    with torch.inference_mode():
        return load_tower(open_source(path), settings).encode(IMAGE)


def expected_rows(name, folder):
    return oracle_rows(folder, oracle_inputs(folder, VISION_MODELS[name].kind.image, [IMAGE]))


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return write_vision_model("gemma3", tmp_path_factory.mktemp("gemma3"))


@pytest.mark.parametrize("name", ["idefics3", "qwen4_exp", "gemma4", "gemma4-e2b"])
def test_the_rows_are_those_of_the_folder(name, tmp_path):
    folder = write_vision_model(name, tmp_path)
    rows = encode(write_mmproj(name, folder, tmp_path / "mmproj.gguf"))
    torch.testing.assert_close(rows, expected_rows(name, folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("matrix_type", "tolerance"), [("F32", 1e-5), ("F16", 3e-3), ("BF16", 3e-2), ("Q8_0", 3e-2)]
)
def test_each_type_is_decoded(gemma3, tmp_path, matrix_type, tolerance):
    rows = encode(write_mmproj("gemma3", gemma3, tmp_path / "mmproj.gguf", matrix_type))
    expected = expected_rows("gemma3", gemma3)
    assert (rows - expected).norm() < tolerance * expected.norm()


def test_an_older_file_has_its_mlps_names_swapped(gemma3, tmp_path):
    def swap(writer):
        other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        writer.tensors[0] = {
            re.sub("ffn_[a-z]+", lambda match: other[match[0]], name): tensor
            for name, tensor in writer.tensors[0].items()
        }

    rows = encode(write_mmproj("gemma3", gemma3, tmp_path / "mmproj.gguf", edit=swap))
    torch.testing.assert_close(rows, expected_rows("gemma3", gemma3), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("clip.vision.image_size", "it lacks clip.vision.image_size"),
        ("mm.soft_emb_norm.weight", "it lacks the tensor mm.soft_emb_norm.weight"),
        ("v.blk.1.attn_q.bias", "lacks the vision tower's tensor .*layers.1.self_attn.q_proj.bias"),
    ],
)
def test_what_a_file_lacks_is_named(gemma3, tmp_path, key, message):
    def drop(writer):
        (writer.kv_data if key.startswith("clip") else writer.tensors)[0].pop(key)

    with pytest.raises(FatalError, match=message):
        encode(write_mmproj("gemma3", gemma3, tmp_path / "mmproj.gguf", edit=drop))


def test_the_tower_may_be_on_another_device_than_its_model(gemma3):
    assert encode(gemma3, device="cuda:99", mmproj_device="cpu").device.type == "cpu"
