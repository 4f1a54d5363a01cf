"""A remote model's own settings, written into a request in the words of its dialect."""

from llama_serve.api.http.body import Json
from llama_serve.config.settings import Settings
from llama_serve.ipc.messages import Sampling

_LIMITS = {  # for each route that generates, what it calls the limit on a reply's tokens
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/messages"), "max_tokens"),
    **dict.fromkeys(("/completion", "/completions", "/infill"), "n_predict"),
    **dict.fromkeys(("/api/chat", "/api/generate"), "num_predict"),
    "/v1/responses": "max_output_tokens",
}
_OTHER_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")


def with_defaults(route: str, body: Json, settings: Settings) -> Json:
    """A field of the wrong type is left for the upstream to refuse."""
    if route not in _LIMITS:
        return body
    if route.startswith("/api/"):
        if not isinstance(options := body.get("options", {}), dict):
            return body
        return body | {"options": _with_sampling(options, _LIMITS[route], settings)}
    body = _with_sampling(body, _LIMITS[route], settings)
    variables = body.get("chat_template_kwargs", {})
    is_chat = route == "/v1/chat/completions"
    if is_chat and settings.chat_template_kwargs and isinstance(variables, dict):
        body["chat_template_kwargs"] = settings.chat_template_kwargs | variables
    return body


def _with_sampling(asked: Json, limit_name: str, settings: Settings) -> Json:
    defaults = {name: getattr(settings, name, None) for name in Sampling.__struct_fields__}
    if "repetition_penalty" in asked:
        del defaults["repeat_penalty"]
    layers = (defaults, asked)
    fields = {name: value for layer in layers for name, value in layer.items() if value is not None}
    if cap := settings.max_gen_len:
        given = [name for name in (limit_name, *_OTHER_LIMITS) if name in fields]
        for name in given or [limit_name]:
            limit = fields.get(name)
            fields[name] = limit if isinstance(limit, int | float) and 0 <= limit < cap else cap
    return fields
