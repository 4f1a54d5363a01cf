"""A cache for functions of a tokenizer, which does not keep an unloaded model's in memory."""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

from llama_serve.text.tokenizers.base import Tokenizer

_Function = TypeVar("_Function", bound=Callable[..., Any])


def cached_per_tokenizer(max_entries: int) -> Callable[[_Function], _Function]:
    """As `lru_cache`, for a function whose first argument is a tokenizer."""

    def decorate(function: _Function) -> _Function:
        caches: weakref.WeakKeyDictionary[Tokenizer, Callable[..., Any]]
        caches = weakref.WeakKeyDictionary()

        def cached(tokenizer: Tokenizer, *arguments: object) -> object:
            if tokenizer not in caches:
                find = weakref.ref(tokenizer)
                caches[tokenizer] = lru_cache(max_entries)(lambda *rest: function(find(), *rest))
            return caches[tokenizer](*arguments)

        return cast(_Function, cached)

    return decorate
