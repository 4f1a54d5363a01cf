"""Awkward texts, numbers, schemas and grammars, and small changes to valid JSON and bytes."""

import json
import math
from itertools import pairwise

from hypothesis import strategies as st

from llama_serve.text.chat import foreign_formats, infill_formats
from llama_serve.text.tokenizers.base import SHIELD
from llama_serve.text.tools.registry import SYNTAXES


def texts_of(fragments, max_size=12):
    """Whole fragments, halves of them, and any character."""
    whole = sorted(set(filter(None, fragments)))
    halves = [half for text in whole for half in (text[: len(text) // 2], text[len(text) // 2 :])]
    return st.lists(
        st.sampled_from(whole * 4 + halves) | st.text(max_size=1), max_size=max_size
    ).map("".join)


ODD = ["a", "word", " ", "\n", "\n\n", "\r\n", "\x00", "\u2028", "é🦙", '"', "\\", "{{", SHIELD]
MARKERS = ["<s>", "</s>", "<step>", "▁<PRE>", "<|im_end|>", "<|eot_id|>", "<|endoftext|>", "```"]
BOUNDARIES = [
    [text for openers in row._boundaries.values() for text in openers]
    for row in foreign_formats.FORMATS
]
GAPS = [
    [row.opener, row.divider, row.closer, row.bos, row.repository, row.separator, row.preamble]
    for row in infill_formats.FORMATS
]
texts = texts_of(ODD + MARKERS, max_size=6)
prompts = st.one_of([texts_of(own * 3 + ODD + MARKERS) for own in BOUNDARIES + GAPS])

_JSON = ["{", "}", "[", "]", ",", ":", "null", "12", "NaN", "1e999", '"\\ud800"', '\\"', "{}"]
_MEMBERS = ['"name": "save"', '"arguments": ', '"parameters": ', '"id": "1"', '{"text": "a"}']
_XML = ["<function=", "</function>", "<parameter=", "</parameter>", "save>", "text>", "count>"]


def replies_in(syntax):
    """What a model might write that had half learnt this way to call the tool `save`."""
    head = syntax.start + "save" + syntax.middle
    own = [head, head, syntax.start, syntax.middle, syntax.between, syntax.end, *syntax.tags]
    body = (
        [*_XML, "<parameter=text>\n", "<parameter=count>\n"]
        if syntax.has_untyped_values
        else _MEMBERS
    )
    rest = texts_of([*own, *body, *_JSON, "<think>", "</think>", *ODD], max_size=20)
    return st.builds(str.__add__, st.sampled_from(["", head, head + body[-1]]), rest)


replies = st.one_of([replies_in(syntax) for syntax in SYNTAXES])

_EDGES = [
    sign * 2**bits + near for bits in (31, 32, 63, 64) for sign in (1, -1) for near in (0, -1)
]
numbers = st.integers(-3, 130) | st.sampled_from(
    [*_EDGES, 10**400, 0.5, 1.0, -0.0, 1e-45, 1e39, 1e308, math.nan, math.inf, -math.inf]
)
json_values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)

_NAMES = st.sampled_from(["text", "count", "", "a>b", "$ref"])
_TYPES = st.sampled_from(["string", "integer", "number", "null", "array", "object", "str"])
_BOUNDS = "minimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems minProperties"


def _schemas(inner):
    keywords = {
        "type": _TYPES | st.lists(_TYPES, max_size=3),
        "$ref": st.sampled_from(["#", "#/$defs/text", "#/properties/text", "#/anyOf/0", "", "x"]),
        "required": st.lists(_NAMES, max_size=2),
        "enum": st.lists(json_values, max_size=3),
        "const": json_values,
        "format": st.sampled_from(["date", "path"]),
        "pattern": texts_of(["a", ".", "*", "(", ")", "{99}", "^", "$", "\\1", "[^", "]", "|"]),
        **dict.fromkeys(_BOUNDS.split(), numbers),
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), st.lists(inner, max_size=3)),
        **dict.fromkeys(("properties", "$defs"), st.dictionaries(_NAMES, inner, max_size=3)),
    }
    entries = [st.tuples(st.just(name), values) for name, values in keywords.items()]
    junk = st.tuples(st.sampled_from(list(keywords)), json_values)
    return st.lists(st.one_of(*entries, junk), max_size=3).map(dict)


_members = st.recursive(st.booleans() | st.just({"type": "string"}), _schemas, max_leaves=4)
schemas = st.builds(
    lambda members, more: {"properties": members} | more,
    st.dictionaries(_NAMES, _members, max_size=2),
    _schemas(_members),
)

_GBNF = ["root", "item", " ", "\nitem ::= ", '"a"', '"\\x41"', '"\\U00110000"', "[a-z]", "[^\\]]"]
_GBNF += ["[]", ".", "(", ")", "|", "*", "+", "?", "{2}", "{3,1}", "{0,}", "{99999999999}", "# a\n"]
grammars = texts_of([*_GBNF, "<[1]>", "<|im_end|>"]).map("root ::= ".__add__)


@st.composite
def pieces_of(draw, whole):
    """A text or bytes, cut anywhere."""
    cuts = sorted(draw(st.lists(st.integers(0, len(whole)), max_size=8)))
    return [whole[start:stop] for start, stop in pairwise([0, *cuts, len(whole)])]


@st.composite
def damaged(draw, data, fillings=st.binary(max_size=2)):  # noqa: B008
    """`data`, with a few stretches overwritten, cut out or put in."""
    for _ in range(draw(st.integers(1, 3))):
        at, filling = draw(st.sampled_from(range(len(data) + 1))), draw(fillings)
        num_lost = draw(st.sampled_from([len(filling)] * 4 + [0, 1, len(data)]))
        data = data[:at] + filling + data[at + num_lost :]
    return data


def places(value):
    """Each list or object inside a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def mutants(draw, original, grafts, strings=texts):
    """A few changes, most of which keep a value's type, so that the rest is still reached.

    `grafts` draws a key and a value that are valid somewhere else.
    """
    body = _copy(original)
    for _ in range(draw(st.integers(1, 3))):
        change = draw(st.sampled_from(["alike"] * 4 + ["graft"] * 3 + ["any", "drop", "repeat"]))
        spots = list(places(body))
        if change == "graft" or not spots:
            key, value = draw(grafts)
            body[key] = _copy(value)
            continue
        holder, key = spots[draw(st.sampled_from(range(len(spots))))]
        value = holder[key]
        if change == "drop":
            del holder[key]
        elif change == "repeat":
            holder[key] = _copy(value * 2 if isinstance(value, list | str) else [value])
        else:
            alike = {str: strings, int: numbers, float: numbers, bool: st.booleans()}
            chosen = alike.get(type(value)) if change == "alike" else None
            holder[key] = draw(json_values if chosen is None else chosen)
    return body


def _copy(value):
    return json.loads(json.dumps(value))
