"""Experts load alike however a file spells them, and a bad mixture is refused with its cause."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from llama_serve.backends.packed import Matrix, Stack
from llama_serve.config.settings import Settings
from llama_serve.engine.startup.fit import announce_weights
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from llama_serve.quant.format import FORMATS
from tests.models.on_ranks import TEXT
from tests.support import drive, models, tiny_gguf

MIXTURES = ["granitemoe", "mixtral", "qwen3_moe", "glm4_moe"]


def logits(path):
    return drive.all_logits(drive.load(path, "reference"), TEXT)


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_stacked_as_transformers_holds_them(families, tmp_path, name):
    """The contract test has the spelling that transformers saves, which is the published one."""
    tensors = models.make_model(models.make_config(name)).state_dict()
    assert any(key.endswith("experts.gate_up_proj") for key in tensors)
    save_file({key: t.clone() for key, t in tensors.items()}, tmp_path / "model.safetensors")
    shutil.copy(families[name] / "config.json", tmp_path)
    assert torch.equal(logits(tmp_path), logits(families[name]))


def write_gguf(name, folder, edit=None):
    return tiny_gguf.write(name, models.VARIANTS[name].gguf, folder, ["F32"], edit)


def test_a_gguf_file_with_the_gate_and_up_stacks_fused(tmp_path):
    def fuse(writer):
        (tensors,) = writer.tensors
        for name in [name for name in tensors if "ffn_gate_exps" in name]:
            parts = [tensors.pop(name.replace("gate", half)).tensor for half in ("gate", "up")]
            writer.add_tensor(name.replace("gate", "gate_up"), np.concatenate(parts, axis=1))

    fused = write_gguf("qwen3_moe", tmp_path / "fused", fuse)
    assert torch.equal(logits(fused), logits(write_gguf("qwen3_moe", tmp_path / "plain")))


def test_a_gguf_files_mtp_layer_is_skipped_and_no_other_tensor(tmp_path):
    def add_mtp(writer, layer=3):
        writer.kv_data[0]["glm4moe.block_count"].value += 1
        writer.add_uint32("glm4moe.nextn_predict_layers", 1)
        writer.add_tensor(f"blk.{layer}.nextn.enorm.weight", np.ones(72, np.float32))

    plain = write_gguf("glm4_moe", tmp_path / "plain")
    assert torch.equal(logits(write_gguf("glm4_moe", tmp_path / "mtp", add_mtp)), logits(plain))
    with pytest.raises(FatalError, match=r"blk\.2\.nextn\.enorm"):
        open_model(write_gguf("glm4_moe", tmp_path / "odd", lambda writer: add_mtp(writer, 2)))


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("mixtral", "expert_weights_scale", 2.0, "a scale on its experts"),
        ("qwen3_moe", "expert_group_count", 2, "groups of experts"),
        ("glm4_moe", "expert_gating_func", 1, "expert_gating_func"),
        ("qwen3_moe", "expert_count", 7, "has shape|lacks the tensor"),
        ("qwen3_moe", "expert_count", 5, "has shape"),
    ],
)
def test_a_gguf_file_whose_routing_we_lack_is_refused(tmp_path, name, key, value, cause):
    def edit(writer):
        type = gguf.GGUFValueType.get_type(value)
        writer.kv_data[0][f"{writer.arch}.{key}"] = gguf.GGUFValue(value, type)

    with pytest.raises(FatalError, match=cause):
        open_model(write_gguf(name, tmp_path, edit))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 6}, "cannot choose 6 of 5"),
        ({"n_group": 2}, "cannot form 2 groups"),
        ({"n_routed_experts": 10**6}, "n_routed_experts"),
    ],
)
def test_an_impossible_mixture_is_refused(families, tmp_path, changes, cause):
    path = shutil.copytree(families["glm4_moe"], tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(FatalError, match=cause):
        open_model(path.parent)


def test_quantizing_rounds_the_experts_and_never_the_router(tmp_path):
    folder = models.write_tiny("qwen3_moe", tmp_path, hidden_size=64)
    format_of = tiny_gguf.open_quantized(folder, "int4").checkpoint.format_of
    assert format_of("model.layers.1.mlp.experts.5.down_proj.weight") == FORMATS["Q4_0"]
    assert format_of("model.layers.1.mlp.gate.weight") is None


def test_the_announced_size_counts_the_padding_of_narrow_experts(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 32}
    source = tiny_gguf.open_quantized(models.write_tiny("qwen3_moe", tmp_path, **sizes), "int8")
    ops = drive.make_backend("reference")
    model = Decoder(source, ops)
    parts = [model.ends, *(residual.layer for residual in model.residuals)]
    parts += [part.experts for part in parts if hasattr(part, "experts")]
    held = [value for part in parts for value in vars(part).values()]
    runs = [run for value in held if isinstance(value, Matrix | Stack) for run in value.runs]
    tensors = [tensor for run in runs for tensor in run.tensors if tensor is not None]
    tensors += [part.router.weight for part in parts if hasattr(part, "router")]
    assert announce_weights(Settings(), source, ops) == sum(t.nbytes for t in tensors)
