"""llama-server's routes that generate nothing: /props, /slots and the tokenizer's."""

import flask
import msgspec

from llama_serve.api.errors import ApiError
from llama_serve.api.inputs import ChatRequest
from llama_serve.api.llama_cpp import DEFAULTS, describe_sampling
from llama_serve.api.model import FINGERPRINT, current_model
from llama_serve.api.options import check_token_ids, read_request
from llama_serve.api.wire import json_response, read_body, validate

routes = flask.Blueprint("llama_cpp_info", __name__)


@routes.get("/props")
def props() -> flask.Response:
    model = current_model()
    limits = model.limits
    params = describe_sampling(model.default_sampling(DEFAULTS), model.settings.max_gen_len or -1)
    return json_response(
        {
            "default_generation_settings": {"n_ctx": limits.max_seq_len, "params": params},
            "total_slots": limits.max_batch_size,
            "model_alias": model.name,
            "model_path": model.folder,
            "chat_template": model.text.prompts.template.source,
            "modalities": {"vision": False, "audio": False},
            "build_info": FINGERPRINT,
            "backend": limits.backend,
            "ranks": limits.num_ranks,
            "dtype": limits.dtype,
            "kv_cache_tokens": limits.kv_cache_tokens,
        }
    )


@routes.get("/slots")
def slots() -> flask.Response:
    """A slot is a place in the batch. It keeps nothing, so only the number of busy ones counts."""
    model = current_model()
    limits, num_jobs = model.limits, model.link.num_jobs
    if flask.request.args.get("fail_on_no_slot") and num_jobs >= limits.max_batch_size:
        raise ApiError(503, "no slot available")
    slot = {"n_ctx": limits.max_seq_len, "speculative": False}
    return json_response(
        [{"id": i, **slot, "is_processing": i < num_jobs} for i in range(limits.max_batch_size)]
    )


@routes.post("/slots/<int:_slot>")
@routes.post("/props")
def not_supported(_slot: int = 0) -> flask.Response:
    raise ApiError(501, f"This server does not support POST {flask.request.path}")


class _TokenizeRequest(msgspec.Struct):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


@routes.post("/tokenize")
def tokenize() -> flask.Response:
    tokenizer, request = current_model().text.tokenizer, validate(read_body(), _TokenizeRequest)
    text = request.content if request.parse_special else tokenizer.quote(request.content)
    tokens = tokenizer.encode(text)
    if request.add_special:
        tokens = tokenizer.with_bos(tokens)
    if not request.with_pieces:
        return json_response({"tokens": tokens})
    pieces = [{"id": token, "piece": _text_or_bytes(tokenizer.piece(token))} for token in tokens]
    return json_response({"tokens": pieces})


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


class _DetokenizeRequest(msgspec.Struct):
    tokens: list[int] = []


@routes.post("/detokenize")
def detokenize() -> flask.Response:
    model, request = current_model(), validate(read_body(), _DetokenizeRequest)
    check_token_ids(model, request.tokens, "tokens")
    return json_response({"content": model.text.tokenizer.decode(request.tokens)})


@routes.post("/apply-template")
def apply_template() -> flask.Response:
    return json_response({"prompt": read_request(ChatRequest).build_prompt(current_model()).text})
