"""Converts messages to the dicts that a template reads. Templates differ in what they expect."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llama_serve.text.chat.messages import Message, ToolCall
from llama_serve.text.tokenizers.base import IMAGE_MARK

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class Spelling(NamedTuple):
    reasoning_key: str = REASONING_KEYS[0]
    needs_reasoning: bool = False  # An assistant's message must have that key, even if it is empty.
    has_text_arguments: bool = False  # A call's arguments are JSON text, not an object.
    has_null_content: bool = False  # A message with only calls has None for its text.

    def write(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        return [self._write_turn(part, names) for whole in messages for part in self._split(whole)]

    def _split(self, message: Message) -> list[Message]:
        """A template that wants None beside calls drops them if there is text."""
        if not (self.has_null_content and message.tool_calls and message.content):
            return [message]
        return [replace(message, tool_calls=()), Message(message.role, "", message.tool_calls)]

    def _write_turn(self, message: Message, tool_names: Mapping[str, str]) -> dict[str, Any]:
        turn: dict[str, Any] = {"role": message.role, "content": _write_content(message.content)}
        name = message.name
        if message.role == "tool":
            turn["tool_call_id"] = message.tool_call_id
            name = name or tool_names.get(message.tool_call_id, "")
        if message.role == "assistant" and self.needs_reasoning:
            turn[self.reasoning_key] = ""
        if message.tool_calls and self.has_null_content:
            turn["content"] = None
        calls = [*map(self._write_call, message.tool_calls)]
        optional = {"name": name, self.reasoning_key: message.reasoning, "tool_calls": calls}
        # Templates test whether these keys are present, so empty ones are left out.
        return turn | {key: value for key, value in optional.items() if value}

    def _write_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments if self.has_text_arguments else call.parsed_arguments()
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def _write_content(text: str) -> str | list[dict[str, str]]:
    """A text with images becomes a list of parts, as transformers' processors pass it."""
    if IMAGE_MARK not in text:
        return text
    parts = []
    for piece in text.split(IMAGE_MARK):
        parts += [{"type": "text", "text": piece}] if piece else []
        parts.append({"type": "image"})
    return parts[:-1]
