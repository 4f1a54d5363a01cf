"""A conversation and the model's reply to it, in no dialect's words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from llama_serve.api.generation import Generation
from llama_serve.api.model import ServedModel
from llama_serve.api.options import Extras, Options
from llama_serve.errors import InputError
from llama_serve.jobs import Sampling
from llama_serve.text.grammar import from_json_schema
from llama_serve.text.prompts import Prompt
from llama_serve.text.reply import CallArguments as CallArguments
from llama_serve.text.reply import CallStart as CallStart
from llama_serve.text.reply import Reasoning as Reasoning
from llama_serve.text.reply import Text as Text
from llama_serve.text.template import Message, Tool, ToolCall


@dataclass(frozen=True)
class Ping:
    """Nothing has come for a while."""


Event = Text | Reasoning | CallStart | CallArguments | Ping


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None  # the reply must fit it
    grammar: str = ""  # from text/grammar.py
    template_variables: Mapping[str, object] = field(default_factory=dict)
    num_top_logprobs: int | None = None

    def prompt(self, model: ServedModel) -> Prompt:
        return model.text.prompts.from_messages(self.messages)


class ChatGeneration:
    """Making one checks the request."""

    def __init__(
        self, model: ServedModel, chat: Chat, options: Options, defaults: Sampling, choice: int = 0
    ) -> None:
        grammar = chat.grammar if chat.schema is None else from_json_schema(chat.schema, "schema")
        extras = Extras(grammar=grammar, num_top_logprobs=chat.num_top_logprobs, choice=choice)
        self.generation = Generation(model, chat.prompt(model), options, defaults, extras)
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []

    @property
    def content(self) -> str:
        return self.generation.text

    @property
    def finish(self) -> Literal["stop", "length", "tool_calls"]:
        return "length" if self.generation.stop_type == "limit" else "stop"

    def run(self) -> None:
        self.generation.run()

    def stream(self, ping_s: float | None = None) -> Iterator[Event]:
        for delta in self.generation.stream(ping_s):
            if delta.text:
                yield Text(delta.text)
            elif not delta.tokens:
                yield Ping()


def image_placeholder(is_last_message: bool, field: str) -> str:
    """Agents resend their history for ever, so only a new image is worth an error."""
    if is_last_message:
        raise InputError(f"{field}: this model cannot see images; send text only")
    return "[image omitted]"
