"""Markdown as JSON. A node is a string, or an object with a `tag` and `children`."""

from collections.abc import Callable, Iterator
from typing import Any

from markdown_it.tree import SyntaxTreeNode

from llama_serve.text.markdown.syntax import MAX_NESTING, make_parser

Element = dict[str, Any]
Highlighter = Callable[[str, str], list[tuple[str, str]]]

_PARSER = make_parser()


def to_blocks(text: str, highlight: Highlighter) -> list[Element]:
    """Return the top-level elements, each with the `line` on which it begins."""
    tokens = _PARSER.parse(text)
    if any(token.level >= MAX_NESTING - 1 for token in tokens):
        return as_written(text)
    return [
        _element(block, highlight) | {"line": block.map[0] if block.map else 0}
        for block in SyntaxTreeNode(tokens).children
    ]


def as_written(text: str) -> list[Element]:
    return [{"tag": "p", "children": [text], "line": 0}]


def _element(node: SyntaxTreeNode, highlight: Highlighter) -> Element:
    if node.type in ("fence", "code_block"):
        title = node.info.strip()
        runs = highlight(node.content.removesuffix("\n"), title.partition(" ")[0])
        spans = [{"tag": "span", "kind": kind, "children": [text]} for kind, text in runs]
        return {"tag": "pre", "title": title, "children": spans}
    if node.type == "code_inline":
        return {"tag": "code", "children": [node.content]}
    element: Element = {"tag": node.tag, "children": [*_children(node, highlight)]}
    if node.type == "link":
        element["href"] = node.attrs["href"]
    elif node.type == "list_item" and node.info:
        element["number"] = int(node.info)  # as written, where Markdown would count by itself
    elif style := node.attrs.get("style"):
        element["align"] = str(style).removeprefix("text-align:")
    return element


def _children(parent: SyntaxTreeNode, highlight: Highlighter) -> Iterator[Element | str]:
    for node in parent.children:
        if node.type == "inline":
            yield from _children(node, highlight)
        elif node.type != "text":
            yield _element(node, highlight)
        elif node.content:
            yield node.content
