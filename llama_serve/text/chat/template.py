"""Chat templates: renders a conversation in Jinja2's sandbox, with the dialect of transformers.

What a template can do, such as tools or a late system message, is found out by trying it.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llama_serve.config.limits import (
    MAX_MESSAGES,
    MAX_TEXT_CHARS,
    MAX_TOOLS,
    check_json_size,
    check_limit,
)
from llama_serve.config.settings import SERVERS_VARIABLES
from llama_serve.errors import InputError, first_line
from llama_serve.files.text import read_text
from llama_serve.text.chat.messages import (
    END_THINK,
    THINK,
    Message,
    Tool,
    ToolCall,
    alternate,
    map_strings,
    open_turn,
    quote_message,
    system_as_user,
)
from llama_serve.text.tools.base import ToolSyntax
from llama_serve.text.tools.hermes import HERMES, tools_as_text
from llama_serve.text.tools.registry import find_syntax

_PLACEHOLDER = "\ufdd2"  # stands in for the open turn, which the template must not touch
_EMPTY_REASONING = re.compile(rf"{THINK}\s*({END_THINK}\s*)?\Z")

_SYSTEM, _USER = Message("system", "probe-system"), Message("user", "probe-user")
_CALL = ToolCall("probe0001", "probe_call", '{"text": "a"}')
_CALL_AND_RESULT = [
    Message("assistant", "", (_CALL,)),
    Message("tool", "probe-result", (), _CALL.id),
]
_TEXT = {"type": "string", "description": "Text."}
_TOOL = Tool("probe_tool", "A tool.", {"type": "object", "properties": {"text": _TEXT}})


def builtin_template(name: str) -> str:
    return read_text(Path(__file__).parent / "templates" / f"{name}.jinja")


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        stops: Sequence[str] = (),  # they end a turn in a format that has no control token for it
        tool_source: str = "",  # a variant for requests that have tools
    ) -> None:
        self.source = source
        self.stops = tuple(stops)
        self.can_think = END_THINK in source or THINK in source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self._template = environment.from_string(source, {**special_tokens, **helpers})
        variant = ChatTemplate(tool_source, special_tokens) if tool_source else None
        self._for_tools: ChatTemplate | None = variant if variant and variant._own_syntax else None

    @property
    def tool_syntax(self) -> ToolSyntax:
        return (self._for_tools or self)._own_syntax or HERMES

    def render(
        self,
        messages: Sequence[Message],
        quote: Callable[[str], str],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """The text that the reply continues. A final assistant message stays open, unaltered."""
        if tools and self._for_tools:
            return self._for_tools.render(messages, quote, tools, variables)
        if taken := SERVERS_VARIABLES.intersection(variables or ()):
            raise InputError(f"chat_template_kwargs: {min(taken)} is set by the server")
        _check_size(messages, tools, variables)
        messages = [quote_message(message, quote) for message in messages]
        history = messages[:-1] if messages[-1].is_open else messages
        definitions = map_strings(list(map(_definition, tools)), quote)
        context = map_strings(variables or {}, quote)
        if self._own_syntax:
            history = list(self._own_syntax.fit_history(history))
            context["tools"] = definitions or None
        else:
            history = tools_as_text(history, [tool["function"] for tool in definitions])
        history = self._fit_system_messages(history)
        try:
            opening = self._render(history, context)
        except InputError:  # Many templates insist that roles alternate, and clients do not.
            history = alternate(history)
            opening = self._render(history, context)

        if not (prefill := open_turn(messages)):
            return opening
        if prefill.startswith(THINK):  # it takes the place of the template's own thought
            head, tag, tail = opening.rpartition(THINK)
            return (head if _EMPTY_REASONING.match(tag + tail) else opening) + prefill
        if opening.rstrip().endswith(THINK):
            return close_reasoning(opening) + prefill
        # A written turn may start with a space that the generation prompt lacks, as after [/INST].
        # That is kept, unless the prefill brings its own. Other differences are not: templates
        # move the system text, or add an empty thought, when they take the turn for finished.
        finished = [*history, Message("assistant", _PLACEHOLDER)]
        closed = self._try(finished, context | {"add_generation_prompt": False})
        head, found, _ = closed.rpartition(_PLACEHOLDER)
        gap = head.removeprefix(opening)
        needs_gap = found and gap.isspace() and not prefill.startswith(gap)
        return opening + gap + prefill if needs_gap else opening + prefill

    def _fit_system_messages(self, history: list[Message]) -> list[Message]:
        after_result = bool(history) and history[-1].role == "tool"
        keeps_first = self._keeps_system_after_result if after_result else self._keeps_system
        if keeps_first and self._keeps_late_system:
            return history
        return system_as_user(history, keeps_first)

    @cached_property
    def _own_syntax(self) -> ToolSyntax | None:
        text = self._try([_USER, *_CALL_AND_RESULT], {"tools": [_definition(_TOOL)]})
        shows_all = _TOOL.name in text and _CALL_AND_RESULT[-1].content in text
        return find_syntax(text, _CALL) if shows_all else None

    @cached_property
    def _keeps_system(self) -> bool:
        return _SYSTEM.content in self._try([_SYSTEM, _USER], {})

    @cached_property
    def _keeps_system_after_result(self) -> bool:
        """Mistral's older templates write it only into a final user message."""
        return _SYSTEM.content in self._try([_SYSTEM, _USER, *_CALL_AND_RESULT], {})

    @cached_property
    def _keeps_late_system(self) -> bool:
        reply = Message("assistant", "probe-reply")
        text = self._try([_USER, reply, _SYSTEM, _USER], {})
        return _SYSTEM.content in text.partition(reply.content)[2]

    def _try(self, messages: Sequence[Message], context: Mapping[str, object]) -> str:
        try:
            return self._render(messages, context)
        except InputError:
            return ""

    def _render(self, messages: Sequence[Message], context: Mapping[str, object]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        turns = [_turn(message, names) for message in messages]
        try:
            return _join(self._template.generate({**defaults, **context, "messages": turns}))
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            reason = first_line(error)
            raise InputError(f"the model's chat template refuses the messages: {reason}") from None


def close_reasoning(text: str) -> str:
    """End the thought in which a prompt stops, so that the model answers at once."""
    return f"{text}\n{END_THINK}\n\n"


def _check_size(messages: Sequence[Message], tools: Sequence[Tool], variables: object) -> None:
    calls = [call for message in messages for call in message.tool_calls]
    check_limit("messages", len(messages) + len(calls), "messages and tool calls", MAX_MESSAGES)
    num_chars = sum(len(message.content) for message in messages)
    num_chars += sum(len(call.arguments) for call in calls)
    check_limit("messages", num_chars, "characters", MAX_TEXT_CHARS)
    check_limit("tools", len(tools), "tools", MAX_TOOLS)
    check_json_size("tools", tools)
    check_json_size("chat_template_kwargs", variables)


def _join(pieces: Iterable[str]) -> str:
    """A template can make much of little, as when it repeats a variable in every turn."""
    taken, num_chars = [], 0
    for piece in pieces:
        taken.append(piece)
        if (num_chars := num_chars + len(piece)) > MAX_TEXT_CHARS:
            raise InputError(f"messages: as a prompt, they are over {MAX_TEXT_CHARS} characters")
    return "".join(taken)


def _definition(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _turn(message: Message, tool_names: Mapping[str, str]) -> dict[str, Any]:
    """Templates ask whether a key is there, so those with nothing to say are left out."""
    turn: dict[str, Any] = {"role": message.role, "content": message.content}
    name = message.name
    if message.role == "tool":
        turn["tool_call_id"] = message.tool_call_id
        name = name or tool_names.get(message.tool_call_id, "")
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.parsed_arguments()},
        }
        for call in message.tool_calls
    ]
    optional = {"name": name, "reasoning_content": message.reasoning, "tool_calls": calls}
    return turn | {key: value for key, value in optional.items() if value}


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here only its body counts."""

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
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Indenting multiplies the size of what is nested deeply.
    return _join(encoder.iterencode(value)) if indent else encoder.encode(value)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
