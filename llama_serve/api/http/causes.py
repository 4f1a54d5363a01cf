"""Makes an error's message fit for the log, which must hold nothing that a client wrote.

Messages quote requests in many ways, and so do the libraries that they pass on, so no list of what
to remove could be complete. Instead, only text that the server's own source spells is kept:

- the string literals of the functions that made or raised the error, and their modules' constants;
- the names of request fields, where the message starts with a field;
- msgspec's words for a missing field or a bad value.

All else becomes "...", as in `tool_choice: no tool is named ...`.
"""

import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

import msgspec

HIDDEN = "..."
MAX_MESSAGE_LENGTH = 1024
MAX_STACK_FRAMES = 4  # ApiError's constructor, a subclass's, the function that calls it, its caller

_PATH = r"[\w.]+(?:\[(?:\d{1,6}|\.\.\.)\](?:\.[\w.]+)?)*"
_LEADING_FIELDS = re.compile(rf"{_PATH}(?:, {_PATH})*(?=: )", re.ASCII)
_NAME = re.compile(r"(?<![\w\[])\w+")
_MISSING_FIELD = re.compile(r"Object missing required field `([\w.]+)`")
_TYPE = "(?:null|bool|int|float|str|array|object)"
_BAD_VALUE = re.compile(
    "Invalid (?:enum )?value|"
    rf"Expected `{_TYPE}(?: \| {_TYPE})*`(?:, got `{_TYPE}`| [<>]=? [-\d.]+)?"
)


class Source(NamedTuple):
    """A function of this package. Unlike a frame, it keeps no request alive."""

    code: CodeType
    module: str


def sources_on_stack() -> list[Source]:
    """The caller and the functions nearest to it."""
    # A frame in one of its own variables is a cycle, which keeps every caller's variables alive.
    return _sources(islice(traceback.walk_stack(sys._getframe(1)), MAX_STACK_FRAMES))


def redact(error: BaseException, written_by: Iterable[Source] = ()) -> str:
    """The error's message, less all that neither its traceback nor `written_by` spells."""
    sources = {*written_by, *_sources(traceback.walk_tb(error.__traceback__))}
    if error.__context__:  # A message may be another error's, with a field put before it.
        sources.update(_sources(traceback.walk_tb(error.__context__.__traceback__)))
    literals = {text for source in sources for text in _literals(source)}
    message = str(error)[:MAX_MESSAGE_LENGTH]
    is_kept = [False] * len(message)
    for start, stop in _safe_spans(message, literals):
        is_kept[start:stop] = [True] * (stop - start)
    masked = "".join(c if kept else "\0" for c, kept in zip(message, is_kept, strict=True))
    return re.sub("\0+", HIDDEN, masked)


def _safe_spans(message: str, literals: Collection[str]) -> Iterator[tuple[int, int]]:
    for literal in literals:
        # Only phrases: a single word could be a part of one of the client's.
        if " " in literal and len(literal) > 2 and (start := message.find(literal)) >= 0:
            yield start, start + len(literal)
    problem_at = 0
    if fields := _LEADING_FIELDS.match(message):
        problem_at = fields.end() + len(": ")
        if all(_is_field(name, literals) for name in _NAME.findall(fields[0])):
            yield 0, problem_at
    if (missing := _MISSING_FIELD.match(message, problem_at)) and missing[1] in _field_names():
        yield missing.span()
    if bad := _BAD_VALUE.match(message, problem_at):
        yield bad.span()


def _is_field(name: str, literals: Collection[str]) -> bool:
    """A field that is only ever refused is in no struct, but the code that refuses it spells it."""
    words = (word for literal in literals for word in re.split(r"[\s.]", literal))
    return name in _field_names() or name in words


def _sources(frames: Iterable[tuple[FrameType, int]]) -> list[Source]:
    found = (Source(frame.f_code, frame.f_globals.get("__name__", "")) for frame, _ in frames)
    return [source for source in found if source.module.startswith("llama_serve.")]


@cache
def _literals(source: Source) -> frozenset[str]:
    """The strings in a function, with f-strings' fixed parts, and in its module's CONSTANTS."""
    code, variables = source.code, vars(sys.modules[source.module])
    constants = [value for name, value in variables.copy().items() if name.isupper()]
    return frozenset(_strings([*code.co_consts, *constants]))


def _strings(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping):
            yield from _strings([*value.items()])
        elif isinstance(value, tuple | frozenset):
            yield from _strings(value)


@cache
def _field_names() -> frozenset[str]:
    """The fields of every struct. The dialects have declared theirs before any request comes."""
    names, structs = set(), [msgspec.Struct]
    while structs:
        struct = structs.pop()
        structs += struct.__subclasses__()
        for field in getattr(struct, "__struct_encode_fields__", ()):
            names.update(field.split("."))
    return frozenset(names)
