"""Chat templates: renders a conversation in Jinja2's sandbox, with the dialect of transformers."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from importlib.resources import files
from itertools import groupby
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llama_serve.errors import InputError, first_line

_PLACEHOLDER = "\ufdd2"  # stands in for the open turn, which the template must not touch


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # the call that a tool message answers
    reasoning: str = ""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False


def open_turn(messages: Sequence[Message]) -> str:
    """The start of the reply, if the caller has written one as a final assistant message."""
    return messages[-1].content if messages[-1].role == "assistant" else ""


def builtin_template(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], stops: Sequence[str] = ()
    ) -> None:
        """`stops` end a turn in a format that has no control token for it."""
        self.source = source
        self.stops = tuple(stops)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self._template = environment.from_string(source, {**special_tokens, **helpers})

    def render(self, messages: Sequence[Message], quote: Callable[[str], str]) -> str:
        """The text that the reply continues. A final assistant message stays open, unaltered."""
        messages = [replace(turn, content=quote(turn.content)) for turn in messages]
        history = messages[:-1] if messages[-1].role == "assistant" else messages
        try:
            opening = self._render(history, add_generation_prompt=True)
        except InputError:  # Many templates insist that roles alternate, and clients do not.
            history = _join_neighbours(history)
            opening = self._render(history, add_generation_prompt=True)
        if not (prefill := open_turn(messages)):
            return opening
        # A written turn may start with a space that the generation prompt lacks, as after [/INST].
        # That is kept, unless the prefill brings its own. Other differences are not: templates
        # move the system text, or add an empty thought, when they take the turn for finished.
        closed = self._render([*history, Message("assistant", _PLACEHOLDER)])
        head, found, _ = closed.rpartition(_PLACEHOLDER)
        gap = head.removeprefix(opening)
        needs_gap = found and gap.isspace() and not prefill.startswith(gap)
        return opening + gap + prefill if needs_gap else opening + prefill

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=[{"role": turn.role, "content": turn.content} for turn in messages],
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = first_line(error)
            raise InputError(f"the model's chat template refuses the messages: {reason}") from None


def _join_neighbours(messages: Sequence[Message]) -> list[Message]:
    runs = groupby(messages, key=lambda message: message.role)
    return [Message(role, "\n\n".join(message.content for message in run)) for role, run in runs]


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here only its body counts."""

    tags = {"generation"}  # noqa: RUF012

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
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
