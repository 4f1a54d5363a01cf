"""Splits code into runs of the few kinds that the web UI colours."""

from functools import cache
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Token

# The first kind that contains a token's type counts.
_KINDS = {
    "comment": (Token.Comment,),
    "keyword": (Token.Keyword, Token.Operator.Word, Token.Name.Tag),
    "string": (Token.String, Token.Generic.Inserted),
    "number": (Token.Number, Token.Name.Constant, Token.Name.Attribute),
    "name": (Token.Name.Function, Token.Name.Class, Token.Name.Builtin, Token.Name.Decorator),
    "deleted": (Token.Generic.Deleted,),
}
_LANGUAGES = {alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases}


def highlight(code: str, language: str) -> list[tuple[str, str]]:
    """Return each run's kind, empty for plain text, and its text. The texts join to `code`."""
    if (language := language.lower()) not in _LANGUAGES:
        return [("", code)]
    tokens = _lexer(language).get_tokens(code + "\n")  # Lexers expect whole lines.
    grouped = groupby(tokens, lambda token: _kind(token[0]))
    runs = [(kind, "".join(text for _, text in run)) for kind, run in grouped]
    if "".join(text for _, text in runs) != code + "\n":  # Some lexers change or skip text.
        return [("", code)]
    kind, text = runs.pop()
    return [*runs, (kind, text[:-1])]


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False)


@cache
def _kind(token_type: tuple[str, ...]) -> str:
    found = (
        kind for kind, types in _KINDS.items() if any(token_type[: len(t)] == t for t in types)
    )
    return next(found, "")
