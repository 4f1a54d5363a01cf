"""A random model as a folder in Hugging Face's layout, with a token for each byte."""

import json
from pathlib import Path

import msgspec
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from llama_serve.check.model import choose_config
from llama_serve.check.rig import Target
from llama_serve.layers.source import ModelSource
from llama_serve.models import qwen3

MARKERS = "<|im_start|>", "<|im_end|>"
VOCAB_SIZE = 256 + len(MARKERS)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def served_model(target: Target, num_ranks: int) -> ModelSource:
    config = msgspec.structs.replace(choose_config(target, num_ranks), vocab_size=VOCAB_SIZE)
    return ModelSource.random(qwen3.FAMILY, config, target.dtype)


def write_folder(folder: Path, source: ModelSource) -> None:
    tensors = {}
    for name in source.whole.shapes:
        weights = source.checkpoint.read(name)
        assert isinstance(weights, Tensor)
        tensors[name] = weights
    save_file(tensors, folder / "model.safetensors")

    config = {k: v for k, v in msgspec.to_builtins(source.config).items() if v is not None}
    config |= {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"eos_token": MARKERS[1], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(MARKERS))
    tokenizer.save(str(folder / "tokenizer.json"))
