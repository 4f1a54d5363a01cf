"""Importing this spares Triton's interpreter work that changes no result.

Run as a module, it is `llama-serve` with that interpreter, which forked ranks inherit.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from triton.runtime import interpreter

from llama_serve import cli

# It checks for overflows, and ignores what it finds.
builder = interpreter.interpreter_builder
builder.options = replace(builder.options, sanitize_overflow=False)


@cache
def patch_for_good(function, patch=interpreter._patch_lang):
    """It patches all of triton.language for every call of a helper, so that others may compile."""
    patch(function)
    return SimpleNamespace(restore=lambda: None)


interpreter._patch_lang = patch_for_good

if __name__ == "__main__":
    cli.main()
