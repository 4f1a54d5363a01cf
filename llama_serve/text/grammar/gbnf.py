"""Translates llama.cpp's GBNF into llguidance's Lark, which has nearly the same syntax.

llguidance's own converter mangles \\u escapes and some rule names. It also leaves the root a
sequence of greedy lexemes, so that `text "."` never ends if `text` can hold a full stop.
"""

import json
import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

_WORD = re.compile(
    r"""\s+ | \#[^\r\n]*
    | (?P<head>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<marker><[^<>\s]+>)
    | (?P<sign>[()|*+?.] | \{\s*\d+\s*(?:,\s*+\d*\s*)?\})""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}

_Word = tuple[str, str]  # a group of _WORD, and its text


def gbnf_to_lark(source: str) -> str:
    """Raises ValueError, saying what is wrong."""
    rules = _read_rules(source)
    uses = {rule: {text for kind, text in body if kind == "name"} for rule, body in rules.items()}
    if undefined := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"the rule {min(undefined)[:80]!r} is not defined")
    # A rule that reaches no recursion is regular. As a lexeme (upper case) it is matched exactly
    # and fast, so a grammar without recursion becomes a single one.
    for rule, body in rules.items():
        if any(kind == "marker" for kind, _ in body):
            uses[rule].add(rule)  # A control token cannot be part of a lexeme.
    names = {rule: f"r{index}" for index, rule in enumerate(rules)}
    order = TopologicalSorter(uses)
    with suppress(CycleError):
        order.prepare()
    while ready := order.get_ready():
        names |= {rule: names[rule].upper() for rule in ready}
        order.done(*ready)
    lines = (f"{names[rule]}: {_write(body, names)}" for rule, body in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(source: str) -> dict[str, list[_Word]]:
    rules: dict[str, list[_Word]] = {}
    body, position = None, 0
    while position < len(source):
        word = _WORD.match(source, position)
        if word and word.lastgroup == "head":
            body = rules[word["head"]] = []
        elif word and word.lastgroup and body is not None:
            body.append((word.lastgroup, word[word.lastgroup]))
        elif not word or word.lastgroup:
            raise ValueError(f"unexpected {source[position : position + 20]!r}")
        position = word.end()
    return rules


def _write(body: list[_Word], names: dict[str, str]) -> str:
    words = ["("]
    for kind, text in [*body, ("sign", ")")]:
        if kind == "name":
            text = names[text]
        elif kind == "literal":
            text = json.dumps("".join(map(_unescape, _CHARACTER.findall(text))), ensure_ascii=False)
        elif kind == "set":
            text = _write_set(text)
        elif text == ".":
            text = "/(?s:.)/"
        elif text in ("|", ")") and words[-1] in ("|", "("):
            words.append('""')  # Lark has no empty alternative.
        words.append(text)
    return " ".join(words)


def _write_set(text: str) -> str:
    negation = "^" * text.startswith("^")
    characters, members = _CHARACTER.findall(text[len(negation) :])[::-1], []
    while characters:
        first = last = characters.pop()
        if len(characters) > 1 and characters[-1] == "-":
            _, last = characters.pop(), characters.pop()
        members.append("-".join(f"\\x{{{ord(_unescape(end)):x}}}" for end in (first, last)))
    return f"/[{negation}{''.join(members)}]/"


def _unescape(character: str) -> str:
    if len(character) <= 2:
        return _ESCAPES.get(character, character[-1])
    code = int(character[2:], 16)
    if code > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise ValueError(f"{character} is no character")
    return chr(code)
