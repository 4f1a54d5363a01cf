"""CommonMark with tables, less the rules that would drop characters from code and arithmetic.

Models write `2**10`, `__init__` and `\\(x\\)` outside code spans. Where a mark could be either
Markdown or content, it is shown.
"""

import re
from unicodedata import east_asian_width

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine, table
from markdown_it.rules_inline import StateInline, emphasis, link

MAX_NESTING = 40  # markdown-it drops whatever lies deeper

_BEFORE_OPENER = "([\"'“‘—–*_~"
_AFTER_CLOSER = ".,;:!?)]\"'”’—–-…*_~"
_WEB_LINK = re.compile(r"(?<!!)\[[^\[\]]+\]\(https?://\S+\)")


def make_parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"maxNesting": MAX_NESTING})  # HTML stays text.
    parser.disable(["autolink", "entity", "image", "newline", "reference"])
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.at("escape", _escape)
    parser.inline.ruler.at("link", _link)
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    return parser


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Emphasis begins and ends only at the edge of a word, and never with two underscores."""
    start, num_earlier = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before = state.src[start - 1] if start else " "
    after = state.src[state.pos] if state.pos < state.posMax else " "
    is_name = state.src.startswith("__", start)
    may_open = _is_edge(before, _BEFORE_OPENER) and after not in "/.,;)]"
    may_close = _is_edge(after, _AFTER_CLOSER) and before not in "/(["
    for delimiter in state.delimiters[num_earlier:]:
        delimiter.open &= may_open and not is_name
        delimiter.close &= may_close and not is_name
    return True


def _is_edge(neighbour: str, punctuation: str) -> bool:
    """Wide characters count, since Chinese and Japanese have no spaces between words."""
    return neighbour.isspace() or neighbour in punctuation or east_asian_width(neighbour) in "WF"


def _escape(state: StateInline, silent: bool) -> bool:
    """A backslash disarms the mark after it, but stays, as it may belong to a path or to LaTeX."""
    pair = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if len(pair) < 2 or pair[0] != "\\" or pair[1] not in "\\*_`[~":
        return False
    if not silent:
        state.pending += pair
    state.pos += 2
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """Only a web address makes a link, so `handlers[i](event)` and images stay as written."""
    return bool(_WEB_LINK.match(state.src, state.pos)) and link(state, silent)


def _table(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """A row's last cell takes any cells beyond the header's, which markdown-it would drop."""
    num_earlier = len(state.tokens)
    if not table(state, start_line, end_line, silent):
        return False
    rows = [token for token in state.tokens[num_earlier:] if token.type == "inline"]
    num_columns = sum(token.map == rows[0].map for token in rows)
    for last in rows[num_columns - 1 :: num_columns] if rows else ():
        assert last.map
        cells = escapedSplit(getLine(state, last.map[0]).strip().removeprefix("|"))
        cells = cells if cells[-1] else cells[:-1]
        if len(cells) > num_columns:
            last.content = "|".join(cells[num_columns - 1 :]).strip()
    return True
