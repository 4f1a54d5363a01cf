"""Renders a conversation with a chat template, reshaping it only where the template needs that."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from llama_serve.config.limits import (
    MAX_MESSAGES,
    MAX_TEXT_CHARS,
    MAX_TOOLS,
    check_json_size,
    check_limit,
)
from llama_serve.config.settings import SERVERS_VARIABLES
from llama_serve.encoding import read_text
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import (
    END_THINK,
    THINK,
    Message,
    Tool,
    alternate,
    map_strings,
    open_turn,
    quote_message,
    system_as_user,
)
from llama_serve.text.chat.probe import Context, ProbedTemplate, tool_definition
from llama_serve.text.fair_share import one_per_owner
from llama_serve.text.tokenizers.base import IMAGE_MARK
from llama_serve.text.tools.base import ToolSyntax
from llama_serve.text.tools.frame import THINK_TAGS, Frame
from llama_serve.text.tools.hermes import HERMES, describe_tools, tools_as_text
from llama_serve.text.tools.learned import LearnedSyntax

_PLACEHOLDER = "\ufdd2"  # a Unicode noncharacter, which stands in for a prefill
_EMPTY_REASONING = re.compile(rf"{THINK}\s*({END_THINK}\s*)?\Z")


def builtin_template(name: str) -> str:
    return read_text(Path(__file__).parent / "templates" / f"{name}.jinja")


class ChatTemplate:
    """Raises TemplateError if `source` does not compile."""

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        stops: Sequence[str] = (),  # strings that end a turn, if no control token does
        tool_use: "ChatTemplate | None" = None,  # the model's template for requests with tools
        declared_frame: Frame | None = None,  # from the tokenizer's `response_template`
    ) -> None:
        # A byte order mark survives when a template is copied into GGUF, JSON or a flag.
        self.source = source.removeprefix("\ufeff")
        self.stops = tuple(stops)
        self._declared_frame = declared_frame
        self._plain = self._for_tools = ProbedTemplate(self.source, special_tokens)
        # Calls that cannot be parsed are of no use, so such a model is asked for Hermes's syntax.
        if tool_use and not tool_use._plain.writes_unknown_calls:
            self._for_tools = tool_use._plain

    @cached_property
    def frame(self) -> Frame:
        frames = self._plain.frame, self._for_tools.frame
        frame = next((frame for frame in frames if frame != THINK_TAGS), THINK_TAGS)
        if self._declared_frame and not frame.has_sections:
            return self._declared_frame
        # Calls that open amid text, as Hermes's do, would be missed within a section.
        return Frame(*frame.reasoning_tags) if self.tool_syntax.openers else frame

    @cached_property
    def can_think(self) -> bool:
        sources, tags = self.source + self._for_tools.source, self.frame.reasoning_tags
        is_usual = tags == THINK_TAGS.reasoning_tags and not self._declared_frame
        return not is_usual or any(tag in sources for tag in tags)

    @property
    def tool_syntax(self) -> ToolSyntax:
        return self._for_tools.syntax or HERMES

    def list_warnings(self) -> list[str]:
        """Return what an admin should know of the template, each as a clause with it as subject."""
        warnings = []
        if self._plain.writes_calls and not self._for_tools.syntax:
            warnings.append(
                "writes tool calls in a syntax that cannot be read back, so the model is asked "
                "for Hermes's"
            )
        if moved := self._for_tools.moved_parts:
            warnings.append(
                f"moves {' and '.join(moved)} to the newest user message, so after a new one the "
                "prefix cache holds only what came before the previous one"
            )
        return warnings

    def render(
        self,
        messages: Sequence[Message],
        quote: Callable[[str], str],  # keeps a client's text from becoming control tokens
        tools: Sequence[Tool] = (),
        variables: Context | None = None,
        opens_turn: bool = True,  # as transformers' add_generation_prompt; a prefill has it anyway
        image: str = IMAGE_MARK,  # the text for an image; by default the template writes its own
    ) -> str:
        """Return the prompt. A final assistant message is a prefill, and is appended unaltered."""
        if taken := SERVERS_VARIABLES.intersection(variables or ()):
            raise InputError(f"chat_template_kwargs: {min(taken)} is set by the server")
        with one_per_owner(_check_size(messages, tools, variables), len(messages)):
            quoted = [quote_message(message, quote, image) for message in messages]
            return self._render(quoted, quote, tools, variables, opens_turn)

    def _render(
        self,
        messages: list[Message],
        quote: Callable[[str], str],
        tools: Sequence[Tool],
        variables: Context | None,
        opens_turn: bool,
    ) -> str:
        template = self._for_tools if tools else self._plain
        prefill = open_turn(messages)
        history = messages[:-1] if messages[-1].is_open else messages
        definitions = map_strings(list(map(tool_definition, tools)), quote)
        functions = [tool["function"] for tool in definitions]
        context = {
            **template.default_variables,
            **map_strings(variables or {}, quote),
            "tools": template.no_tools,
            "add_generation_prompt": opens_turn or messages[-1].is_open,
        }
        if syntax := template.syntax:
            history = list(syntax.fit_history(history))
            context["tools"] = definitions or context["tools"]
            if isinstance(syntax, LearnedSyntax) and not template.lists_tools:
                history = describe_tools(history, functions, syntax.example)
        elif template is not self._plain:  # It describes the tools itself, whatever its syntax.
            history = history if template.writes_calls else tools_as_text(history, [])
            context["tools"] = definitions
        else:
            history = tools_as_text(history, functions)

        history, prompt = _render_reshaped(template, history, context)
        if not prefill:
            return prompt
        for tag in (THINK, END_THINK):  # A prefill may reason, even where these are control tokens.
            prefill = prefill.replace(quote(tag), tag)
        if self.frame != THINK_TAGS:
            return self.frame.add_prefill(prompt, prefill)
        if prefill.startswith(THINK):  # It replaces reasoning that the template has left empty.
            head, tag, tail = prompt.rpartition(THINK)
            return (head if _EMPTY_REASONING.match(tag + tail) else prompt) + prefill
        if prompt.rstrip().endswith(THINK):
            return self.frame.lead_to_text(prompt) + prefill
        gap = _find_turn_gap(template, prompt, history, context)
        return prompt + gap + prefill.removeprefix(gap)


def _render_reshaped(
    template: ProbedTemplate, history: list[Message], context: Context
) -> tuple[list[Message], str]:
    """Return the least changed form of `history` that the template renders, and its text."""
    tried: list[list[Message]] = []
    for candidate in _reshapings(history):
        if candidate in tried:
            continue
        tried.append(candidate)
        try:
            text = template.render(candidate, context)
        except InputError:
            refused = candidate  # A kept error would make a cycle that holds the whole request.
            continue
        if not template.misplaces_system_messages(candidate, context):
            return candidate, text
    # The last forms have no system message to misplace, so they were refused. This raises again.
    return refused, template.render(refused, context)


def _find_turn_gap(
    template: ProbedTemplate, prompt: str, history: list[Message], context: Context
) -> str:
    """Return the space that starts a finished turn and that `prompt` lacks, as after [/INST].

    Other differences do not count: templates move the system text, or add empty reasoning, when
    they take the turn for finished.
    """
    with suppress(InputError):
        finished = [*history, Message("assistant", _PLACEHOLDER)]
        text = template.render(finished, {**context, "add_generation_prompt": False})
        head, found, _ = text.rpartition(_PLACEHOLDER)
        if found and (gap := head.removeprefix(prompt)).isspace():
            return gap
    return ""


def _reshapings(history: list[Message]) -> Iterator[list[Message]]:
    """Yield forms of a conversation, from the client's own to the most changed.

    Many templates take one system message or none, or insist that roles alternate.
    """
    yield history
    yield (one_system := system_as_user(history, keep_first=True))
    yield alternate(history)
    yield alternate(one_system)
    yield (no_system := system_as_user(history, keep_first=False))
    yield alternate(no_system)


def _check_size(messages: Sequence[Message], tools: Sequence[Tool], variables: object) -> int:
    """Raise InputError if a limit is broken. Return about how many characters there are in all."""
    calls = [call for message in messages for call in message.tool_calls]
    check_limit("messages", len(messages) + len(calls), "messages and tool calls", MAX_MESSAGES)
    num_chars = sum(len(message.content) for message in messages)
    num_chars += sum(len(call.arguments) for call in calls)
    check_limit("messages", num_chars, "characters", MAX_TEXT_CHARS)
    check_limit("tools", len(tools), "tools", MAX_TOOLS)
    num_chars += check_json_size("tools", tools)
    return num_chars + check_json_size("chat_template_kwargs", variables)
