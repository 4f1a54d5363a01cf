"""llama-server's routes that generate nothing: /props, /slots and the tokenizer's."""

import flask
import msgspec

from llama_serve.api.core.catalog import FINGERPRINT, LocalModel, ServedModel, current_model, needs
from llama_serve.api.core.embedding import EncoderModel
from llama_serve.api.core.inputs import MEDIA_MARKER, TextOrIds, encode_parts
from llama_serve.api.core.options import check_token_ids, read_request
from llama_serve.api.dialects.llama_cpp.completion import (
    DEFAULTS,
    CompletionOptions,
    describe_settings,
)
from llama_serve.api.dialects.openai.chat_request import ChatRequest
from llama_serve.api.http.body import json_response, read_body, validate
from llama_serve.api.http.errors import ApiError
from llama_serve.config.limits import MAX_SPELLED_TOKENS, check_limit
from llama_serve.errors import InputError
from llama_serve.text.tokenizers.base import Tokenizer
from llama_serve.text.tokenizers.pairs import EncoderText

routes = flask.Blueprint("llama_cpp_info", __name__)


@routes.get("/props")
@needs("any")
def props() -> flask.Response:
    model: LocalModel = flask.g.model
    limits, sampling = model.limits, DEFAULTS
    text = dict.fromkeys(("chat_template", "tool_syntax", "bos_token", "eos_token"), "")
    if isinstance(model, ServedModel):
        sampling, tokenizer = model.default_sampling(DEFAULTS), model.text.tokenizer
        text = {
            "chat_template": model.text.prompts.template.source,
            "tool_syntax": model.text.prompts.template.tool_syntax.name,
            "bos_token": _spell(tokenizer, tokenizer.bos_id),
            "eos_token": _spell(tokenizer, tokenizer.eos_id),
        }
    params = describe_settings(sampling, model.settings.max_gen_len or -1, CompletionOptions())
    return json_response(
        {
            "default_generation_settings": {"n_ctx": limits.max_seq_len, "params": params},
            "total_slots": limits.max_batch_size,
            "model_alias": model.name,
            "model_path": model.folder,
            **text,
            "modalities": {"vision": model.sees_images, "audio": False},
            "media_marker": MEDIA_MARKER,
            "build_info": FINGERPRINT,
            "endpoint_slots": model.settings.slots,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "ui": model.settings.ui,
            "is_sleeping": False,
            "backend": limits.backend,
            "ranks": limits.num_ranks,
            "rank_ids": [each.rank for each in limits.slices],
            "stages": limits.num_stages,
            "dtype": limits.dtype,
            "quantization": limits.quantization,
            "kv_cache_tokens": limits.kv_cache_tokens,
            "kv_dtype": limits.kv_dtype or limits.dtype,
        }
    )


def _spell(tokenizer: Tokenizer, token: int | None) -> str:
    return "" if token is None else tokenizer.decode([token])


@routes.get("/slots")
@needs("any")
def slots() -> flask.Response:
    """List a slot for each place in the batch. Slots hold no state; only the busy count is real."""
    model: LocalModel = flask.g.model
    limits, num_jobs = model.limits, model.link.count_jobs(model.index)
    if flask.request.args.get("fail_on_no_slot") and num_jobs >= limits.max_batch_size:
        raise ApiError(503, "no slot available")
    slot = {"n_ctx": limits.max_seq_len, "speculative": model.settings.draft_tokens > 0}
    return json_response(
        [{"id": i, **slot, "is_processing": i < num_jobs} for i in range(limits.max_batch_size)]
    )


@routes.post("/slots/<int:_slot>")
@routes.post("/props")
def not_supported(_slot: int = 0) -> flask.Response:
    raise ApiError(501, f"This server does not support POST {flask.request.path}")


class _TokenizeRequest(msgspec.Struct):
    content: TextOrIds = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


@routes.post("/tokenize")
@needs("any")
def tokenize() -> flask.Response:
    model, request = flask.g.model, validate(read_body(), _TokenizeRequest)
    tokens, tokenizer = _encode(model, request), _tokenizer_of(model)
    if not request.with_pieces:
        return json_response({"tokens": tokens})
    check_limit("content", len(tokens), "tokens with_pieces", MAX_SPELLED_TOKENS)
    pieces = [{"id": token, "piece": _text_or_bytes(tokenizer.piece(token))} for token in tokens]
    return json_response({"tokens": pieces})


def _encode(model: ServedModel | EncoderModel, request: _TokenizeRequest) -> list[int]:
    content = request.content
    if isinstance(model, ServedModel):
        parts = [content] if isinstance(content, str) else content
        return encode_parts(model, parts, "content", request.add_special, request.parse_special)
    if not isinstance(content, str) or not request.parse_special:
        raise InputError(f"content: {model.name} takes one text, and always has parse_special")
    encoder = model.encoder
    tokens = encoder.encode(content)
    return encoder.opening + tokens + encoder.closing if request.add_special else tokens


def _tokenizer_of(model: ServedModel | EncoderModel) -> Tokenizer | EncoderText:
    return model.text.tokenizer if isinstance(model, ServedModel) else model.encoder


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


class _DetokenizeRequest(msgspec.Struct):
    tokens: list[int] = []


@routes.post("/detokenize")
@needs("any")
def detokenize() -> flask.Response:
    model, request = flask.g.model, validate(read_body(), _DetokenizeRequest)
    check_limit("tokens", len(request.tokens), "tokens", MAX_SPELLED_TOKENS)
    check_token_ids(model, request.tokens, "tokens")
    return json_response({"content": _tokenizer_of(model).decode(request.tokens)})


@routes.post("/apply-template")
@needs("chat")
def apply_template() -> flask.Response:
    return json_response({"prompt": read_request(ChatRequest).build_prompt(current_model()).text})
