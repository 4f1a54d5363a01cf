"""OpenAI's list of models, and the list of engines that came before it."""

import flask

from llama_serve.api.core.catalog import LocalModel, Model, current_catalog, describe_state
from llama_serve.api.dialects.anthropic import models as anthropic
from llama_serve.api.http.body import Json, json_response

OWNER = "llama_serve"

routes = flask.Blueprint("openai_models", __name__)


@routes.get("/v1/models")
def models() -> flask.Response:
    entries = [*map(_model, current_catalog().models)]
    page = anthropic.page(entries) if anthropic.is_asking() else {"data": entries}
    return json_response({"object": "list"} | page)


@routes.get("/v1/models/<path:name>")
def one_model(name: str) -> flask.Response:
    return json_response(_model(current_catalog().choose(name, "any")))


@routes.get("/v1/engines")
def engines() -> flask.Response:
    return json_response({"object": "list", "data": [*map(_engine, current_catalog().models)]})


@routes.get("/v1/engines/<path:name>")
def one_engine(name: str) -> flask.Response:
    return json_response(_engine(current_catalog().choose(name, "any")))


def _model(model: Model) -> Json:
    meta = {"n_ctx": model.max_seq_len} if model.max_seq_len else {}
    if isinstance(model, LocalModel):
        meta |= {"n_ctx_train": model.limits.trained_seq_len, "n_vocab": model.limits.vocab_size}
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": OWNER,
        "aliases": model.settings.aliases,
        "role": model.role,
        "meta": meta,
        "status": describe_state(model),
        "architecture": {
            "input_modalities": ["text", "image"] if model.sees_images else ["text"],
            "output_modalities": ["text"],
        },
    } | (anthropic.describe(model) if anthropic.is_asking() else {})


def _engine(model: Model) -> Json:
    return {"id": model.name, "object": "engine", "owner": OWNER, "ready": True}
