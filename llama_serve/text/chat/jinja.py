"""Jinja as transformers sets it up for chat templates: a sandbox, with its filters and helpers."""

import json
from collections.abc import Generator, Iterable, Mapping
from datetime import datetime
from typing import NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llama_serve.config.limits import MAX_TEXT_CHARS
from llama_serve.errors import InputError, first_line


class JinjaTemplate:
    """Raises TemplateError if `source` does not compile."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._environment = environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= special_tokens
        environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self._template = environment.from_string(source)

    def variable_names(self) -> set[str]:
        """Return the names that the template expects its caller to set."""
        return meta.find_undeclared_variables(self._environment.parse(self._source))

    def render(self, variables: Mapping[str, object]) -> str:
        """Raises InputError if the template fails, or if its output is too long."""
        try:
            return _join(self._template.generate(variables))
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            error.__traceback__ = None  # Jinja makes a cycle of it, which would hold the request.
            reason = first_line(error)
            raise InputError(f"the model's chat template refuses the messages: {reason}") from None


def _join(pieces: Iterable[str]) -> str:
    """Join output under a size limit, since a template can repeat a variable in every turn."""
    taken, num_chars = [], 0
    for piece in pieces:
        taken.append(piece)
        if (num_chars := num_chars + len(piece)) > MAX_TEXT_CHARS:
            raise InputError(f"messages: as a prompt, they are over {MAX_TEXT_CHARS} characters")
    return "".join(taken)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Render just its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's tojson, which escapes HTML and sorts keys, unlike any training data."""
    value = [*value] if isinstance(value, Generator) else value  # as `map` and `select` give
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Indenting multiplies the size of what is nested deeply.
    return _join(encoder.iterencode(value)) if indent else encoder.encode(value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
