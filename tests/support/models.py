"""Tiny random models of every family in the registry, and what transformers computes with them."""

import copy
from functools import lru_cache
from pathlib import Path

import torch
import transformers

from llama_serve.models.registry import FAMILIES, WRAPPERS
from tests.support.shapes import VARIANTS
from tests.support.text_folders import sentencepiece_model

ROOT = Path(__file__).parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each wrapper's model type, and the variant that it is tested around.
WRAPPED = {wrapper: next(iter(f.tiny)) for f in FAMILIES for wrapper in f.wrappers}
_TINY_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_TINY_TOWER |= {"num_hidden_layers": 1, "head_dim": 16}


class Folders(dict):
    """The folder of each variant or wrapper, by name. A model is written when first asked for."""

    def __init__(self, root):
        super().__init__()
        self.root = root

    def __missing__(self, name):
        self[name] = write_tiny(name, self.root / name)
        return self[name]


def make_config(name, **changes):
    """transformers' config of a variant, or of a wrapper with a tiny vision tower."""
    if name not in WRAPPED:
        values = copy.deepcopy(VARIANTS[name].tiny_values(name) | changes)
        # Some classes' default ids lie beyond a tiny vocabulary.
        ids = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
        return transformers.AutoConfig.for_model(**ids | values)
    text = make_config(WRAPPED[name], **changes)
    tower = transformers.AutoConfig.for_model(name).vision_config.to_dict()
    tower |= {key: size for key, size in _TINY_TOWER.items() if key in tower}
    return transformers.AutoConfig.for_model(name, text_config=text.to_dict(), vision_config=tower)


def make_model(config):
    """Every parameter and stored buffer is random: biases of 0 and norms of 1 hide mistakes."""
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(mean="norm" in key, std=0.15)
    return model.eval()


def write_tiny(name, folder, **changes):
    config = make_config(name, **changes)
    shard_size = "200KB" if config.model_type == "llama" else "1GB"
    make_model(config).save_pretrained(folder, max_shard_size=shard_size)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return folder


def _auto_class(config):
    if config.model_type in WRAPPERS:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@lru_cache(maxsize=2)
def _load(folder, dtype):
    config = transformers.AutoConfig.from_pretrained(folder)
    # transformers' grouped matmul takes no ragged sizes.
    options = {"dtype": dtype, "experts_implementation": "eager"}
    return _auto_class(config).from_pretrained(folder, **options).eval()


@lru_cache(maxsize=64)
@torch.inference_mode()
def oracle_logits(folder, tokens, dtype=torch.float32, last=0):
    return _load(folder, dtype)(torch.tensor([tokens]), logits_to_keep=last).logits[0].float()


def oracle_reply(folder, prompt, count):
    """The greedy tokens, past any end token, and the logits of each: [count, vocabulary].

    Each token gets a pass of its own, since LongRoPE's frequencies depend on a sequence's length.
    """
    tokens, logits = [], []
    for _ in range(count):
        logits.append(oracle_logits(folder, (*prompt, *tokens), last=1))
        tokens.append(logits[-1].argmax().item())
    return tokens, torch.cat(logits)


def oracle_greedy(folder, prompt, count):
    return oracle_reply(folder, prompt, count)[0]
