"""A conversation, and the ways to reshape one for a template that cannot take it as it is."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from llama_serve.text.chat.images import Image
from llama_serve.text.tokenizers.base import IMAGE_MARK

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text

    def parsed_arguments(self) -> dict[str, Any]:
        """Clients send back calls that were cut off, and templates still need an object."""
        try:
            value = json.loads(self.arguments.strip() or "{}")
            json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair fails here
        except (ValueError, RecursionError):
            value = None
        return value if isinstance(value, dict) else {"arguments": self.arguments}


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # the call that a tool message answers
    reasoning: str = ""
    name: str = ""  # of the speaker
    images: tuple[Image, ...] = ()  # `content` has an IMAGE_MARK for each

    @property
    def is_open(self) -> bool:
        """Whether the model continues this message when it comes last."""
        return self.role == "assistant" and not self.tool_calls


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False


def open_turn(messages: Sequence[Message]) -> str:
    """The start of the reply, if the caller has written one as a final assistant message."""
    last = messages[-1]
    if not last.is_open:
        return ""
    if not last.reasoning:
        return last.content
    if last.content:
        return with_reasoning(last.content, last.reasoning)
    return f"{THINK}\n{last.reasoning}"


def with_reasoning(text: str, reasoning: str) -> str:
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value, with each text and key changed."""
    if isinstance(value, Mapping):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def quote_message(message: Message, quote: Callable[[str], str], image: str) -> Message:
    """Quote all of a message's text, and write `image` in the place of each of its images."""

    def quote_call(call: ToolCall) -> ToolCall:
        # Parsed first, because JSON can spell a marker with escapes.
        arguments = json.dumps(map_strings(call.parsed_arguments(), quote), ensure_ascii=False)
        return ToolCall(quote(call.id), quote(call.name), arguments)

    return Message(
        message.role,
        image.join(map(quote, message.content.split(IMAGE_MARK, len(message.images)))),
        tuple(map(quote_call, message.tool_calls)),
        quote(message.tool_call_id),
        quote(message.reasoning),
        quote(message.name),
    )


def alternate(messages: Sequence[Message]) -> list[Message]:
    """Join neighbours of one role, and fill in where one side has missed its turn."""
    turns: list[Message] = []
    for message in _join_neighbours(messages):
        previous = turns[-1].role if turns else "system"
        if (previous, message.role) == ("tool", "user"):
            turns.append(Message("assistant", "OK."))  # Mistral's templates refuse an empty one
        elif (previous, message.role) == ("system", "assistant") and len(turns) <= 1:
            turns.append(Message("user", ""))
        turns.append(message)
    return turns


def _join_neighbours(messages: Sequence[Message]) -> list[Message]:
    runs = (list(run) for _, run in groupby(messages, key=lambda message: message.role))
    return [turn for run in runs for turn in (run if run[0].role == "tool" else [join(run)])]


def join(run: Sequence[Message]) -> Message:
    return replace(
        run[0],
        content="\n\n".join(message.content for message in run if message.content),
        tool_calls=tuple(call for message in run for call in message.tool_calls),
        reasoning="\n\n".join(message.reasoning for message in run if message.reasoning),
        images=tuple(image for message in run for image in message.images),
    )


def system_as_user(messages: Sequence[Message], keep_first: bool) -> list[Message]:
    """System text stays where it stands, in the user's voice."""
    num_leading = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    head = [join(messages[:num_leading])] if keep_first and num_leading else []
    rest = messages[num_leading:] if head else messages
    if all(message.role != "system" for message in rest):
        return [*head, *rest]
    voiced = (replace(m, role="user") if m.role == "system" else m for m in rest)
    return _join_neighbours([*head, *voiced])


def one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Parallel calls become a series, in which each is followed by its result."""
    turns: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message.role != "tool":
            turns += waiting.values()
            waiting = {}
        if len(message.tool_calls) > 1:
            waiting = {c.id: Message("assistant", "", (c,)) for c in message.tool_calls}
            waiting[message.tool_calls[0].id] = replace(message, tool_calls=message.tool_calls[:1])
            continue
        if message.tool_call_id in waiting:
            turns.append(waiting.pop(message.tool_call_id))
        turns.append(message)
    return [*turns, *waiting.values()]
