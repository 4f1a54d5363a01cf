"""gpt-oss as it is published, with experts in MXFP4, against transformers' own decoding of them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from llama_serve.errors import FatalError
from llama_serve.models.registry import open_model
from tests.models.on_ranks import TEXT, Task, run_tasks
from tests.support import forks, models

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model with MXFP4 experts, and the same weights in fp32."""
    root = tmp_path_factory.mktemp("gpt-oss")
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
    dense = models.write_tiny("gpt_oss", root / "dense", **sizes)
    packed = shutil.copytree(dense, root / "packed")
    tensors = {name: t.clone() for name, t in load_file(dense / "model.safetensors").items()}
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    values = json.loads((dense / "config.json").read_text())
    values["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (packed / "config.json").write_text(json.dumps(values))
    return packed, dense


@pytest.mark.parametrize(
    ("backend", "num_ranks"), [("reference", 1), ("cpu", 1), ("cpu", 3), ("cuda", 1)]
)
def test_the_logits_are_those_of_the_decoded_weights(folders, backend, num_ranks):
    packed, dense = folders
    tasks = [Task(packed, backend, text_dtype=torch.float32)]
    [(_, ours)] = forks.on_ranks(num_ranks, run_tasks, tasks) if num_ranks > 1 else run_tasks(tasks)
    torch.testing.assert_close(ours, models.oracle_logits(dense, tuple(TEXT)), atol=3e-4, rtol=0)


def test_the_experts_stay_compact(folders):
    source = open_model(folders[0])
    assert source.list_formats() == ["MXFP4"]
    held = source.whole.weight_bytes(source.checkpoint.format_of, torch.float32)
    assert held <= (folders[0] / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        (None, r"lacks the tensor model\.layers\.1\.mlp\.experts"),
        (torch.zeros(5, 64, 4, dtype=torch.uint8), r"model\.layers\.1\.mlp\.experts"),
        (torch.zeros(5, 64, 5), "down_proj_scales is F32"),
    ],
    ids=["missing", "too few", "floats"],
)
def test_damaged_scales_are_refused(folders, tmp_path, scales, cause):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    tensors = load_file(folders[0] / "model.safetensors") | {f"{DOWN}_scales": scales}
    save_file({k: t for k, t in tensors.items() if t is not None}, folder / "model.safetensors")
    with pytest.raises(FatalError, match=cause):
        open_model(folder)
