"""A tiny Qwen3.5 with random weights and SmolLM2's tokenizer, which loads in about a second."""

import shutil
from pathlib import Path

import torch
import transformers

from benchmarks.assets import SMALL
from llama_serve.models.qwen3_5 import FAMILY
from llama_serve.weights.locate import locate

VOCAB_SIZE = 49_152


def write(folder: Path) -> Path:
    values = FAMILY.tiny_values("qwen3_5_text") | {"vocab_size": VOCAB_SIZE, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(**values | {"initializer_range": 0.15})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in locate(SMALL).folder.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder
