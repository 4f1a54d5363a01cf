"""The `Dialect` record: all that the application and the gateway know about one HTTP API.

Also the helpers with which dialects fill it in. They read JSON that nobody has validated, from a
client or an upstream, so a value of the wrong type counts as missing.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import flask
import msgspec

from llama_serve.api.core.catalog import Need, need_of
from llama_serve.api.core.conversation import without_billing_header
from llama_serve.api.http.body import Json, encode, json_response
from llama_serve.api.http.errors import ApiError, as_api_error
from llama_serve.api.http.streams import Framing
from llama_serve.config.settings import Settings
from llama_serve.ipc.messages import Sampling

_LIMIT_ALIASES = ("n_predict", "max_completion_tokens", "max_tokens")  # `Options` takes them all
_USAGE_PATHS = ("usage.prompt_tokens", "usage.total_tokens")

_Value = TypeVar("_Value")
Restore = Callable[[Json], Json | None]  # an event as the client asked for it, or None to drop it
WithHistory = Callable[[Json], tuple[Json, Callable[[Json], Json]]]


class EventInfo(NamedTuple):
    """What one event of a stream, or one whole reply, tells the gateway."""

    texts: Mapping[int, str] = {}  # the text, perhaps "", of each reply that the event is about
    usage: tuple[int, int] = (0, 0)  # prompt and completion tokens so far; 0 if not reported
    usage_index: int = 0  # the reply that `usage` is for, where each is counted apart
    finished: Collection[int] = ()  # the replies that end here. When all have, the stream is whole.
    is_closing: bool = False  # A client may take this event for the end, though more must follow.
    is_last: bool = False  # The stream is whole, and nothing follows.


@dataclass(frozen=True, kw_only=True)
class Streaming:
    """How a route streams."""

    framing: Framing
    event_field: str  # An event that has this field is the dialect's.
    # Ends a stream that breaks off, given the last event and the last `RouteSpec.envelope` seen.
    error_event: Callable[[ApiError, Json, Json], Json]
    count_replies: Callable[[Json], int] = lambda body: 1
    is_default: bool = False  # for a request with no `stream` field
    ends_with_done: bool = False  # `data: [DONE]` shows that the stream is whole


@dataclass(frozen=True, kw_only=True)
class RouteSpec:
    """How a gateway relays, and charges for, a route that runs a model."""

    prompt_text: Callable[[Json], str]  # roughly what the model will read
    with_defaults: Callable[[Json, Settings], Json]  # writes a model's settings into a request
    reply_fields: Collection[str]  # A whole reply that has one of these is the dialect's.
    read_event: Callable[[Json], EventInfo]
    streaming: Streaming | None
    envelope: str = ""  # the field under which events may wrap the reply, with its `model`
    # Makes a request ask for what `read_event` needs: the end, and usage if the flag is set.
    instrument: Callable[[Json, bool], tuple[Json, Restore]] = lambda body, _: (body, lambda e: e)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    routes: Sequence[flask.Blueprint]
    error_body: Callable[[ApiError], Json]
    path_segment: str | None  # An unknown path with this segment gets the dialect's kind of error.
    # For every route with `@needs`. None is for a route that runs no model, and so is free.
    specs: Mapping[str, RouteSpec | None]
    # Writes what the server has stored into a request. Its function is given each event, to store.
    with_history: WithHistory = lambda body: (body, lambda event: event)
    # Runs before the request's model is chosen and loaded. Its response replaces the view's.
    before_model: Callable[[Need], flask.Response | None] = lambda need: None

    def register(self, app: flask.Flask) -> None:
        parent = flask.Blueprint(self.name, __name__)
        parent.register_error_handler(Exception, self.error_response)
        for routes in self.routes:
            parent.register_blueprint(routes)
        app.register_blueprint(parent)
        own = (
            rule for rule in app.url_map.iter_rules() if rule.endpoint.startswith(f"{self.name}.")
        )
        relayed = {rule.rule for rule in own if need_of(app.view_functions[rule.endpoint])}
        if wrong := relayed ^ self.specs.keys():
            raise TypeError(f"{self.name}: `specs` and `@needs` disagree on {sorted(wrong)}")

    def error_response(self, error: Exception) -> flask.Response:
        api_error = as_api_error(error)
        response = json_response(self.error_body(api_error), api_error.status)
        if api_error.retry_after:
            response.headers["Retry-After"] = api_error.retry_after
        return response


def find(value: object, path: str) -> list[Any]:
    """The values at a dotted path. A list on the way stands for each of its items."""
    found = [value]
    for name in path.split("."):
        values = [each[name] for each in found if isinstance(each, dict) and name in each]
        found = [item for each in values for item in (each if isinstance(each, list) else [each])]
    return found


def count(holder: object, *paths: str) -> int:
    """The sum of the token counts at these paths."""
    values = (value for path in paths for value in find(holder, path))
    return sum(value for value in values if type(value) is int and 0 <= value < 2**40)


def join_texts(holders: Iterable[object], *paths: str) -> str:
    """The texts at these paths of each holder. An object, such as a call's arguments, is JSON."""
    values = (value for holder in holders for path in paths for value in find(holder, path))
    return "".join(v if isinstance(v, str) else encode(v).decode() for v in values if v)


def read_field(body: Json, name: str, default: _Value) -> _Value:
    """A request's field as validation would read it, which takes "true" for true."""
    try:
        return msgspec.convert(body.get(name, default), type(default), strict=False)
    except msgspec.ValidationError:
        return default


def count_completions(body: Json) -> int:
    """Choices times prompts, for a request that `TextOptions` reads."""
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and int not in map(type, prompt)
    num_choices = read_field(body, "n_cmpl", 0) or read_field(body, "n", 1)
    return num_choices * (len(body["prompt"]) if is_batch else 1)


def prompt_from(*fields: str, skipped: Collection[str] = ()) -> Callable[[Json], str]:
    """A `prompt_text` of all the text in `fields`, in that order, but for keys in `skipped`."""

    def texts(values: Iterable[object]) -> list[str]:
        found = []  # An agent's request has thousands, for which nested generators are slow.
        for value in values:
            if isinstance(value, str):
                found.append(without_billing_header(value))
            elif isinstance(value, dict):
                found += texts([v for k, v in value.items() if k != "type" and k not in skipped])
            elif isinstance(value, list):
                found += texts(value)
            elif isinstance(value, int):
                # A token id becomes four bytes with its separator, about a token's worth of text.
                found.append(f"{value % 16**3:03x}")
        return found

    return lambda body: "\n".join(texts(map(body.get, fields)))


def encoder_spec(
    prompt_fields: list[str], reply_fields: list[str], usage_paths: Sequence[str] = _USAGE_PATHS
) -> RouteSpec:
    """The spec of a route that embeds or ranks. The first of `usage_paths` that is set counts."""

    def read_reply(reply: Json) -> EventInfo:
        return EventInfo(usage=(next(filter(None, (count(reply, p) for p in usage_paths)), 0), 0))

    return RouteSpec(
        prompt_text=prompt_from(*prompt_fields),
        with_defaults=lambda body, _: body,
        reply_fields=reply_fields,
        read_event=read_reply,
        streaming=None,
    )


def with_sampling(asked: Json, settings: Settings, limit_name: str) -> Json:
    """Fill in the sampling fields that `asked` omits, and cap its token limit at `max_gen_len`."""
    defaults = {name: getattr(settings, name, None) for name in Sampling.__struct_fields__}
    if "repetition_penalty" in asked:
        del defaults["repeat_penalty"]
    layers = (defaults, asked)
    fields = {name: value for layer in layers for name, value in layer.items() if value is not None}
    if cap := settings.max_gen_len:
        given = [name for name in (limit_name, *_LIMIT_ALIASES) if name in fields]
        for name in given or [limit_name]:
            limit = fields.get(name)
            fields[name] = limit if isinstance(limit, int | float) and 0 <= limit < cap else cap
    return fields
