"""The body of a request to OpenAI's /v1/responses, and the Chat that it stands for."""

import json
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from llama_serve.api.core.chat import Chat, allowed_tools
from llama_serve.api.core.conversation import Image, Other, Part, Reasoning, Turn
from llama_serve.api.core.options import Options, TokenLimit, read_request
from llama_serve.api.dialects.openai.chat_request import Verbosity, template_variables
from llama_serve.api.http.body import Json
from llama_serve.config.limits import MAX_TOOLS, MESSAGES_LIMIT, TOOLS_LIMIT, Name, check_limit
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Tool, ToolCall
from llama_serve.text.grammar.compile import ANY_OBJECT

_NEEDS_STATE = ("previous_response_id", "conversation", "prompt", "background")
_UNSUPPORTED = ("context_management", "moderation")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Syntax(Struct):
    syntax: str = ""
    definition: str = ""


class ToolSpec(Struct):
    """A tool of /v1/responses, which a chat template must see as a plain function.

    A namespace is flattened into its members' names. A custom tool, which takes free text, becomes
    a function of one string, `input`. A hosted tool would have to run here, and is left out.
    """

    type: str
    name: Name = ""
    namespace: str | None = None  # set by `flatten`
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Syntax | None = None
    tools: "list[ToolSpec]" = []

    def to_tool(self) -> Tool:
        name, description = flat_name(self.namespace, self.name), self.description or ""
        if self.type == "function":
            return Tool(name, description, self.parameters or ANY_OBJECT, bool(self.strict))
        if self.format and self.format.definition:
            syntax, definition = self.format.syntax, self.format.definition
            description += f"\nThe string `input` must follow this {syntax} grammar:\n{definition}"
        return Tool(name, description, _FREE_TEXT)


def flat_name(namespace: str | None, name: str) -> str:
    """A tool's name for the model. Codex's prompts omit its own namespace, "functions"."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def flatten(specs: Iterable[ToolSpec]) -> dict[str, ToolSpec]:
    """The tools that the model may call, by the names under which it sees them."""
    flat: dict[str, ToolSpec] = {}
    for spec in specs:
        check_limit("tools", len(flat) + len(spec.tools), "tools", MAX_TOOLS)
        members = [replace(member, namespace=spec.name) for member in spec.tools]
        for tool in members if spec.type == "namespace" else [spec]:
            if tool.type in ("function", "custom"):
                name = flat_name(tool.namespace, tool.name)
                if not tool.name or name in flat:
                    raise InputError(f"tools: each needs a name of its own, and {name!r} is not")
                flat[name] = tool
    return flat


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    def to_part(self) -> Part:
        if (text := self.refusal or self.text) is not None:
            return text
        return Image() if self.type == "input_image" else Other(self.type)


class _Item(Struct):
    """The fields of every type of item in one, so that a type we do not know still parses."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[_Part] | Json | None = None

    def to_turn(self, field: str, is_new: bool) -> Turn | None:
        """Reasoning, text and each call are separate items, but fragments of one turn."""
        match self.type:
            case "message":
                if self.role is None or self.content is None:
                    raise InputError(f"{field}: a message needs a role and content")
                role, parts = (
                    "system" if self.role == "developer" else self.role,
                    _parts(self.content),
                )
                return Turn(role, parts, f"{field}.content", is_new, is_fragment=role != "user")
            case "reasoning":
                texts = (
                    part for part in _parts(self.content or self.summary) if isinstance(part, str)
                )
                return Turn("assistant", [Reasoning("\n".join(texts))], is_fragment=True)
            case "function_call" | "custom_tool_call":
                given = {"input": self.input} if self.input is not None else self.arguments
                name = flat_name(self.namespace, self.name or "")
                call = ToolCall(self.call_id or "", name, _text(given) or "{}")
                return Turn("assistant", [], tool_calls=(call,), is_fragment=True)
            case "function_call_output" | "custom_tool_call_output":
                parts, call_id = _parts(self.output), self.call_id or ""
                return Turn("tool", parts, f"{field}.output", is_new, tool_call_id=call_id)
        if self.type.endswith(("_call", "_output")):  # the trace of a hosted tool
            return None
        raise InputError(f"{field}: this server cannot read an item of type {self.type}")


class _ToolName(Struct):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")


class _ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "required"
    tools: list[_ToolName] = []


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None

    def to_schema(self) -> Json | None:
        if self.type == "json_schema" and self.schema is None:
            raise InputError("text.format.schema: it is missing")
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.schema}[self.type]


class _Text(Struct, frozen=True):
    format: _Format | None = None
    verbosity: Verbosity | None = None


class _Reasoning(Struct, frozen=True):
    effort: str | None = None


class ResponsesRequest(Options, kw_only=True):
    input: str | Annotated[list[_Item], MESSAGES_LIMIT]
    instructions: str = ""
    max_output_tokens: TokenLimit | None = None
    tools: Annotated[list[ToolSpec], TOOLS_LIMIT] = []
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()

    def __post_init__(self) -> None:
        if self.max_output_tokens is not None:
            self.max_tokens = self.max_output_tokens

    def to_chat(self) -> Chat:
        tools = [spec.to_tool() for spec in flatten(self.tools).values()]
        choice, forced_tool = self.tool_choice, None
        if isinstance(choice, _ToolChoice) and choice.type == "allowed_tools":
            listed = (tool for tool in choice.tools if not tool.is_hosted)
            tools = allowed_tools(tools, {flat_name(tool.namespace, tool.name) for tool in listed})
        elif isinstance(choice, _ToolChoice):
            forced_tool = flat_name(choice.namespace, choice.name)
        return Chat(
            self._conversation(),
            tools,
            tool_choice=choice.mode if isinstance(choice, _ToolChoice) else choice,
            forced_tool=forced_tool,
            parallel_tool_calls=self.parallel_tool_calls,
            schema=self.text.format.to_schema() if self.text.format else None,
            template_variables=template_variables(self.reasoning.effort, self.text.verbosity),
        )

    def _conversation(self) -> list[Turn]:
        given = self.input
        items = [_Item(role="user", content=given)] if isinstance(given, str) else given
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        for index, item in enumerate(items):
            if turn := item.to_turn(f"input[{index}]", index == len(items) - 1):
                turns.append(turn)
        if not turns:
            raise InputError("input: it is empty")
        return turns


def read_responses_request(body: Json) -> ResponsesRequest:
    for name in filter(body.get, _NEEDS_STATE):
        raise InputError(f"{name}: this server stores nothing; send the whole conversation")
    for name in filter(body.get, _UNSUPPORTED):
        raise InputError(f"{name}: this server does not support it; leave it out")
    if (
        isinstance(include := body.get("include"), list)
        and "message.output_text.logprobs" in include
    ):
        raise InputError("include: for log-probabilities, use /v1/chat/completions")
    return read_request(ResponsesRequest, body)


def _parts(content: str | list[_Part] | Json | None) -> list[Part]:
    return [part.to_part() for part in content] if isinstance(content, list) else [_text(content)]


def _text(content: str | Json | None) -> str:
    return json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content or ""
