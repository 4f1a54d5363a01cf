"""The reasoning, text and calls that the chat routes would read from a model's raw reply."""

from collections.abc import Collection
from typing import Any

import flask
import msgspec

from llama_serve.api.core.catalog import ServedModel, needs
from llama_serve.api.dialects.openai.chat_request import ChatRequest
from llama_serve.api.http.body import Json, json_response, read_body, validate
from llama_serve.config.limits import check_json_size, check_limit
from llama_serve.errors import InputError
from llama_serve.text.fair_share import one_per_owner
from llama_serve.text.load import ModelText
from llama_serve.text.tokenizers.base import any_of
from llama_serve.text.tools.parser import CallArguments, CallStart, Part, ReplyParser, Text, merge

MAX_CHARS = 200_000
# Calls are looked for only in a chat that offers some tool.
_ANY_TOOL = {"type": "function", "function": {"name": "tool"}}


class _ReadRequest(msgspec.Struct):
    reply: str
    tools: list[Any] = []  # as in OpenAI's chat route
    enable_thinking: bool | None = None


@needs("chat")
def read_reply() -> flask.Response:
    model = flask.g.model
    if not isinstance(model, ServedModel):
        raise InputError(f"model: {model.name} runs on another server, which reads its replies")
    request = validate(read_body(), _ReadRequest)
    check_limit("reply", len(request.reply), "characters", MAX_CHARS)
    check_json_size("tools", request.tools)
    question = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": request.tools or [_ANY_TOOL],
        "enable_thinking": request.enable_thinking,
    }
    prepared = validate(question, ChatRequest).to_chat().prepare(model)
    parser = ReplyParser(prepared.form)
    with one_per_owner(len(request.reply)):
        parser.add(_as_decoded(model.text, request.reply, prepared.shown_markers))
        parser.flush()
    return json_response(
        {
            "model": model.name,
            "tool_syntax": prepared.form.syntax.name,
            "begins_in_reasoning": prepared.form.reasoning == "open",
            "parts": _describe(parser.parts),
            "has_unfinished_call": parser.num_whole_calls < parser.num_calls,
        }
    )


def _as_decoded(text: ModelText, reply: str, shown_ids: Collection[int]) -> str:
    """Cut the reply at its end token, and drop the control tokens that the parser never sees."""
    tokenizer, kept = text.tokenizer, []
    for piece in any_of(tokenizer.markers).split(reply):
        token = tokenizer.markers.get(piece)
        if token in text.end_ids:
            break
        if token not in tokenizer.hidden_ids or token in shown_ids:
            kept.append(piece)
    return "".join(kept)


def _describe(parts: list[Part]) -> list[Json]:
    described: list[Json] = []
    for part in merge(parts):
        if isinstance(part, CallStart):
            described.append(call := {"kind": "call", "name": part.name, "text": ""})
        elif isinstance(part, CallArguments):
            call["text"] += part.text
        else:
            kind = "text" if isinstance(part, Text) else "reasoning"
            described.append({"kind": kind, "text": part.text})
    return described
