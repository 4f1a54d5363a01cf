"""Patterns in settings: a model's aliases, origins and host names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(text: str, patterns: Iterable[str]) -> bool:
    """Match ignoring case. Brackets are literal, as in an IPv6 address or `sonnet[1m]`."""
    return any(fnmatchcase(text.lower(), each.lower().replace("[", "[[]")) for each in patterns)
