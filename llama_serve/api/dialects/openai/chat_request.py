"""The body of a request to OpenAI's /v1/chat/completions, and the Chat that it asks for."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.chat import Chat, allowed_tools
from llama_serve.api.core.constraints import Schema
from llama_serve.api.core.conversation import ImageSource, Other, Part, Reasoning, Turn
from llama_serve.api.core.inputs import TextOptions
from llama_serve.api.core.options import NumTopLogprobs, Window
from llama_serve.config.limits import MESSAGES_LIMIT, TOOLS_LIMIT
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import THINK, Tool, ToolCall, with_reasoning
from llama_serve.text.chat.prompts import Prompt
from llama_serve.text.grammar.compile import from_json_schema

_ROLES = {"developer": "system", "function": "tool"}
_NO_PARAMETERS = {"type": "object", "properties": {}}

Verbosity = Literal["low", "medium", "high"]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: object = None  # OpenAI's object, or as some clients send it, the URL alone

    def to_part(self, field: str) -> Part:
        text = {"text": self.text, "refusal": self.refusal}.get(self.type)
        if text is not None:
            return text
        if self.type == "image_url":
            image = self.image_url
            return ImageSource.of(image.get("url") if isinstance(image, dict) else image)
        if self.type in ("text", "refusal"):
            raise InputError(f"{field}: a part of type {self.type} needs its `{self.type}`")
        return Other(self.type)


class _Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def to_call(self, id_: str) -> ToolCall:
        given = self.arguments or {}
        return ToolCall(id_, self.name, given if isinstance(given, str) else json.dumps(given))


class _FreeText(Struct):
    name: str
    input: str = ""


class _Call(Struct):
    function: _Invocation | None = None
    custom: _FreeText | None = None  # in a history from OpenAI's own models
    id: str | None = None

    def __post_init__(self) -> None:
        if self.custom and not self.function:
            self.function = _Invocation(self.custom.name, {"input": self.custom.input})
        if not self.function:
            raise ValueError("a call needs its `function`")

    def to_call(self) -> ToolCall:
        assert self.function
        return self.function.to_call(self.id or "")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: object = None  # vLLM's and OpenRouter's name for it
    tool_calls: Annotated[list[_Call], MESSAGES_LIMIT] | None = None
    tool_call_id: str | None = None
    function_call: _Invocation | None = None

    def to_turn(self, field: str, is_new: bool) -> Turn:
        role = _ROLES.get(self.role, self.role)
        if self.content is None and role in ("system", "user"):
            raise InputError(f"{field}: it is missing")
        parts: list[Part]
        if isinstance(self.content, list):
            parts = [part.to_part(field) for part in self.content]
        else:
            parts = [self.content or self.refusal or ""]
        calls = []
        if role == "assistant":
            reasoning = self.reasoning if isinstance(self.reasoning, str) else ""
            parts.append(Reasoning(self.reasoning_content or reasoning))
            calls = self.tool_calls or ([_Call(self.function_call)] if self.function_call else [])
        tool_calls = tuple(call.to_call() for call in calls)
        call_id, name = self.tool_call_id or "", self.name or ""
        return Turn(role, parts, field, is_new, tool_calls, call_id, name)


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        parameters = self.parameters or _NO_PARAMETERS
        return Tool(self.name, self.description or "", parameters, bool(self.strict))


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None

    def to_tool(self, field: str) -> Tool:
        if self.type != "function" or self.function is None:
            raise InputError(f"{field}: this route takes only type function, with its `function`")
        return self.function.to_tool()


class _AllowedTools(Struct):
    tools: Annotated[list[_Tool], TOOLS_LIMIT]
    mode: Literal["auto", "required"] = "auto"


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class _Reasoning(Struct, frozen=True):
    """OpenRouter's form of `reasoning_effort` and `enable_thinking`."""

    effort: str | None = None
    enabled: bool | None = None


class ChatRequest(TextOptions, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1), MESSAGES_LIMIT]
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    n_probs: NumTopLogprobs = 0  # llama-server's name for those two
    add_generation_prompt: bool = True
    continue_final_message: bool | Literal["content", "reasoning_content"] = False
    parse_tool_calls: bool = True
    tools: Annotated[list[_Tool], TOOLS_LIMIT] = []
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[_Function], TOOLS_LIMIT] = []
    function_call: Literal["auto", "none"] | _Function = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    reasoning: _Reasoning | bool | str = _Reasoning()
    enable_thinking: bool | None = None
    reasoning_budget_tokens: Window = -1
    thinking_budget_tokens: Window = -1  # llama-server's older name for it
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    verbosity: Verbosity | None = None
    skip_special_tokens: bool = True
    timings_per_token: bool = False
    # OpenAI's own services, which are refused.
    audio: object = None
    moderation: object = None
    web_search_options: object = None

    def build_prompt(self, model: ServedModel) -> Prompt:
        return self.to_chat().prompt(model)

    def to_chat(self) -> Chat:
        for name in ("audio", "moderation", "web_search_options"):
            if getattr(self, name) is not None:
                raise InputError(f"{name}: this server does not support it; leave it out")
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs: it needs logprobs to be true")
        tools, tool_choice, forced_tool = self._tools()
        turns = [
            message.to_turn(f"messages[{index}].content", index == len(self.messages) - 1)
            for index, message in enumerate(self.messages)
        ]
        if self.continue_final_message:
            turns[-1] = self._as_prefill(turns[-1])
        return Chat(
            turns,
            tools,
            tool_choice,
            forced_tool,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            schema=self._schema(),
            grammar=self.compile_text_grammar(),
            template_variables=self._template_variables(),
            num_top_logprobs=self.n_probs or (self.top_logprobs if self.logprobs else None),
            shows_markers=not self.skip_special_tokens,
            reasoning_budget=max(self.reasoning_budget_tokens, self.thinking_budget_tokens),
            opens_turn=self.add_generation_prompt,
            parses_calls=self.parse_tool_calls,
            parses_reasoning=self.reasoning_format != "none",
            truncation=self.truncation,
            reports_progress=self.reports_progress,
        )

    def _as_prefill(self, turn: Turn) -> Turn:
        """Any final assistant message is a prefill. llama-server's clients may name the part."""
        if turn.role != "assistant" or turn.tool_calls:
            raise InputError("continue_final_message: it needs a last assistant message, no calls")
        *content, reasoning = turn.parts
        assert isinstance(reasoning, Reasoning)
        if self.continue_final_message == "reasoning_content":
            return turn._replace(parts=[f"{THINK}\n{reasoning.text}"])
        if self.continue_final_message == "content" and reasoning.text and not any(content):
            return turn._replace(parts=[with_reasoning("", reasoning.text)])
        return turn

    def _tools(self) -> tuple[list[Tool], Literal["auto", "none", "required"], str | None]:
        if self.tools and self.functions:
            raise InputError("functions: give either tools or functions")
        tools = [tool.to_tool(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        tools += [function.to_tool() for function in self.functions]
        choice = self.tool_choice if self.function_call == "auto" else self.function_call
        if isinstance(choice, str):
            return tools, choice, None
        if isinstance(choice, _Function):
            return tools, "required", choice.name
        if choice.allowed_tools is None:
            return tools, "required", choice.to_tool("tool_choice").name
        names = {tool.to_tool("tool_choice").name for tool in choice.allowed_tools.tools}
        return allowed_tools(tools, names), choice.allowed_tools.mode, None

    def _schema(self) -> Schema | None:
        if not (found := self.read_schema()):
            return None
        field, schema = found
        from_json_schema(schema, field)  # Compiled here so that an error names the request's field.
        return schema

    def _template_variables(self) -> dict[str, Any]:
        reasoning = self.reasoning
        if isinstance(reasoning, bool):
            reasoning = _Reasoning(enabled=reasoning)
        elif isinstance(reasoning, str):
            reasoning = _Reasoning(effort=reasoning)
        effort = self.reasoning_effort or reasoning.effort
        variables = template_variables(effort, self.verbosity)
        for switch in (reasoning.enabled, self.enable_thinking):
            if switch is not None:
                variables["enable_thinking"] = switch
        return variables | self.chat_template_kwargs


def template_variables(effort: str | None, verbosity: Verbosity | None) -> dict[str, Any]:
    thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return thinking | ({"verbosity": verbosity} if verbosity else {})
