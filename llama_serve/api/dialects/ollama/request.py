"""The bodies of requests to Ollama's /api/chat and /api/generate, and what they ask for."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from llama_serve.api.core.chat import Chat
from llama_serve.api.core.conversation import ImageSource, Part, Reasoning, Turn
from llama_serve.api.core.options import NumTopLogprobs, Options, TokenLimit
from llama_serve.api.core.unsupported import refuse_unsupported, without_blanks
from llama_serve.api.http.body import Json, validate
from llama_serve.config.limits import MAX_TOKEN_IDS, MESSAGES_LIMIT, TOOLS_LIMIT
from llama_serve.errors import InputError
from llama_serve.text.chat.messages import Tool, ToolCall
from llama_serve.text.grammar.compile import ANY_OBJECT
from llama_serve.text.grammar.loosen import enforceable_part

_ROLES = ("system", "user", "assistant", "tool", "thinking")  # Continue sends "thinking"
_IMAGE_TAG = re.compile(r"\[img-([0-9]{1,9})\]")


class _Options(Options, kw_only=True):
    """Ollama's `options`. Those for loading, such as num_ctx, are ignored: flags have set them."""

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
            return enforceable_part(self.format, "format") if self.format else None
        return ANY_OBJECT if self.format else None

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def to_options(self) -> Options:
        given = {name: value for name, value in self.options.items() if value is not None}
        refuse_unsupported(given, honoured=_Options.__struct_fields__)
        options = validate({"options": without_blanks(given)}, _Holder).options
        return msgspec.structs.replace(options, n_predict=options.num_predict)

    def _chat(self, turns: list[Turn], tools: list[Tool]) -> Chat:
        variables: Json = {} if self.think is None else {"enable_thinking": bool(self.think)}
        if isinstance(self.think, str):
            variables["reasoning_effort"] = self.think
        return Chat(
            turns,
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

    def to_call(self) -> ToolCall:
        arguments = json.dumps(self.function.arguments or {}, ensure_ascii=False)
        return ToolCall(self.id or "", self.function.name, arguments)


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[object] | None = None
    tool_calls: Annotated[list[_Wrapper], MESSAGES_LIMIT] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None

    def __post_init__(self) -> None:
        self.role = self.role.lower()
        if self.role not in _ROLES:
            raise ValueError(f"its role must be one of {', '.join(_ROLES)}")


class ChatRequest(_Request, kw_only=True):
    messages: Annotated[list[_Message], MESSAGES_LIMIT] = []
    tools: Annotated[list[_Wrapper], TOOLS_LIMIT] = []

    def to_chat(self) -> Chat:
        tools = [
            Tool(function.name, function.description or "", function.parameters or ANY_OBJECT)
            for function in (tool.function for tool in self.tools)
        ]
        if not (turns := list(self._conversation())):
            raise InputError("messages: each has the role thinking")
        return self._chat(turns, tools)

    def _conversation(self) -> Iterator[Turn]:
        reasoning = ""  # from a message with the role "thinking", for the next message
        for index, item in enumerate(self.messages):
            if item.role != "thinking":
                yield Turn(
                    item.role,
                    [*_content(item.content, item.images), Reasoning(item.thinking or reasoning)],
                    f"messages[{index}].images",
                    is_new=index == len(self.messages) - 1,
                    tool_calls=tuple(call.to_call() for call in item.tool_calls or ()),
                    tool_call_id=item.tool_call_id or "",
                    name=item.tool_name or "",
                )
            reasoning = item.content or "" if item.role == "thinking" else ""


class GenerateRequest(_Request, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[object] = []
    template: str = ""
    context: Annotated[list[int], Meta(max_length=MAX_TOKEN_IDS)] = []

    def refuse_unsupported(self) -> None:
        if self.images and self.suffix:
            raise InputError("images: they have no place in a prompt with suffix")
        if self.template:
            raise InputError("template: render the prompt yourself and send it with raw")
        if self.context and (self.raw or self.suffix):
            raise InputError("context: it has no place in a prompt with raw or suffix")
        if self.system and (self.raw or self.suffix):
            raise InputError("system: it has no place in a prompt with raw or suffix")

    def to_chat(self) -> Chat:
        system = [Turn("system", [self.system])] if self.system else []
        return self._chat([*system, self.user_turn(self.prompt)], [])

    def user_turn(self, text: str) -> Turn:
        return Turn("user", _content(text, self.images), "images", is_new=True)

    def split_raw_prompt(self) -> tuple[list[str], list[ImageSource]]:
        """The texts around the images. As in Ollama, [img-0] places the first image, and so on."""
        sources, pieces = [*map(ImageSource.of, self.images)], _IMAGE_TAG.split(self.prompt)
        if len(pieces) == 1:
            return [""] * len(sources) + pieces, sources
        numbers = [*map(int, pieces[1::2])]
        if {*numbers} != {*range(len(sources))}:
            raise InputError(f"prompt: it must place each of [img-0] to [img-{len(sources) - 1}]")
        return pieces[::2], [sources[number] for number in numbers]


def _content(text: str | None, images: list[object] | None) -> list[Part]:
    """As in Ollama, a message's images come before its text."""
    return [*map(ImageSource.of, images or ()), text or ""]
