"""The routes by which Ollama's clients learn what is served. Any name means the one model."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path

import flask

from llama_serve.api.model import ServedModel, current_model
from llama_serve.api.wire import Json, json_response
from llama_serve.gguf_file import parts_of

API_VERSION = "0.14.0"  # the Ollama whose API this follows; clients refuse one that is too old
_ARCHITECTURE = "llama"
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_WEIGHTS = (".safetensors", ".pth", ".bin", ".gguf")
_NEVER = datetime(2200, 1, 1, tzinfo=UTC)

routes = flask.Blueprint("models", __name__)


@routes.get("/api/version")
def version() -> flask.Response:
    return json_response({"version": API_VERSION})


@routes.get("/api/tags")
def tags() -> flask.Response:
    return json_response({"models": [_entry(current_model())]})


@routes.get("/api/ps")
def running() -> flask.Response:
    model = current_model()
    entry = _entry(model) | {"expires_at": _NEVER, "context_length": model.limits.max_seq_len}
    entry["size_vram"] = entry["size"] if model.limits.backend == "cuda" else 0
    return json_response({"models": [entry]})


@routes.post("/api/show")
def show() -> flask.Response:
    model = current_model()
    prompts, limits, entry = model.text.prompts, model.limits, _entry(model)
    template = prompts.template.source
    abilities = {"insert": prompts.can_infill, "thinking": "<think>" in template}
    # Clients such as Continue search the template for the names that Ollama's templates use.
    inputs = ".Tools .Suffix" if prompts.can_infill else ".Tools"
    return json_response(
        {
            "modelfile": f"FROM {model.name}\nPARAMETER num_ctx {limits.max_seq_len}\n",
            "parameters": f"num_ctx {limits.max_seq_len}",
            "template": f"{{# Accepts {inputs} #}}{template}",
            "details": entry["details"],
            "model_info": {
                "general.architecture": _ARCHITECTURE,
                "general.basename": model.name,
                f"{_ARCHITECTURE}.context_length": limits.max_seq_len,
                f"{_ARCHITECTURE}.vocab_size": limits.vocab_size,
            },
            "capabilities": ["completion", "tools", *filter(abilities.get, abilities)],
            "modified_at": entry["modified_at"],
        }
    )


def _entry(model: ServedModel) -> Json:
    place = Path(model.folder)
    files = parts_of(place) if place.is_file() else sorted(place.glob("*"))
    files = [path for path in files if path.suffix in _WEIGHTS]
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": datetime.fromtimestamp(model.created, UTC),
        "size": sum(path.stat().st_size for path in files),
        "digest": hashlib.sha256(model.name.encode()).hexdigest(),  # clients use it as a key
        "details": {
            "parent_model": "",
            "format": files[0].suffix[1:] if files else "",
            "family": _ARCHITECTURE,
            "families": [_ARCHITECTURE],
            "parameter_size": "",
            "quantization_level": model.limits.quantization or _DTYPES[model.limits.dtype],
        },
    }
