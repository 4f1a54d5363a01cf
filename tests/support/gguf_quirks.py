"""What llama.cpp's converter does for single architectures, beyond their GgufMapping's keys."""

import numpy as np

from llama_serve.layers.config import FULL, SLIDING


def split_tensor(key, tensor, config):
    """Yield views of one of transformers' tensors, as the converter divides and names it."""
    stem, _, last = key.rpartition(".")
    if last.removesuffix("_bias") in ("gate_up_proj", "down_proj"):  # a stack of experts
        suffix, is_gpt_oss = "bias" if "_bias" in last else "weight", config.model_type == "gpt_oss"
        tensor = tensor.mT if is_gpt_oss and suffix == "weight" else tensor
        if last.startswith("down"):
            yield f"{stem}.down_proj.{suffix}", tensor
            return
        gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if is_gpt_oss else tensor.chunk(2, dim=1)
        yield f"{stem}.gate_proj.{suffix}", gate
        yield f"{stem}.up_proj.{suffix}", up
    elif "kv_b_proj" in key:
        heads = tensor.unflatten(0, (config.num_attention_heads, -1))
        yield key.replace("kv_b", "k_b"), heads[:, : config.qk_nope_head_dim].mT
        yield key.replace("kv_b", "v_b"), heads[:, config.qk_nope_head_dim :]
    else:
        yield key, tensor


def _latent(writer, config, _rotary):
    writer.add_head_count_kv(1)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)


def _gemma3(writer, config, _rotary):
    writer.add_rope_freq_base_swa(config.rope_parameters[SLIDING]["rope_theta"])


def _gemma4(writer, config, rotary):
    _gemma3(writer, config, rotary)
    layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
    _add_pattern(writer, config)
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_key_length(layers[-1].head_dim)
    writer.add_key_length_swa(layers[0].head_dim)
    if config.use_double_wide_mlp:
        wide = [mode == "reuse" for mode in config.kv_sharing_modes]
        writer.add_feed_forward_length([config.intermediate_size * (1 + each) for each in wide])
    is_still = getattr(rotary, f"{FULL}_inv_freq").numpy() == 0
    writer.add_tensor("rope_freqs.weight", np.where(is_still, 1e30, 1).astype(np.float32))


def _muse_glimmer(writer, config, _rotary):
    _add_pattern(writer, config)
    for layer in range(config.num_hidden_layers):
        for part, value in {"q": config.qk_scale_factor, "k": 1}.items():
            weights = np.full(config.head_dim, value, np.float32)
            writer.add_tensor(f"blk.{layer}.attn_{part}_norm.weight", weights)


def _add_pattern(writer, config):
    writer.add_sliding_window_pattern([kind == SLIDING for kind in config.layer_types])


# Each is called last, with the writer, the text config and the rotary embedding's module.
FINISHERS = {"deepseek2": _latent, "gemma3": _gemma3, "gemma4": _gemma4}
FINISHERS["muse-glimmer"] = _muse_glimmer
