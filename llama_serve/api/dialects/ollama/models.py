"""The routes by which Ollama's clients learn what is served."""

import hashlib
import math
from datetime import UTC, datetime, timedelta

import flask

from llama_serve.api.core.catalog import (
    LocalModel,
    Model,
    ServedModel,
    UnloadedModel,
    current_catalog,
)
from llama_serve.api.core.residency import current_residency
from llama_serve.api.http.body import Json, json_response, read_body

API_VERSION = "0.14.0"  # the Ollama whose API this follows; clients refuse one that is too old
_ARCHITECTURE = "llama"
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_NEVER = datetime(2200, 1, 1, tzinfo=UTC)

routes = flask.Blueprint("models", __name__)


@routes.get("/api/version")
def version() -> flask.Response:
    return json_response({"version": API_VERSION})


@routes.get("/api/tags")
def tags() -> flask.Response:
    return json_response({"models": [*map(_entry, current_catalog().models)]})


@routes.get("/api/ps")
def running() -> flask.Response:
    loaded = (model for model in current_catalog().models if model.state == "loaded")
    return json_response({"models": [*map(_running_entry, loaded)]})


@routes.post("/api/show")
def show() -> flask.Response:
    body = read_body()
    model = current_catalog().choose(str(body.get("model") or body.get("name") or ""), "any")
    entry, abilities = _entry(model), _abilities(model)
    info: Json = {"general.architecture": _ARCHITECTURE, "general.basename": model.name}
    parameters = []
    if model.max_seq_len:
        parameters.append(f"num_ctx {model.max_seq_len}")
        info[f"{_ARCHITECTURE}.context_length"] = model.max_seq_len
    if isinstance(model, LocalModel):
        info[f"{_ARCHITECTURE}.vocab_size"] = model.limits.vocab_size
    # Clients such as Continue search the template for the names that Ollama's templates use.
    inputs = ".Tools .Suffix" if "insert" in abilities else ".Tools"
    source = model.text.prompts.template.source if isinstance(model, ServedModel) else ""
    return json_response(
        {
            "modelfile": f"FROM {model.name}\n" + "".join(f"PARAMETER {p}\n" for p in parameters),
            "parameters": "\n".join(parameters),
            "template": f"{{# Accepts {inputs} #}}{source}" if "completion" in abilities else "",
            "details": entry["details"],
            "model_info": info,
            "capabilities": abilities,
            "modified_at": entry["modified_at"],
        }
    )


def _abilities(model: Model) -> list[str]:
    if model.role in ("embedding", "rerank"):
        return [model.role]
    has = {"insert": model.role == "infill"}
    if isinstance(model, ServedModel):
        prompts = model.text.prompts
        has = {"insert": prompts.can_infill, "thinking": prompts.template.can_think}
    has["vision"] = model.sees_images
    return ["completion", "tools", *filter(has.get, has)]


def _running_entry(model: Model) -> Json:
    left_s = current_residency().count_seconds_left(model.name)
    expires_at = _NEVER if left_s == math.inf else datetime.now(UTC) + timedelta(seconds=left_s)
    entry = _entry(model) | {"expires_at": expires_at, "context_length": model.max_seq_len or 0}
    is_on_gpu = isinstance(model, LocalModel) and model.limits.backend == "cuda"
    return entry | {"size_vram": entry["size"] if is_on_gpu else 0}


def _entry(model: Model) -> Json:
    sizes, level = {}, ""
    if isinstance(model, LocalModel):
        sizes, level = model.file_sizes, model.limits.quantization or _DTYPES[model.limits.dtype]
    elif isinstance(model, UnloadedModel):
        sizes = model.file_sizes
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": datetime.fromtimestamp(model.created, UTC),
        "size": sum(sizes.values()),
        "digest": hashlib.sha256(model.name.encode()).hexdigest(),  # clients use it as a key
        "details": {
            "parent_model": "",
            "format": min(sizes).suffix[1:] if sizes else "",
            "family": _ARCHITECTURE,
            "families": [_ARCHITECTURE],
            "parameter_size": "",
            "quantization_level": level,
        },
    }
