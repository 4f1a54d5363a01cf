"""Anthropic's Messages API."""

from functools import partial

from llama_serve.api.dialects import base
from llama_serve.api.dialects.anthropic import routes
from llama_serve.api.http.body import Json
from llama_serve.api.http.streams import NAMED_SSE

_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def _read_event(event: Json) -> base.EventInfo:
    blocks = base.find(event, "delta") or base.find(event, "content")
    usage = next(iter(base.find(event.get("message", event), "usage")), None)
    return base.EventInfo(
        {0: base.join_texts(blocks, "thinking", "text", "partial_json", "input")},
        (base.count(usage, *_INPUT_COUNTS), base.count(usage, "output_tokens")),
        is_closing=event.get("type") == "message_delta",
        is_last=event.get("type") == "message_stop",
    )


_MESSAGES = base.RouteSpec(
    prompt_text=base.prompt_from("system", "tools", "messages", skipped=["data", "cache_control"]),
    with_defaults=partial(base.with_sampling, limit_name="max_tokens"),
    reply_fields=["content"],
    read_event=_read_event,
    streaming=base.Streaming(
        framing=NAMED_SSE,
        event_field="type",
        error_event=lambda error, *_: routes.error_body(error),
    ),
    envelope="message",
)
DIALECT = base.Dialect(
    name="anthropic",
    routes=[routes.routes],
    error_body=routes.error_body,
    path_segment="messages",
    specs={"/v1/messages": _MESSAGES, "/v1/messages/count_tokens": None},
)
