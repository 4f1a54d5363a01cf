"""The two shapes in which the dialects receive a prompt: `prompt` and `messages`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from llama_serve.api.model import ServedModel
from llama_serve.api.options import Options, check_token_ids
from llama_serve.errors import InputError
from llama_serve.text.prompts import Prompt
from llama_serve.text.template import Message


class TextRequest(Options, kw_only=True):
    prompt: str | list[int | str | list[int]]
    raw: bool = False

    def build_prompt(self, model: ServedModel) -> Prompt:
        prompts, given = model.text.prompts, self.prompt
        if isinstance(given, list) and len(given) == 1 and not isinstance(given[0], int):
            single: str | list[int] = given[0]  # a batch of one
        elif isinstance(given, list):
            single = [item for item in given if isinstance(item, int)]
            if len(single) < len(given):
                raise InputError("prompt: send one string or one list of token ids")
        else:
            single = given
        if isinstance(single, str):
            return prompts.from_raw_text(single) if self.raw else prompts.from_text(single)
        check_token_ids(model, single, "prompt")
        return prompts.from_tokens(single)


class _Part(Struct):
    type: str
    text: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    tool_calls: list[object] | None = None
    function_call: object = None

    def to_message(self, field: str) -> Message:
        if self.tool_calls or self.function_call:
            raise InputError(f"{field}: this server does not support tool_calls")
        if self.content is None and self.role != "assistant":
            raise InputError(f"{field}.content: it is missing")
        content = self.content or ""
        if isinstance(content, list):
            if any(part.type != "text" or part.text is None for part in content):
                raise InputError(f"{field}.content: this model takes only parts of type text")
            content = "\n".join(part.text or "" for part in content)
        return Message("system" if self.role == "developer" else self.role, content)


class ChatRequest(Options, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]

    def build_prompt(self, model: ServedModel) -> Prompt:
        messages = [item.to_message(f"messages[{i}]") for i, item in enumerate(self.messages)]
        return model.text.prompts.from_messages(messages)
