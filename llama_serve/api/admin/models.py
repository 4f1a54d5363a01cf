"""llama-server's routes for loading and unloading models, and for following their states."""

import time
from collections.abc import Callable, Iterator
from queue import Empty

import flask
from msgspec import Struct

from llama_serve.api.core.catalog import MAX_NAME_LENGTH, Model, current_catalog, describe_state
from llama_serve.api.core.meter import current_meter
from llama_serve.api.core.residency import current_residency
from llama_serve.api.http.auth import for_admins
from llama_serve.api.http.body import Json, json_response, read_body, validate
from llama_serve.api.http.errors import ApiError, ClientGoneError, EngineGoneError
from llama_serve.api.http.streams import SSE
from llama_serve.api.http.waitress import current_client

POLL_S = 0.02
EVENTS_POLL_S = 0.25  # how soon a stream of events notices that its client has gone
EVENTS_ROUTE = "/v1/models/sse"  # As any route, it is found without its /v1 too.

routes = flask.Blueprint("model_management", __name__)


class _Order(Struct):
    model: str
    force: bool = False  # Unload even a busy model, whose requests then get an error.
    wait: bool = False  # Answer only when it is done.


@routes.post("/models/load")
@for_admins
def load() -> flask.Response:
    order = validate(read_body(), _Order)
    is_done = current_residency().load(_find(order.model).name)
    return _answer(is_done if order.wait else lambda: True)


@routes.post("/models/unload")
@for_admins
def unload() -> flask.Response:
    order = validate(read_body(), _Order)
    is_done = current_residency().unload(_find(order.model).name, order.force)
    return _answer(is_done if order.wait else lambda: True)


def _find(name: str) -> Model:
    if not (model := current_catalog().find(name)):
        message = f"model {name[:MAX_NAME_LENGTH]!r} is not in the config or in --models_dir"
        raise ApiError(404, message, param="model")
    flask.g.model = model
    return model


def _answer(is_done: Callable[[], bool]) -> flask.Response:
    while not is_done():
        if current_client().is_gone():
            raise ClientGoneError
        if current_residency().is_closing:
            raise EngineGoneError
        time.sleep(POLL_S)
    return json_response({"success": True})


@routes.get(EVENTS_ROUTE)
def follow() -> flask.Response:
    """Stream each model's state, and from then on each change."""
    catalog, residency = flask.current_app.extensions["catalog"], current_residency()
    meter, client = current_meter(), current_client()

    def events() -> Iterator[Json]:
        with catalog.watch() as changes:
            while not (residency.is_closing or client.is_gone()):
                meter.check()
                try:
                    model, is_gone = changes.get(timeout=EVENTS_POLL_S)
                except Empty:
                    continue
                if meter.caller.may_use(model.name):
                    yield _describe(model, is_gone)

    return SSE.respond(events())


def _describe(model: Model, is_gone: bool) -> Json:
    if is_gone:
        return {"model": model.name, "event": "model_remove"}
    state = describe_state(model)
    data = {"status": state.pop("value")} | state
    return {"model": model.name, "event": "model_status", "data": data}
