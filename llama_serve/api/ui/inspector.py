"""What /completion would make of a prompt, without running it."""

from itertools import groupby

import flask
import msgspec

from llama_serve.api.core.catalog import ServedModel, needs
from llama_serve.api.http.body import Json, json_response, read_body, validate
from llama_serve.config.limits import MAX_SPELLED_TOKENS, check_limit
from llama_serve.errors import InputError
from llama_serve.text.chat.foreign_formats import Conversation
from llama_serve.text.chat.infill_formats import Infill
from llama_serve.text.tokenizers.base import Tokenizer


class _InspectRequest(msgspec.Struct):
    prompt: str


@needs("chat")
def inspect() -> flask.Response:
    model = flask.g.model  # The route is in no dialect, so a gateway does not pass it on.
    if not isinstance(model, ServedModel):
        raise InputError(f"model: {model.name} runs on another server, which builds its prompts")
    text = validate(read_body(), _InspectRequest).prompt
    prompt = model.text.prompts.from_text(text)  # One that overflows the context is shown too.
    check_limit("prompt", len(prompt.tokens), "tokens", MAX_SPELLED_TOKENS)
    return json_response(
        {
            "model": model.name,
            "format": prompt.format,
            **_describe(prompt.reading),
            "pieces": _pieces(model.text.tokenizer, prompt.tokens),
            "num_tokens": len(prompt.tokens),
            "max_seq_len": model.max_seq_len,
        }
    )


def _describe(reading: Infill | Conversation | None) -> Json:
    if reading is None:
        return {}
    if isinstance(reading, Infill):
        return {"infill": reading}
    messages = (turn.message for turn in reading.turns)
    return {"messages": [{"role": each.role, "content": each.content} for each in messages]}


def _pieces(tokenizer: Tokenizer, tokens: list[int]) -> list[Json]:
    """Split a prompt into control tokens and the texts between them. A quoted marker is text."""
    pieces: list[Json] = []
    for is_control, run in groupby(tokens, tokenizer.marker_ids.__contains__):
        if is_control:
            pieces += [{"text": tokenizer.piece(token).decode(), "id": token} for token in run]
        else:
            pieces.append({"text": b"".join(map(tokenizer.piece, run)).decode(errors="replace")})
    return pieces
