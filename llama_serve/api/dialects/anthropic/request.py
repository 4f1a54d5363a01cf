"""The body of a request to Anthropic's /v1/messages, and the Chat that it stands for."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llama_serve.api.core.chat import Chat
from llama_serve.api.core.conversation import Image, Other, Part, Reasoning, Turn
from llama_serve.api.core.options import Options, Stops
from llama_serve.api.http.body import Json
from llama_serve.config.limits import MESSAGES_LIMIT, TOOLS_LIMIT
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Tool, ToolCall


class _Source(Struct):
    type: str
    data: str = ""


class _Block(Struct):
    """The fields of every type of block in one, so that a type we do not know still parses."""

    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | str | None = None
    id: str = ""
    name: str = ""
    input: object = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[_Block] | Json | None" = None
    is_error: bool | None = None

    def to_parts(self) -> list[Part]:
        match self.type:
            case "text":
                return [self.text]
            case "tool_reference":  # a tool that a tool search has found
                return [self.tool_name]
            case "image":
                return [Image()]
            case "thinking" | "redacted_thinking":
                return [Reasoning(self.thinking)]
            case "search_result" if isinstance(self.content, list):
                return _parts(self.content)
        if isinstance(self.source, _Source) and self.source.type == "text":
            return [self.source.data]
        return [Other(self.type)]

    def to_result(self, field: str, is_new: bool) -> Turn:
        content = json.dumps(self.content) if isinstance(self.content, dict) else self.content
        parts = _parts(content or "") or [""]
        if self.is_error:
            parts[:1] = (
                [f"Error: {parts[0]}"] if isinstance(parts[0], str) else ["Error:", parts[0]]
            )
        return Turn("tool", parts, field, is_new, tool_call_id=self.tool_use_id)


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], MESSAGES_LIMIT]

    def to_turns(self, field: str, is_new: bool) -> Iterator[Turn]:
        """Each tool result becomes a turn, ahead of whatever else the user says."""
        blocks = [_Block("text", self.content)] if isinstance(self.content, str) else self.content
        parts = _parts([block for block in blocks if block.type not in ("tool_use", "tool_result")])
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            # Claude Code adds the user's next words to a message that was refused for its image.
            yield result.to_result(field, is_new and not parts)
        if parts or not results:
            calls = tuple(
                ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                for block in blocks
                if block.type == "tool_use"
            )
            yield Turn(self.role, parts, field, is_new, calls)


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None

    def to_tool(self, field: str) -> Tool:
        if not self.name or self.input_schema is None:
            raise InputError(f"{field}: it needs a name and an input_schema; none is built in")
        examples = [f"\nExample: {json.dumps(example)}" for example in self.input_examples or ()]
        description = (self.description or "") + "".join(examples)
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = None
    display: str | None = None

    @property
    def is_shown(self) -> bool:
        return self.type != "disabled" and self.display != "omitted"


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct, frozen=True):
    format: _Format | None = None
    effort: str | None = None


class _Edit(Struct):
    type: str


class _ContextManagement(Struct):
    edits: list[_Edit] = []


class MessagesRequest(Options, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1), MESSAGES_LIMIT]
    system: str | list[_Block] = ""
    stop_sequences: Stops = []
    tools: Annotated[list[_Tool], TOOLS_LIMIT] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older name of output_config.format
    context_management: _ContextManagement | None = None
    mcp_servers: object = None
    container: object = None
    compaction: object = None
    thread: object = None

    @property
    def stops(self) -> list[str]:
        return [*self.stop_sequences, *super().stops]

    def to_chat(self) -> Chat:
        self._refuse_unsupported()
        choice, output_format = self.tool_choice, self.output_config.format or self.output_format
        variables = {
            "enable_thinking": self.thinking.type != "disabled",
            "thinking_budget": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
        }
        return Chat(
            list(self._conversation()),
            [tool.to_tool(f"tools[{index}]") for index, tool in enumerate(self.tools)],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            schema=output_format.schema if output_format else None,
            template_variables={name: v for name, v in variables.items() if v is not None},
        )

    def _conversation(self) -> Iterator[Turn]:
        if any(system := _parts(self.system)):
            yield Turn("system", system)
        spoken = (index for index, item in enumerate(self.messages) if item.role != "system")
        last = max(spoken, default=0)
        for index, message in enumerate(self.messages):
            yield from message.to_turns(f"messages[{index}].content", index == last)

    def _refuse_unsupported(self) -> None:
        for name in ("mcp_servers", "container", "compaction", "thread"):
            if getattr(self, name):
                raise InputError(f"{name}: this server does not support it; leave it out")
        for edit in self.context_management.edits if self.context_management else ():
            # Claude Code always sends clear_thinking. The template decides which reasoning is kept.
            if not edit.type.startswith("clear_thinking"):
                raise InputError(f"context_management: this server does not support {edit.type}")


def _parts(content: str | list[_Block]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for block in content for part in block.to_parts()]
