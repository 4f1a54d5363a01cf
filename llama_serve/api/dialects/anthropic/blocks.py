"""The content blocks of Anthropic's messages, and what each type means to a local model."""

import json

from msgspec import Struct

from llama_serve.api.core.conversation import ImageSource, Other, Part, Reasoning, Turn
from llama_serve.api.dialects.anthropic.signature import reasoning_in
from llama_serve.api.http.body import Json
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Tool

# Traces of Anthropic's own services, as are the types that end in _tool_use or _tool_result.
_SKIPPED = ("mcp_tool_listing", "fallback")
TOOL_CHANGES = ("tool_addition", "tool_removal")


class ToolSpec(Struct):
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


class _ChangedTool(Struct):
    type: str
    name: str = ""
    definition: ToolSpec | None = None


class _Source(Struct):
    type: str
    data: str = ""
    url: object = None
    content: "str | list[Block]" = ""


class Block(Struct):
    """The fields of every type of block in one, so that a type we do not know still parses."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    id: str = ""
    name: str = ""
    input: object = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[Block] | Json | None" = None
    is_error: bool | None = None
    tool: _ChangedTool | None = None
    tool_changes: "list[Block] | None" = None  # those that a compaction has replaced

    def to_parts(self) -> list[Part]:
        match self.type:
            case "text":
                return [self.text]
            case "tool_reference":  # a tool that a tool search has found
                return [self.tool_name]
            case "image":
                given = self.source if isinstance(self.source, _Source) else _Source("")
                return [ImageSource.of(given.data or given.url)]
            case "thinking" | "redacted_thinking":
                return [Reasoning(self.thinking or reasoning_in(self.signature or ""))]
            case "search_result" if isinstance(self.content, list):
                return to_parts(self.content)
            case "compaction":  # a summary of earlier turns; without content, one that failed
                return [self.content] if isinstance(self.content, str) else []
            case kind if kind in (*_SKIPPED, *TOOL_CHANGES):
                return []
            case kind if kind.endswith(("_tool_use", "_tool_result")):
                return []
        if isinstance(source := self.source, _Source) and source.type in ("text", "content"):
            body = source.data if source.type == "text" else source.content
            return [*filter(None, (self.title, self.context)), *to_parts(body)]
        return [Other(self.type)]

    def to_result(self) -> Turn:
        content = json.dumps(self.content) if isinstance(self.content, dict) else self.content
        parts = to_parts(content or "") or [""]
        if self.is_error:
            parts[:1] = (
                [f"Error: {parts[0]}"] if isinstance(parts[0], str) else ["Error:", parts[0]]
            )
        return Turn("tool", parts, tool_call_id=self.tool_use_id)


def to_parts(content: str | list[Block]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [part for block in content for part in block.to_parts()]
