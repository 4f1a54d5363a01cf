"""Model folders without weights: SmolLM2's own files, and tiny vocabularies of the other kinds."""

import argparse
import base64
import io
import json
from functools import cache
from pathlib import Path

import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

# Prose and indented code that every Python has.
CORPUS = Path(argparse.__file__).read_text().splitlines()
TEXTS = [
    "The quick brown fox",
    "def f(x):\n    if x:\n\treturn  [1, 23456]\r\n\n",
    "naïve 日本語 🦙👩‍👩‍👧 \u2028 done",
    "  two spaces before, one after ",
]


@cache
def smollm_folder():
    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names]
    return Path(paths[0]).parent


def write_folder(folder, files):
    """Each file is given as bytes, text, a path to copy, or a JSON object."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        content = content.read_bytes() if isinstance(content, Path) else content
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@cache
def sentencepiece_model(*user_defined_symbols):
    """Trained with the options of Llama 2's."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        character_coverage=1.0,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=list(user_defined_symbols),
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


@cache
def sentencepiece_style_json():
    """A tokenizer.json with the pipeline of Llama 2's on Hugging Face."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    markers = ["<unk>", "<s>", "</s>"]
    reserved = markers + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=reserved, show_progress=False
    )
    trained.train_from_iterator(CORPUS, trainer)
    spec = json.loads(trained.to_str())
    spec["model"]["byte_fallback"] = True
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"][:3]]
    spec["pre_tokenizer"] = None

    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return tokenizer.to_str()


@cache
def tiktoken_ranks():
    """Every byte, then the starts of some words, of runs of blanks and of a three-byte letter."""
    words = [" the", " quick", "user", "assistant", "system", "\n\n\n", "    ", "2345", "日", "aaa"]
    strings = [bytes([byte]) for byte in range(256)]
    strings += [word.encode()[:n] for word in words for n in range(2, len(word.encode()) + 1)]
    return {string: rank for rank, string in enumerate(dict.fromkeys(strings))}


def tiktoken_model():
    lines = (b"%b %d\n" % (base64.b64encode(s), rank) for s, rank in tiktoken_ranks().items())
    return b"".join(lines)


def meta_folder(folder, tokenizer_model):
    return write_folder(
        folder, {"params.json": {"vocab_size": -1}, "tokenizer.model": tokenizer_model}
    )


def chat_prompt(prompts, messages):
    return prompts.from_rendered(prompts.render(messages), messages)
