"""Tiny random GGUF files of every family, each beside the same weights for transformers."""

import itertools

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from llama_serve.weights.locate import open_checkpoint
from llama_serve.weights.quantize_on_load import CHOICES, QuantizingCheckpoint
from tests.support import models
from tests.support.text_folders import sentencepiece_model

Type = gguf.GGMLQuantizationType
KEPT = ("Q8_0", "Q4_K", "Q6_K", "Q4_0", "Q5_K", "Q5_0")
MIXED = (*KEPT, "F16", "Q4_1", "BF16")

# K-quants need multiples of 256, which two and three ranks then cut.
SHAPE = {"vocab_size": 700, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 8}
# llama.cpp has no windows for these families. Three ranks cut groups among Mistral's heads of 80.
CHANGES = {
    "llama2": {"num_key_value_heads": 8},
    "mistral": {"sliding_window": None, "num_key_value_heads": 8},
    "qwen2": {"use_sliding_window": False},
    "qwen2.5-yarn": {"num_key_value_heads": 4},
    "qwen3": {"head_dim": 64, "num_key_value_heads": 4},
}
# The gguf package cannot make K-quants, so theirs are random bytes under these scales, at this
# offset. They have few digits, so that folding them into fp16 is exact.
K_SCALES = {
    "Q4_K": (0, [2**-12, 7.5 * 2**-12]),
    "Q5_K": (0, [2**-13, 15.5 * 2**-13]),
    "Q6_K": (208, [2**-14]),
}


def write_tiny(name, folder, types=MIXED, edit=None, **writer_options):
    """Writes model.gguf, and the dequantized weights to dense/. Returns the (first) GGUF file.

    The matrices take turns at `types`. `edit(writer)` may change what is about to be written.
    """
    family, options = models.FAMILIES[name]
    values = models.SHAPE | options | SHAPE | CHANGES.get(name, {})
    config = transformers.AutoConfig.for_model(family, **values)
    model = transformers.AutoModelForCausalLM.from_config(config)
    folder.mkdir(exist_ok=True)
    architecture = "llama" if family == "mistral" else family
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **writer_options)
    head_dim = model.model.layers[0].self_attn.head_dim
    _add_config(writer, config, head_dim)
    _add_vocabulary(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    random, turns = np.random.default_rng(0), itertools.cycle(types)
    for key, parameter in model.named_parameters():
        weights = random.normal("norm" in key, 0.06, parameter.shape).astype(np.float32)
        type = Type[next(turns)] if weights.ndim == 2 else Type.F32
        if weights.shape[-1] % gguf.GGML_QUANT_SIZES[type][0]:
            type = Type.Q5_0
        data = _encode(weights, type, random)
        parameter.data = torch.from_numpy(gguf.dequantize(data, type))
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            data = data[np.arange(len(data)).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()]
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=type)
    model.save_pretrained(folder / "dense")
    (folder / "dense" / "tokenizer.model").write_bytes(sentencepiece_model())

    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf"))


def _encode(weights, type, random):
    if type.name not in K_SCALES:
        return gguf.quantize(weights, type)
    blocks = random.integers(0, 256, (weights.size // 256, gguf.GGML_QUANT_SIZES[type][1]), "u1")
    start, scales = K_SCALES[type.name]
    blocks[:, start : start + 2 * len(scales)] = np.array(scales, "f2").view("u1")
    return blocks.reshape(len(weights), -1)


def _add_config(writer, config, head_dim):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if head_dim * config.num_attention_heads != config.hidden_size:
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)

    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        divisors = plain / LlamaRotaryEmbedding(config).inv_freq
        writer.add_tensor("rope_freqs.weight", divisors.numpy())
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_vocabulary(writer):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    ids, kinds = range(len(pieces)), gguf.TokenType
    tests = {kinds.UNKNOWN: pieces.is_unknown, kinds.CONTROL: pieces.is_control}
    tests |= {kinds.BYTE: pieces.is_byte, kinds.NORMAL: lambda _: True}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(i) for i in ids])
    writer.add_token_scores([pieces.get_score(i) for i in ids])
    writer.add_token_types([next(kind for kind in tests if tests[kind](i)) for i in ids])
    writer.add_bos_token_id(pieces.bos_id())
    writer.add_eos_token_id(pieces.eos_id())


def open_quantized(path, choice):
    checkpoint = open_checkpoint(path)
    return QuantizingCheckpoint(checkpoint, CHOICES[choice]) if choice else checkpoint
