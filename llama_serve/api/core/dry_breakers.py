"""The DRY sampler's sequence breakers: from a request's strings to a model's tokens."""

import re
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from llama_serve.api.core.per_tokenizer import cached_per_tokenizer
from llama_serve.config.limits import Names
from llama_serve.errors import InputError
from llama_serve.ipc.messages import DryBreakers
from llama_serve.text.tokenizers.base import Tokenizer

Breakers = Names | Annotated[str, Meta(max_length=65_536)]  # SillyTavern sends a list's JSON text.


def read_breakers(given: Breakers) -> tuple[str, ...]:
    try:
        texts = msgspec.json.decode(given, type=Names) if isinstance(given, str) else given
    except msgspec.DecodeError as error:
        raise InputError(f"dry_sequence_breakers: it must be a list of strings: {error}") from None
    return tuple(dict.fromkeys(filter(None, texts)))


@cached_per_tokenizer(32)  # It reads the whole vocabulary, and a client repeats its list.
def find_breakers(tokenizer: Tokenizer, vocab_size: int, texts: tuple[str, ...]) -> DryBreakers:
    pattern = re.compile(b"|".join(re.escape(text.encode()) for text in texts) or b"(?!)")
    holds_one = [bool(pattern.search(tokenizer.piece(token))) for token in range(vocab_size)]
    # In the middle of a text, a word's first token takes the space before it.
    spellings = (tokenizer.encode_fragment(lead + text) for text in texts for lead in ("", " "))
    sequences = [tokens for tokens in spellings if len(tokens) > 1]
    return DryBreakers(np.packbits(holds_one, bitorder="little").tobytes(), sequences)
