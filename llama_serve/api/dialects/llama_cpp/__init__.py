"""The routes of llama.cpp's llama-server."""

from functools import partial
from operator import attrgetter

from llama_serve.api.dialects import base
from llama_serve.api.dialects.llama_cpp import completion, infill, info
from llama_serve.api.http.body import Json
from llama_serve.api.http.streams import SSE

_COUNTS = ("tokens_evaluated", "tokens_predicted")


def _read_event(event: Json) -> base.EventInfo:
    index = base.count(event, "index")
    usage = base.count(event, _COUNTS[0]), base.count(event, _COUNTS[1])
    finished = [index] if event.get("stop") else []
    return base.EventInfo({index: base.join_texts([event], "content")}, usage, index, finished)


def _instrument(body: Json, needs_usage: bool) -> tuple[Json, base.Restore]:
    """`response_fields` may leave the counts, and even `stop`, out of a reply's last event."""
    fields, is_stream = body.get("response_fields"), base.read_field(body, "stream", False)
    if not (fields and isinstance(fields, list)):
        return body, lambda event: event
    needed = (*_COUNTS, "index", "stop") if is_stream else _COUNTS
    added = [name for name in needed if name not in fields]

    def restore(event: Json) -> Json:
        is_final = not is_stream or event.get("stop")
        return {k: v for k, v in event.items() if k not in added} if is_final else event

    return body | {"response_fields": fields + added}, restore


_COMPLETION = base.RouteSpec(
    prompt_text=base.prompt_from("input_extra", "input_prefix", "prompt", "input_suffix"),
    with_defaults=partial(base.with_sampling, limit_name="n_predict"),
    reply_fields=["content", *_COUNTS],
    read_event=_read_event,
    streaming=base.Streaming(
        framing=SSE,
        event_field="stop",
        error_event=lambda error, *_: error.body,
        count_replies=base.count_completions,
    ),
    instrument=_instrument,
)
DIALECT = base.Dialect(
    name="llama_cpp",
    routes=[completion.routes, infill.routes, info.routes],
    error_body=attrgetter("body"),
    path_segment=None,
    specs=dict.fromkeys(["/completion", "/completions", "/infill"], _COMPLETION)
    | dict.fromkeys(["/props", "/slots", "/tokenize", "/detokenize", "/apply-template"]),
)
