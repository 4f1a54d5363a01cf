"""JSON schemas and grammars, checked and put in the one form that a Job carries: llguidance's.

Each function names `field` in the InputError that it raises for what cannot be enforced.
"""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from llama_serve.errors import InputError, first_line

ANY_OBJECT = {"type": "object"}
# Free white space would let a model fill its whole reply with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right-hand side of a Lark rule for JSON that fits `schema`."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def from_json_schema(schema: Mapping[str, Any], field: str) -> str:
    return from_lark(f"start: {json_rule(schema)}", field)


def from_gbnf(text: str, field: str) -> str:
    try:
        lark = gbnf_to_lark(text)
    except Exception as error:  # the converter raises nothing narrower
        raise InputError(f"{field}: it is not valid GBNF: {first_line(error)}") from None
    return from_lark(lark, field)


def from_lark(text: str, field: str) -> str:
    """A control token is written `<[id]>`."""
    grammar = LLMatcher.grammar_from_lark(text)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise InputError(f"{field}: it cannot be enforced: {messages[0].splitlines()[0][:300]}")
    return grammar
