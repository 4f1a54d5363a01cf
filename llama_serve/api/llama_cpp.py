"""llama-server's own dialect: /completion, /props and the tokenizer's routes."""

import math
from collections.abc import Iterator

import flask
import msgspec

from llama_serve.api.generation import Generation
from llama_serve.api.inputs import ChatRequest, TextRequest
from llama_serve.api.model import current_model
from llama_serve.api.options import check_token_ids, read_request
from llama_serve.api.wire import Json, event_response, json_response, read_body, validate
from llama_serve.jobs import Sampling

DEFAULTS = Sampling(top_k=40, min_p=0.05)

routes = flask.Blueprint("llama_cpp", __name__)


@routes.post("/completion")
@routes.post("/completions")
def completion() -> flask.Response:
    model, request = current_model(), read_request(TextRequest)
    generation = Generation(model, request.build_prompt(model), request, DEFAULTS)
    if request.stream:
        return event_response(_events(generation))
    generation.run()
    tokens = generation.tokens if request.return_tokens else []
    return json_response(_final(generation, generation.text, tokens))


def _events(generation: Generation) -> Iterator[Json]:
    for text, tokens, _ in generation.stream():
        yield _event(generation, text, tokens, stop=False)
    yield _final(generation, "", [])


def _event(generation: Generation, text: str, tokens: list[int], stop: bool) -> Json:
    return {
        "index": 0,
        "content": text,
        "tokens": tokens,
        "stop": stop,
        "id_slot": -1,  # requests share one paged cache, and none owns a slot
        "tokens_predicted": len(generation.tokens),
        "tokens_evaluated": len(generation.prompt.tokens),
    }


def _final(generation: Generation, text: str, tokens: list[int]) -> Json:
    job, options = generation.job, generation.options
    asked = {"stop": options.stops, "ignore_eos": options.ignore_eos, "stream": options.stream}
    num_tokens = len(job.prompt) + len(generation.tokens)
    return _event(generation, text, tokens, stop=True) | {
        "model": generation.model.name,
        "generation_settings": _params(job.sampling, job.max_tokens) | asked,
        "prompt": generation.prompt.text,
        "prompt_format": generation.prompt.format,
        "has_new_line": "\n" in generation.text,
        "truncated": generation.stop_type == "limit"
        and num_tokens == generation.model.limits.max_seq_len,
        "stop_type": generation.stop_type,
        "stopping_word": generation.stopping_word,
        "tokens_cached": num_tokens - bool(generation.tokens),  # the last token is never run
        "timings": generation.timings(),
    }


def _params(sampling: Sampling, max_tokens: int) -> Json:
    return msgspec.structs.asdict(sampling) | {
        "logit_bias": [
            {"token": token, "bias": bias if bias > -math.inf else None}
            for token, bias in sampling.logit_bias.items()
        ],
        "seed": 2**32 - 1 if sampling.seed is None else sampling.seed,
        "n_predict": max_tokens,
        "max_tokens": max_tokens,
    }


@routes.get("/props")
def props() -> flask.Response:
    model = current_model()
    limits = model.limits
    params = _params(model.default_sampling(DEFAULTS), model.settings.max_gen_len or -1)
    return json_response(
        {
            "default_generation_settings": {"n_ctx": limits.max_seq_len, "params": params},
            "total_slots": limits.max_batch_size,
            "model_alias": model.name,
            "model_path": model.folder,
            "chat_template": model.text.prompts.template.source,
            "modalities": {"vision": False, "audio": False},
            "backend": limits.backend,
            "ranks": limits.num_ranks,
            "dtype": limits.dtype,
            "kv_cache_tokens": limits.kv_cache_tokens,
        }
    )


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
