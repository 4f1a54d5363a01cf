"""Ollama's API."""

from llama_serve.api.dialects import base, embeddings
from llama_serve.api.dialects.ollama import keep_alive, models, routes
from llama_serve.api.http.body import Json
from llama_serve.api.http.streams import JSON_LINES
from llama_serve.config.settings import Settings

_TEXTS = ("thinking", "response", "content", "tool_calls.function.arguments")


def _read_event(event: Json) -> base.EventInfo:
    text = base.join_texts([event.get("message", event)], *_TEXTS)
    usage = base.count(event, "prompt_eval_count"), base.count(event, "eval_count")
    return base.EventInfo({0: text}, usage, is_last=bool(event.get("done")))


def _with_defaults(body: Json, settings: Settings) -> Json:
    if not isinstance(options := body.get("options", {}), dict):
        return body  # for the upstream to refuse
    return body | {"options": base.with_sampling(options, settings, "num_predict")}


_GENERATE = base.RouteSpec(
    prompt_text=base.prompt_from(
        "system", "context", "tools", "messages", "prompt", "suffix", skipped=["images"]
    ),
    with_defaults=_with_defaults,
    reply_fields=["done", "response"],
    read_event=_read_event,
    streaming=base.Streaming(
        framing=JSON_LINES,
        event_field="done",
        error_event=lambda error, *_: routes.error_body(error),
        is_default=True,
    ),
)
_EMBED = base.encoder_spec(["input", "prompt"], ["embeddings", "embedding"], ["prompt_eval_count"])
DIALECT = base.Dialect(
    name="ollama",
    routes=[routes.routes, models.routes, embeddings.ollama_routes],
    error_body=routes.error_body,
    path_segment="api",
    specs=dict.fromkeys(["/api/chat", "/api/generate"], _GENERATE)
    | dict.fromkeys(["/api/embed", "/api/embeddings"], _EMBED),
    before_model=keep_alive.apply,
)
