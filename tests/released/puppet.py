"""A real Llama checkpoint whose weights are set by hand, so that it says what a test needs.

Its layers compute nothing, so each token depends only on the one before it. The last character of
a prompt thus chooses the reply. That gets thoughts, tool calls and failures out of a whole server
without reaching into it.
"""

import json
from itertools import pairwise

import tokenizers
import torch
from safetensors.torch import save_file

END = "<|endoftext|>"
MARKERS = [END, "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TEMPLATE = "{% for m in messages %}{{ '\\n' + m.role + ': ' + m.content }}{% endfor %}"
WIDTH = 64

# Prompts, by what the model does with them. It answers any other with "Hello there".
THINK, CALL, FAIL, ENDLESS = "Think?", "Call!", "Fail#", "~" * 16

# Each string is one token, and is followed by the next in its row. None is any other token.
CHAINS = [
    [None, "Hello", " there", END],
    ["?", "<think>", "Let me see.", "</think>", "Hello"],
    ["!", "<tool_call>", '\n{"name": "save", "arguments": ', '{"input": ', '"a"}}\n'],
    ['"a"}}\n', "</tool_call>", END],
    ["#", "So", " far"],  # The logits after " far" overflow, which fails the request.
    ["~", "~"],
]


def write(folder):
    folder.mkdir(parents=True)
    following = dict(pair for chain in CHAINS for pair in pairwise(chain))
    texts = [text for text in dict.fromkeys([*following, *following.values()]) if text]
    tokenizer, ids = _tokenizer(texts)
    tokenizer.save(str(folder / "tokenizer.json"))

    # Each token of CHAINS has a dimension of its own, and all other tokens share dimension 0.
    dimensions = {None: 0} | {text: place for place, text in enumerate(texts, start=1)}
    embedding, head = torch.zeros(2, tokenizer.get_vocab_size(), WIDTH)
    embedding[:, 0] = 1
    for text in texts:
        embedding[ids[text]] = torch.eye(WIDTH)[dimensions[text]]
    for text, successor in following.items():
        head[ids[successor], dimensions[text]] = 2
    head[:, dimensions[" far"]] = torch.finfo(torch.float32).max

    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": torch.ones(WIDTH)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}"] = torch.ones(WIDTH)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj"] = torch.zeros(WIDTH, WIDTH)
    weights = {f"{name}.weight": weight.clone() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(head),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-6,
        "eos_token_id": ids[END],
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    text_config = {"eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(text_config))
    return folder


def _tokenizer(texts):
    """A tokenizer that reads prompts byte by byte and has a token for each text; and their ids."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = {text: byte_level.pre_tokenize_str(text)[0][0] for text in texts}
    pieces = dict.fromkeys([*sorted(byte_level.alphabet()), *spelled.values()])
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    return tokenizer, {text: vocabulary[piece] for text, piece in spelled.items()}
