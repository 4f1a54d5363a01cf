"""Tiny random models of every family, and what transformers computes with them."""

from functools import lru_cache
from pathlib import Path

import torch
import transformers

from tests.support.text_folders import sentencepiece_model

ROOT = Path(__file__).parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No size is a multiple of a vector's width or of a rank count, unless it has to be.
SHAPE = {
    "vocab_size": 701,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16_384,
}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 6}),
    "code-llama": ("llama", {"rope_theta": 1e6, "attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama3.2": (
        "llama",
        {
            "tie_word_embeddings": True,
            "num_key_value_heads": 1,
            "rope_theta": 5e5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
    ),
    "mistral": ("mistral", {"sliding_window": 21, "head_dim": 80}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2.5-yarn": (
        "qwen2",
        {
            "num_key_value_heads": 3,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 4096,
            },
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "num_attention_heads": 10, "num_key_value_heads": 5}),
}


def write_tiny(name, folder):
    family, options = FAMILIES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(SHAPE | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts biases at 0 and norms at 1, which would hide mistakes with either.
    for key, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in key, std=0.15)
    model.save_pretrained(folder, max_shard_size="200KB" if family == "llama" else "1GB")
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return folder


@lru_cache(maxsize=2)
def _load(folder, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


@lru_cache(maxsize=64)
@torch.inference_mode()
def oracle_logits(folder, tokens, dtype=torch.float32, last=0):
    return _load(folder, dtype)(torch.tensor([tokens]), logits_to_keep=last).logits[0].float()


def oracle_greedy(folder, prompt, count):
    """It carries on past an end token."""
    tokens = []
    for _ in range(count):
        tokens.append(oracle_logits(folder, (*prompt, *tokens), last=1).argmax().item())
    return tokens
