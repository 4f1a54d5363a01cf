"""Published models with their real shapes and tensor types, and no weights."""

import json
import math
import re

import gguf
import numpy as np
import torch

from llama_serve.layers.source import ModelSource
from llama_serve.models import llama, qwen3
from llama_serve.quant.format import FORMATS
from llama_serve.weights.checkpoint import HEAD, Checkpoint

_QWEN3 = {"vocab_size": 151_936, "hidden_size": 5120, "num_key_value_heads": 8, "head_dim": 128}
_QWEN3 |= {"max_position_embeddings": 40_960, "tie_word_embeddings": False}
QWEN3_14B = _QWEN3 | {"intermediate_size": 17_408, "num_hidden_layers": 40}
QWEN3_14B |= {"num_attention_heads": 40}
QWEN3_32B = _QWEN3 | {"intermediate_size": 25_600, "num_hidden_layers": 64}
QWEN3_32B |= {"num_attention_heads": 64}


class Typed(Checkpoint):
    """Knows only each matrix's GGUF type."""

    dtype = torch.bfloat16

    def __init__(self, type_of):
        self.type_of = type_of

    def format_of(self, name):
        return FORMATS[self.type_of(name)]

    def read(self, name, rows=None, columns=None):
        raise AssertionError("sizing reads no weights")

    def unmap(self):
        pass


def llama_70b(num_layers):
    sizes = {"hidden_size": 8192, "intermediate_size": 28_672, "vocab_size": 128_256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    return llama.Config(
        **sizes, **heads, num_hidden_layers=num_layers, max_position_embeddings=131_072
    )


def type_in_q4_k_m(name):
    """llama.cpp's choice for a model of 80 layers."""
    layer = int(match[0]) if (match := re.search(r"\d+", name)) else 0
    has_more_bits = layer < 10 or layer >= 70 or (layer - 10) % 3 == 2
    if name == HEAD or (has_more_bits and name.endswith(("v_proj.weight", "down_proj.weight"))):
        return "Q6_K"
    return "Q5_K" if "v_proj" in name else "Q4_K"


def write_llama_70b_q4_k_m(path):
    return write_hollow_gguf(path, llama.FAMILY, llama_70b(80), type_in_q4_k_m)


def write_qwen3_32b_q8_0(path):
    return write_hollow_gguf(path, qwen3.FAMILY, qwen3.Config(**QWEN3_32B), lambda _: "Q8_0")


def write_config(folder, model_type, values):
    folder.mkdir()
    values = values | {"model_type": model_type, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def write_hollow_gguf(path, family, config, type_of):
    """Write a file of full length whose tensors are a hole, which takes no room on the disk."""
    architecture, num_layers = family.gguf.architecture, config.num_hidden_layers
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(num_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(128)
    writer.add_value_length(128)
    writer.add_layer_norm_rms_eps(1e-5)
    names, total = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], num_layers), 0
    for name, shape in ModelSource(family, config, Typed(type_of)).whole.shapes.items():
        type = gguf.GGMLQuantizationType[type_of(name) if len(shape) == 2 else "F32"]
        block, block_bytes = gguf.GGML_QUANT_SIZES[type]
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(names.get_name(name, [".weight"]), shape, np.float32, size, type)
        total += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)
    return path
