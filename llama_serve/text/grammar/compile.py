"""JSON schemas and grammars, checked and put in the one form that a Job carries: llguidance's.

Each function names `field` in the InputError that it raises for what cannot be enforced.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec
from llguidance import LLMatcher, regex_to_lark

from llama_serve.config.limits import MAX_GRAMMAR_CHARS, check_limit
from llama_serve.errors import InputError
from llama_serve.text.fair_share import one_per_owner
from llama_serve.text.grammar.gbnf import gbnf_to_lark
from llama_serve.text.grammar.lark import quoted
from llama_serve.text.grammar.rewrite import rewrite
from llama_serve.text.grammar.subschemas import map_schemas
from llama_serve.text.grammar.validate import CheckInterruptedError, find_problem

ANY_OBJECT = {"type": "object"}

# Free white space would let a model fill its whole reply with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# The time for one token grows with the square of this number: 50 ms of a CPU at the limit.
MAX_OPTIONAL_MEMBERS = 2000


def json_rule(schema: Mapping[str, Any], field: str) -> str:
    """The right-hand side of a Lark rule for JSON that fits `schema`."""

    def prepare(part: dict[str, Any]) -> Any:
        rewritten = rewrite(part)
        _check_width(part, field)
        return rewritten

    if (prepared := map_schemas(schema, prepare)) is False:
        raise InputError(f"{field}: it cannot be enforced: no value fits it")
    return "%json " + json.dumps({**prepared, "x-guidance": _LAYOUT})


def from_json_schema(schema: Mapping[str, Any], field: str) -> str:
    check_size(num_chars := len(msgspec.json.encode(schema)), field)  # before it is walked
    with one_per_owner(num_chars):
        rule = json_rule(schema, field)
    return from_lark(f"start: {rule}", field)


def compiles(schema: Mapping[str, Any]) -> bool:
    try:
        from_json_schema(schema, "schema")
    except CheckInterruptedError:
        raise
    except InputError:
        return False
    return True


def from_gbnf(text: str, field: str) -> str:
    check_size(len(text), field)
    try:
        with one_per_owner(len(text)):
            lark = gbnf_to_lark(text)
        return from_lark(lark, field)
    except ValueError as error:
        raise InputError(f"{field}: it is not valid GBNF: {error}") from None


def from_regex(pattern: str, field: str) -> str:
    r"""The whole reply must match. `\d` and `\w` stand for ASCII characters only."""
    check_size(len(pattern), field)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop the backslash.
        raise InputError(f"{field}: it is not a valid regular expression: it ends in a backslash")
    return from_lark(f"start: /{regex_to_lark(pattern, 'dw') or '()'}/", field)


def from_choices(choices: Sequence[str], field: str) -> str:
    """The reply is exactly one of `choices`."""
    if not choices:
        raise InputError(f"{field}: give at least one choice")
    check_size(sum(map(len, choices)) + len(choices), field)
    return from_lark(f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}", field)


def from_lark(text: str, field: str) -> str:
    """A control token is written `<[id]>`."""
    check_size(len(text), field)
    grammar = LLMatcher.grammar_from_lark(text)
    if problem := find_problem(grammar):
        if "coerce_one_of" in problem:
            problem = "the choices of a oneOf may overlap; use anyOf"
        raise InputError(f"{field}: it cannot be enforced: {problem}")
    return grammar


def check_size(num_chars: int, field: str) -> None:
    check_limit(field, num_chars, "characters to enforce", MAX_GRAMMAR_CHARS)


def _check_width(schema: dict[str, Any], field: str) -> None:
    members, listed = schema.get("properties"), schema.get("required")
    if isinstance(members, dict) and len(members) > MAX_OPTIONAL_MEMBERS:
        required = {*map(str, listed)} if isinstance(listed, list) else set()
        for is_required, run in groupby(members, required.__contains__):
            count = 0 if is_required else len([*run])
            check_limit(field, count, "optional properties in a row", MAX_OPTIONAL_MEMBERS)
