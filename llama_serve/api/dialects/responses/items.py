"""The items of `input` on /v1/responses, and what each type means to a local model.

Clients resend their whole history, which may come from another server, so no type of item in it is
an error. An item is validated only if its type is one that we read. References have already been
resolved by history.py.
"""

import json
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from llama_serve.api.core.conversation import ImageSource, Other, Part, Reasoning, Turn
from llama_serve.api.dialects.responses.tools import ToolSet, ToolSpec, ToolUpdate, flat_name
from llama_serve.api.http.body import Json, validate
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import ToolCall
from llama_serve.text.grammar.compile import ANY_OBJECT
from llama_serve.text.grammar.loosen import enforceable_part

# OpenAI defines these tools and the client runs them, so their calls are part of the agent's work.
_BUILT_IN_CALLS = ("shell_call", "local_shell_call", "apply_patch_call")
_CALLS = ("function_call", "custom_tool_call", *_BUILT_IN_CALLS)
_RESULTS = tuple(f"{call}_output" for call in _CALLS)
# These are skipped, as are the other types that end in _call or _output: traces of hosted tools.
_SKIPPED = (
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_list_tools",
    "program",
    "reasoning_deadline",
)


class _Part(Struct):
    type: str = ""  # A shell's output has none.
    text: str | None = None
    refusal: str | None = None
    stdout: str | None = None
    stderr: str = ""
    image_url: object = None

    def to_part(self) -> Part:
        if (text := self.refusal or self.text) is not None:
            return text
        if self.stdout is not None:
            return "\n".join(filter(None, (self.stdout, self.stderr)))
        if self.type == "input_image":
            return ImageSource.of(self.image_url)
        return Other(self.type or "unknown")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Thought(Struct):
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None


class _Call(Struct):
    type: str
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None  # of a custom tool
    action: Json | None = None  # of a shell
    operation: Json | None = None  # of apply_patch

    def to_call(self) -> ToolCall:
        name = flat_name(self.namespace, self.name or "")
        given = {"input": self.input} if self.input is not None else self.arguments
        if self.type in _BUILT_IN_CALLS:
            name, given = self.type.removesuffix("_call"), self.action or self.operation
        return ToolCall(self.call_id or "", name, _text(given) or "{}")


class _Result(Struct):
    call_id: str | None = None
    output: str | list[_Part] | Json | None = None


class _NewTools(Struct):
    tools: list[ToolSpec] = []


class _Reminder(Struct):
    current_time: str


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    strict: bool | None = None

    def to_schema(self) -> Json | None:
        if self.type == "json_schema" and self.schema is None:
            raise InputError("text.format.schema: it is missing")
        if self.type == "json_schema" and self.schema and not self.strict:
            return enforceable_part(self.schema, "text.format.schema")
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.schema}[self.type]


class _Text(Struct, frozen=True):
    format: Format | None = None


class _Effort(Struct, frozen=True):
    effort: str | None = None


class _Update(Struct):
    reasoning: _Effort | None = None
    text: _Text | None = None
    tools: ToolUpdate | None = None


@dataclass
class Dialog:
    """The turns so far, and the settings that are in force after them."""

    tools: ToolSet
    effort: str | None
    format: Format | None
    turns: list[Turn] = field(default_factory=list)

    def read(self, item: Json, place: str, is_new: bool) -> None:
        """Take the next item. `place` names it in errors."""
        try:
            turn = self._read(item, place, is_new)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if turn:
            self.turns.append(turn)

    def _read(self, item: Json, place: str, is_new: bool) -> Turn | None:
        """Reasoning, text and each call are separate items, but fragments of one turn."""
        match kind := item_type(item):
            case "message":
                message = validate(item, _Message)
                role = "system" if message.role == "developer" else message.role
                parts = _parts(message.content)
                return Turn(role, parts, f"{place}.content", is_new, is_fragment=role != "user")
            case "reasoning":
                thought = validate(item, _Thought)
                parts = _parts(thought.content or thought.summary)
                text = "\n".join(part for part in parts if isinstance(part, str))
                return Turn("assistant", [Reasoning(text)], is_fragment=True)
            case _ if kind in _CALLS:
                call = validate(item, _Call).to_call()
                return Turn("assistant", [], tool_calls=(call,), is_fragment=True)
            case _ if kind in _RESULTS:
                result = validate(item, _Result)
                return Turn("tool", _parts(result.output), tool_call_id=result.call_id or "")
            case "current_time_reminder":
                text = f"The current time is {validate(item, _Reminder).current_time}."
                return Turn("system", [text], is_fragment=True)
            case "compaction":  # a summary of earlier turns, which only OpenAI can decrypt
                return Turn("user", [Other(kind)])
            case "additional_tools" | "tool_search_output":
                self.tools.add(validate(item, _NewTools).tools)
            case "configuration_update":
                self._update(validate(item, _Update))
            case _ if is_new and not (kind in _SKIPPED or kind.endswith(("_call", "_output"))):
                raise InputError(f"this server cannot act on an item of type {kind[:80]}")
        return None

    def _update(self, update: _Update) -> None:
        if update.reasoning and update.reasoning.effort:
            self.effort = update.reasoning.effort
        if update.text and update.text.format:
            self.format = update.text.format
        if update.tools:
            self.tools.update(update.tools)


def item_type(item: Json) -> str:
    """A message and a reference may both leave their type out."""
    return str(item.get("type") or ("item_reference" if _is_bare_id(item) else "message"))


def _is_bare_id(item: Json) -> bool:
    return "id" in item and "role" not in item and "content" not in item


def _parts(content: str | list[_Part] | Json | None) -> list[Part]:
    return [part.to_part() for part in content] if isinstance(content, list) else [_text(content)]


def _text(content: str | Json | None) -> str:
    return json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content or ""
