"""The bodies of requests to Ollama's /api/chat and /api/generate, and what they ask for."""

import json
from collections import deque
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from llama_serve.api.core.chat import Chat, image_placeholder
from llama_serve.api.core.options import NumTopLogprobs, Options, TokenLimit
from llama_serve.api.core.unsupported import refuse_unsupported
from llama_serve.api.http.body import Json, validate
from llama_serve.config.limits import MESSAGES_LIMIT, TOOLS_LIMIT
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Message, Tool, ToolCall
from llama_serve.text.grammar.compile import ANY_OBJECT


class _Options(Options, kw_only=True):
    """Those that say how to load a model, such as num_ctx, were settled by the server's flags."""

    num_predict: TokenLimit | None = None


class _Holder(Struct):
    options: _Options


class _Request(Struct, kw_only=True):
    stream: bool = True
    options: Json = {}
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None  # or a level, such as "high"
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0

    @property
    def schema(self) -> Json | None:
        if isinstance(self.format, dict):
            return self.format or None
        return ANY_OBJECT if self.format else None

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def to_options(self) -> Options:
        given = {name: value for name, value in self.options.items() if value is not None}
        refuse_unsupported(given)
        options = validate({"options": given}, _Holder).options
        return msgspec.structs.replace(options, n_predict=options.num_predict)

    def _chat(self, messages: list[Message], tools: list[Tool]) -> Chat:
        variables: Json = {} if self.think is None else {"enable_thinking": bool(self.think)}
        if isinstance(self.think, str):
            variables["reasoning_effort"] = self.think
        return Chat(
            messages,
            tools,
            schema=self.schema,
            template_variables=variables,
            num_top_logprobs=self.num_top_logprobs,
        )


class _Function(Struct):
    """A tool's definition, or a call of it."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: Json | None = None


class _Wrapper(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "user", "assistant", "tool", "thinking"]  # the last is Continue's
    content: str | None = None
    thinking: str | None = None
    images: list[object] | None = None
    tool_calls: Annotated[list[_Wrapper], MESSAGES_LIMIT] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None


class ChatRequest(_Request, kw_only=True):
    messages: Annotated[list[_Message], MESSAGES_LIMIT] = []
    tools: Annotated[list[_Wrapper], TOOLS_LIMIT] = []

    def to_chat(self) -> Chat:
        tools = [
            Tool(function.name, function.description or "", function.parameters or ANY_OBJECT)
            for function in (tool.function for tool in self.tools)
        ]
        if not (messages := list(self._conversation())):
            raise InputError("messages: there are only thoughts")
        return self._chat(messages, tools)

    def _conversation(self) -> Iterator[Message]:
        """Calls and results may come without ids. Then they pair up by name and by order."""
        thought = ""
        waiting: dict[str | None, deque[str]] = {}  # ids by the tool's name, and all under None
        for index, item in enumerate(self.messages):
            text = item.content or ""
            if item.images:
                is_last = index == len(self.messages) - 1
                text += "\n" + image_placeholder(is_last, f"messages[{index}].images")
            if item.role == "tool":
                ids = waiting.get(item.tool_name or None)
                call_id = item.tool_call_id or (ids.popleft() if ids else "")
                yield Message("tool", text, tool_call_id=call_id)
            elif item.role != "thinking":
                calls = tuple(_calls(item, index))
                waiting = {None: deque(call.id for call in calls)}
                for call in calls:
                    waiting.setdefault(call.name, deque()).append(call.id)
                yield Message(item.role, text, calls, reasoning=item.thinking or thought)
            thought = text if item.role == "thinking" else ""


class GenerateRequest(_Request, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[object] = []
    template: str = ""
    context: list[int] = []

    def refuse_unsupported(self) -> None:
        if self.images:
            image_placeholder(True, "images")
        if self.template:
            raise InputError("template: render the prompt yourself and send it with raw")
        if self.context:
            raise InputError("context: send the conversation to /api/chat instead")
        if self.system and (self.raw or self.suffix):
            raise InputError("system: it has no place in a prompt with raw or suffix")

    def to_chat(self) -> Chat:
        system = [Message("system", self.system)] if self.system else []
        return self._chat([*system, Message("user", self.prompt)], [])


def _calls(message: _Message, place: int) -> Iterator[ToolCall]:
    for number, call in enumerate(message.tool_calls or ()):
        arguments = json.dumps(call.function.arguments or {}, ensure_ascii=False)
        # Mistral's templates insist on nine letters or digits.
        yield ToolCall(call.id or f"c{place:05}{number:03}", call.function.name, arguments)
