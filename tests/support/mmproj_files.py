"""Tiny towers as mmproj files, from the gguf package's writer and with its names.

`python -m conformance.mmproj` uses llama.cpp's converter.
"""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.vision_models import GEMMA3, GEMMA4, QWEN, SMOLVLM, VISION_MODELS
from tests.support.vision_models import write_vision_model as write_tiny

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
# In the order in which they apply: what the package's map lacks, or spells otherwise.
RENAMES = {
    "model.visual.": "visual.",
    "visual.merger.norm": "v.post_ln",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    "multi_modal_projector.mm_input_projection_": "mm.input_projection.",
    "multi_modal_projector.mm_": "mm.",
    "model.vision_tower.encoder.": "vision_model.model.",
    ".linear.weight": ".weight",
    "position_embedding_table": "position_embedding_table.weight",
}


def write_vision_model(name, folder, **changes):
    """A tiny model with the published names, and preprocessor values where a file has none."""
    write_tiny(name, folder, **changes)
    kind = VISION_MODELS[name].kind
    if kind is GEMMA3:  # transformers 5 drops a part of the names, which the converter needs.
        tensors = load_file(path := folder / "model.safetensors").items()
        old, new = "vision_tower.", "vision_tower.vision_model."
        save_file({key.replace(old, new): value for key, value in tensors}, path, {"format": "pt"})
    if kind is QWEN:
        path, row_pixels = folder / "preprocessor_config.json", 64
        size = {"shortest_edge": 64 * row_pixels, "longest_edge": 16_384 * row_pixels}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"size": size}))
    if kind is GEMMA4:
        values = json.loads((path := folder / "processor_config.json").read_text())
        published = {"max_soft_tokens": 280, "image_mean": [0] * 3, "image_std": [1] * 3}
        values["image_processor"] |= published
        path.write_text(json.dumps(values))
    return folder


def write_mmproj(name, folder, path, matrix_type="F32", edit=lambda writer: None):
    """Write the tower of `folder`, which holds the tiny model `name`."""
    kind, config = VISION_MODELS[name].kind, json.loads((folder / "config.json").read_text())
    vision, writer = config["vision_config"], gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_block_count(2)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    if kind is GEMMA4:  # Its files may have audio too, with a projector type for each.
        writer.add_clip_vision_projector_type("gemma4v")
    elif kind is QWEN:
        writer.add_clip_projector_type("qwen3vl_merger")
    else:
        writer.add_clip_projector_type("gemma3" if kind is GEMMA3 else "idefics3")
        writer.add_vision_image_size(vision["image_size"])
        writer.add_vision_projector_scale_factor(2)
    if kind is SMOLVLM:
        writer.add_vision_preproc_image_size(kind.preprocessor["size"]["longest_edge"])
    for key, values in _convert(load_file(folder / "model.safetensors"), kind):
        fits = values.ndim == 2 and values.shape[1] % 32 == 0
        stored_as = gguf.GGMLQuantizationType[matrix_type if fits else "F32"]
        data = gguf.quantize(np.ascontiguousarray(values), stored_as)
        writer.add_tensor(key, data, raw_dtype=stored_as)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _convert(tensors, kind):
    for key, values in tensors.items():
        if any(part in key for part in ("language_model", "text_model", "lm_head")):
            continue
        for old, new in RENAMES.items():
            key = key.replace(old, new)
        key = NAMES.get_name(key, SUFFIXES) or key
        if key == "v.patch_embd.weight" and kind is QWEN:
            yield f"{key}.1", values[:, :, 1]
            values = values[:, :, 0]
        if key == "v.patch_embd.weight" and kind is GEMMA4:
            values = values.reshape(-1, 2, 2, 3).transpose(0, 3, 1, 2)
        yield key, values + 1 if key == "mm.soft_emb_norm.weight" else values
