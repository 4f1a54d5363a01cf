"""What Anthropic's clients need from /v1/models, a route that they share with OpenAI's."""

from datetime import UTC, datetime

import flask

from llama_serve.api.core.catalog import Model, ServedModel
from llama_serve.api.http.body import Json
from llama_serve.errors import InputError


def is_asking() -> bool:
    return "Anthropic-Version" in flask.request.headers


def describe(model: Model) -> Json:
    return {
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
        "max_input_tokens": model.max_seq_len,
        "max_tokens": model.settings.max_gen_len or model.max_seq_len,
        "capabilities": _capabilities(model),
    }


def _capabilities(model: Model) -> Json:
    """Every field that the SDKs' type requires."""
    no, sees = {"supported": False}, {"supported": model.sees_images}
    writes = {"supported": model.can_meet("chat")}
    thinks = {"supported": isinstance(model, ServedModel) and model.text.prompts.template.can_think}
    types = dict.fromkeys(("adaptive", "between_tools", "enabled"), thinks) | {"disabled": writes}
    return {
        **dict.fromkeys(("async_tools", "batch", "citations", "code_execution", "pdf_input"), no),
        "context_management": no,
        "server_tools": no | {"code_execution": no, "web_search": no},
        "effort": thinks | dict.fromkeys(("low", "medium", "high", "max"), thinks),
        "thinking": thinks | {"types": types},
        "image_input": sees,
        "structured_outputs": writes,
    }


def page(entries: list[Json]) -> Json:
    """The part of the list that the query's `limit`, `after_id` and `before_id` ask for."""
    query, ids = flask.request.args, [entry["id"] for entry in entries]
    for name in ("after_id", "before_id"):
        if name in query and query[name] not in ids:
            raise InputError(f"{name}: no model has this id")
    limit = query.get("limit", 0, type=int)
    if "limit" in query and limit < 1:
        raise InputError("limit: it must be a whole number, at least 1")
    start = ids.index(query["after_id"]) + 1 if "after_id" in query else 0
    rest = entries[start : ids.index(query["before_id"]) if "before_id" in query else None]
    data = rest[-limit:] if "before_id" in query else rest[: limit or None]
    return {
        "data": data,
        "has_more": len(data) < len(rest),
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
    }
