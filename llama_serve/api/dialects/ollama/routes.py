"""Ollama's dialect: chat and generate, whole or as lines of JSON, and what it says of models."""

import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

import flask

from llama_serve.api.core.catalog import ServedModel, current_model, needs
from llama_serve.api.core.chat import ChatGeneration, Ping
from llama_serve.api.core.content_blocks import stream_blocks
from llama_serve.api.core.generation import Generation
from llama_serve.api.core.options import Extras
from llama_serve.api.core.vision.turns import read_new_images
from llama_serve.api.dialects.ollama.context import context_after, continue_context
from llama_serve.api.dialects.ollama.request import ChatRequest, GenerateRequest
from llama_serve.api.dialects.openai.logprobs import logprob_entries
from llama_serve.api.http.body import Json, json_response, read_body, validate
from llama_serve.api.http.errors import ApiError, ContextOverflowError
from llama_serve.api.http.streams import JSON_LINES
from llama_serve.errors import InputError
from llama_serve.ipc.messages import Sampling
from llama_serve.text.grammar.compile import from_json_schema

DEFAULTS = Sampling(top_k=40)
_AT_ONCE = (0, "0", "0s", "0m")  # values of keep_alive that ask to unload the model

# Puts some of a reply ("content", "thinking", "tool_calls") where the route's clients look.
Wrap = Callable[[Json], Json]

routes = flask.Blueprint("ollama", __name__)


@routes.post("/api/chat")
@needs("chat")
def chat() -> flask.Response:
    model, request = current_model(), validate(read_body(), ChatRequest)
    if not request.messages:
        return _loaded(model, request, _as_message)
    reply = ChatGeneration(model, request.to_chat(), request.to_options(), DEFAULTS)
    return _respond(reply.generation, _parts(reply), request.stream, _as_message)


@routes.post("/api/generate")
@needs("chat")
def generate() -> flask.Response:
    model, request = current_model(), validate(read_body(), GenerateRequest)
    request.refuse_unsupported()
    if not (request.prompt or request.suffix or request.images):
        return _loaded(model, request, _as_response)
    if request.raw or request.suffix:
        generation = _continuation(model, request)
        parts = ({"content": delta.text} for delta in generation.stream() if delta.text)
        return _respond(generation, parts, request.stream, _as_response)
    prepared = continue_context(model, request) if request.context else None
    options = request.to_options()
    reply = ChatGeneration(model, request.to_chat(), options, DEFAULTS, prepared=prepared)
    return _respond(reply.generation, _parts(reply), request.stream, _as_response, has_context=True)


def error_body(error: ApiError) -> Json:
    if isinstance(error, ContextOverflowError):  # in the words that Ollama's clients look for
        return {"error": f"the input length exceeds the context length: {error}"}
    return {"error": str(error)}


def _as_message(part: Json) -> Json:
    return {"message": {"role": "assistant", "content": ""} | part}


def _as_response(part: Json) -> Json:
    thinking = {"thinking": part["thinking"]} if "thinking" in part else {}
    return {"response": part.get("content", "")} | thinking


def _continuation(model: ServedModel, request: GenerateRequest) -> Generation:
    prompts, schema = model.text.prompts, request.schema
    if request.suffix:
        prompt = prompts.from_infill(request.prompt, request.suffix)
    elif request.images:
        texts, sources = request.split_raw_prompt()
        prompt = prompts.from_texts_and_images(texts, read_new_images(model, sources, "images"))
    else:  # Continue's raw prompts are in the format of the model that it believes is here.
        prompt = prompts.from_text(request.prompt)
    grammar = "" if schema is None else from_json_schema(schema, "format")
    extras = Extras(grammar=grammar, num_top_logprobs=request.num_top_logprobs)
    return Generation(model, prompt, request.to_options(), DEFAULTS, extras)


def _parts(reply: ChatGeneration) -> Iterator[Json]:
    """The reply's pieces. A call is sent whole, with an object for its arguments, or not at all."""
    num_calls = 0
    for change, block in (step for step in stream_blocks(reply) if not isinstance(step, Ping)):
        if block.kind != "call":
            if change == "grow":
                yield {"content" if block.kind == "text" else "thinking": block.pieces[-1]}
        elif change == "close" and (arguments := block.arguments) is not None:
            function = {"index": num_calls, "name": block.name, "arguments": arguments}
            yield {"tool_calls": [{"id": block.call_id, "function": function}]}
            num_calls += 1


def _loaded(
    model: ServedModel, request: ChatRequest | GenerateRequest, wrap: Wrap
) -> flask.Response:
    """Answer an empty request, which asks Ollama to load the model or to unload it."""
    if request.keep_alive in _AT_ONCE:
        raise InputError("keep_alive: only a model that loads on demand can be unloaded so")
    line = _stamp(model) | wrap({}) | {"done": True, "done_reason": "load"}
    return JSON_LINES.respond([line], error_body) if request.stream else json_response(line)


def _respond(
    generation: Generation,
    parts: Iterable[Json],
    stream: bool,
    wrap: Wrap,
    has_context: bool = False,
) -> flask.Response:
    lines = _lines(generation, parts, wrap, not stream, has_context)
    if stream:
        return JSON_LINES.respond(lines, error_body)
    (line,) = lines
    return json_response(line)


def _lines(
    generation: Generation, parts: Iterable[Json], wrap: Wrap, is_whole: bool, has_context: bool
) -> Iterator[Json]:
    started_ns, num_reported = time.monotonic_ns(), 0

    def line(part: Json, done: bool) -> Json:
        nonlocal num_reported
        logprobs, num_reported = _logprobs(generation, num_reported), len(generation.logprobs)
        return _stamp(generation.model) | wrap(part) | {"done": done} | logprobs

    if not is_whole:
        yield from (line(part, done=False) for part in parts)
    last = line(_join(parts) if is_whole else {}, done=True)
    if has_context:
        last["context"] = context_after(generation)
    timings = generation.timings()
    yield last | {
        "done_reason": "length" if generation.stop_type == "limit" else "stop",
        "total_duration": time.monotonic_ns() - started_ns,
        "load_duration": 0,
        "prompt_eval_count": len(generation.prompt.tokens),
        # Clients divide by these two.
        "prompt_eval_duration": max(round(1e6 * timings["prompt_ms"]), 1),
        "eval_count": len(generation.tokens),
        "eval_duration": max(round(1e6 * timings["predicted_ms"]), 1),
    }


def _join(parts: Iterable[Json]) -> Json:
    pieces: Json = {}
    for part in parts:
        for key, value in part.items():
            pieces.setdefault(key, []).extend(value if key == "tool_calls" else [value])
    return {key: value if key == "tool_calls" else "".join(value) for key, value in pieces.items()}


def _stamp(model: ServedModel) -> Json:
    return {"model": model.name, "created_at": datetime.now(UTC)}


def _logprobs(generation: Generation, start: int) -> Json:
    entries = logprob_entries(generation, generation.tokens[start:], generation.logprobs[start:])
    return {"logprobs": entries} if entries else {}
