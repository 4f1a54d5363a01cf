"""Finds the tokenizer's file, and builds the tokenizer that it and the folder's config describe."""

import re
from pathlib import Path

from llama_serve.encoding import decode_text
from llama_serve.errors import FatalError, NoTokenizerError, first_line
from llama_serve.files.layout import (
    TOKENIZER_FILES,
    find_tokenizer,
    is_qwen4,
    list_tiktoken_patterns,
)
from llama_serve.text.tokenizers.base import Tokenizer, catching_panics
from llama_serve.text.tokenizers.config import TokenizerConfig
from llama_serve.text.tokenizers.files import (
    JsonTokenizer,
    Llama3Tokenizer,
    Qwen4Tokenizer,
    SentencePieceTokenizer,
)


def load_tokenizer(place: Path, config: TokenizerConfig, vocab_size: int) -> Tokenizer:
    """Load the file `place`, or the tokenizer in that folder, for a model of `vocab_size` ids."""
    path = _find_file(place, config.model_type)
    try:
        with catching_panics():
            tokenizer = _read_file(path, config, vocab_size)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise FatalError(f"cannot read the tokenizer {path}: {first_line(error)}") from None
    # A few markers past the model's vocabulary are common and harmless. Ordinary tokens are not.
    if vocab_size < tokenizer.size - len(tokenizer.markers):
        raise FatalError(
            f"the tokenizer {path} is another model's: it has {tokenizer.size} tokens, "
            f"and this model has {vocab_size}"
        )
    if config.add_bos_token is not None:
        bos_id = tokenizer.markers.get(config.special_tokens.get("bos_token", ""), tokenizer.bos_id)
        tokenizer.bos_id = bos_id if config.add_bos_token else None
    return tokenizer


def _find_file(place: Path, model_type: str | None) -> Path:
    if path := place if place.is_file() else find_tokenizer(place, model_type):
        return path
    names = " or ".join((*TOKENIZER_FILES, *list_tiktoken_patterns(model_type)))
    raise NoTokenizerError(f"no {names} at {place}", "one")


def _read_file(path: Path, config: TokenizerConfig, vocab_size: int) -> Tokenizer:
    data = path.read_bytes()
    start = decode_text(data[:256], "replace")  # sentencepiece's file is not text.
    if start.startswith("{") or path.suffix == ".json":
        # A file from another folder may number its tokens differently, so it is taken as it is.
        listed = sorted(config.added_tokens.items()) if path.parent == config.folder else []
        return JsonTokenizer(decode_text(data), [t for id_, t in listed if id_ < vocab_size])
    is_tiktoken = re.match(r"[\w+/=]+ 0\r?\n", start)
    if is_qwen4(config.model_type) and (is_tiktoken or "tiktoken" in path.name):
        return Qwen4Tokenizer(decode_text(data), config.added_tokens)
    if is_tiktoken:
        return Llama3Tokenizer(decode_text(data))
    return SentencePieceTokenizer(data, config.added_tokens, config.legacy)
