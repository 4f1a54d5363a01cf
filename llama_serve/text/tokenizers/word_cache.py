"""Switches off the tokenizers library's cache of words, for a model that may load many times.

Since version 0.23, a BPE model caches up to 10,000 words in each thread that uses it, and frees
them only when that thread ends (BPE_LOCAL_CACHE in its models/bpe/model.rs). Request threads never
end, so every load would leave megabytes behind. Without the cache, encoding takes a third longer.
"""

import tokenizers


def drop_word_cache(tokenizer: tokenizers.Tokenizer) -> None:
    if isinstance(model := tokenizer.model, tokenizers.models.BPE):
        model._resize_cache(0)  # The library has no other switch for a model that is built.
