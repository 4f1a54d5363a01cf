"""OpenAI's dialect: chat completions, text completions and the list of models."""

import secrets
import time
from collections.abc import Callable, Iterator

import flask
import msgspec

from llama_serve.api.generation import Generation
from llama_serve.api.inputs import ChatRequest, TextRequest
from llama_serve.api.model import current_model
from llama_serve.api.options import read_request
from llama_serve.api.wire import Json, event_response, json_response
from llama_serve.jobs import Sampling

DEFAULTS = Sampling()
DONE = b"data: [DONE]\n\n"

routes = flask.Blueprint("openai", __name__)


class _StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class _ChatRequest(ChatRequest, kw_only=True):
    stream_options: _StreamOptions = _StreamOptions()


class _TextRequest(TextRequest, kw_only=True):
    stream_options: _StreamOptions = _StreamOptions()


@routes.post("/v1/chat/completions")
@routes.post("/chat/completions")
def chat_completions() -> flask.Response:
    model, request = current_model(), read_request(_ChatRequest)
    generation = Generation(model, request.build_prompt(model), request, DEFAULTS)
    if not request.stream:
        generation.run()
        message = {"role": "assistant", "content": generation.text}
        return _whole(generation, _envelope("chatcmpl", "chat.completion"), {"message": message})
    chunks = _chunks(
        generation,
        _envelope("chatcmpl", "chat.completion.chunk"),
        request.stream_options,
        wrap=lambda text: {"delta": {"content": text} if text else {}},
        opening={"delta": {"role": "assistant", "content": ""}},
    )
    return event_response(chunks, DONE)


@routes.post("/v1/completions")
def completions() -> flask.Response:
    model, request = current_model(), read_request(_TextRequest)
    generation = Generation(model, request.build_prompt(model), request, DEFAULTS)
    envelope = _envelope("cmpl", "text_completion")
    if not request.stream:
        generation.run()
        return _whole(generation, envelope, {"text": generation.text})
    chunks = _chunks(generation, envelope, request.stream_options, lambda text: {"text": text})
    return event_response(chunks, DONE)


@routes.get("/v1/models")
@routes.get("/models")
def models() -> flask.Response:
    model = current_model()
    limits = model.limits
    entry = {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "llama_serve",
        "meta": {
            "n_ctx": limits.max_seq_len,
            "n_ctx_train": limits.trained_seq_len,
            "n_vocab": limits.vocab_size,
        },
    }
    return json_response({"object": "list", "data": [entry]})


def _envelope(id_prefix: str, kind: str) -> Json:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": current_model().name,
    }


def _reply(envelope: Json, content: Json, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
    return {**envelope, "choices": [choice]}


def _whole(generation: Generation, envelope: Json, content: Json) -> flask.Response:
    reply = _reply(envelope, content, _finish_reason(generation))
    if generation.options.return_tokens:
        reply["tokens"] = generation.tokens
    return json_response(reply | {"usage": _usage(generation), "timings": generation.timings()})


def _chunks(
    generation: Generation,
    envelope: Json,
    options: _StreamOptions,
    wrap: Callable[[str], Json],  # a piece of text, as this route's choices carry it
    opening: Json | None = None,
) -> Iterator[Json]:
    if opening:
        yield _reply(envelope, opening)
    for text, tokens, _ in generation.stream():
        if generation.options.return_tokens:
            yield _reply(envelope, wrap(text)) | {"tokens": tokens}
        elif text:
            yield _reply(envelope, wrap(text))
    last = _reply(envelope, wrap(""), _finish_reason(generation))
    if options.include_usage:
        yield last
        last = envelope | {"choices": [], "usage": _usage(generation)}
    yield last | {"timings": generation.timings()}


def _finish_reason(generation: Generation) -> str:
    return "length" if generation.stop_type == "limit" else "stop"


def _usage(generation: Generation) -> Json:
    num_prompt_tokens, num_generated = len(generation.prompt.tokens), len(generation.tokens)
    return {
        "prompt_tokens": num_prompt_tokens,
        "completion_tokens": num_generated,
        "total_tokens": num_prompt_tokens + num_generated,
        "prompt_tokens_details": {"cached_tokens": generation.num_cached_tokens},
    }
