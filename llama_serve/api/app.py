"""The Flask application, and what stands before every dialect: keys, routing, admission, CORS."""

import threading
from collections.abc import Callable

import flask

from llama_serve.api import (
    anthropic,
    embeddings,
    gateway,
    infill,
    llama_cpp,
    llama_cpp_info,
    monitoring,
    ollama,
    openai,
    openai_models,
    openai_text,
    rerank,
    responses,
)
from llama_serve.api.catalog import Catalog, need_of
from llama_serve.api.errors import ApiError, EngineGoneError, as_api_error
from llama_serve.api.keys import Keys
from llama_serve.api.paths import forgiving_paths
from llama_serve.api.wire import json_response
from llama_serve.settings import Settings

MAX_BODY_BYTES = 16 * 2**20
MIN_MAX_REQUESTS = 512
_BLUEPRINTS = (
    llama_cpp.routes,
    llama_cpp_info.routes,
    infill.routes,
    openai.routes,
    openai_models.routes,
    openai_text.routes,
    responses.routes,
    anthropic.routes,
    ollama.routes,
    embeddings.routes,
    rerank.routes,
    monitoring.routes,
    gateway.routes,
)
_ERROR_SHAPES = {  # by the segment that a dialect's paths have in common
    "api": ollama.error_response,
    "messages": anthropic.error_response,
    "responses": responses.error_response,
}


class Facade:
    def __init__(self, settings: Settings) -> None:
        self.catalog = Catalog(settings.takes_members)
        self.is_loading = True
        self.is_closing = False
        self._keys = Keys(settings)
        # Running and queued together. Each holds a thread for as long as it lasts.
        num_running = sum(model.max_batch_size or 0 for model in settings.local_models)
        self.max_requests = max(MIN_MAX_REQUESTS, 2 * num_running)
        self._places = threading.Semaphore(self.max_requests)
        self._origins = {origin.rstrip("/").lower() for origin in settings.cors_origins}

        self.app = app = flask.Flask(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
        app.extensions |= {"catalog": self.catalog, "settings": settings}
        app.wsgi_app = forgiving_paths(app.wsgi_app, app.url_map)  # type: ignore[method-assign,assignment]
        app.before_request(self._guard)
        app.after_request(self._allow_origin)
        app.register_error_handler(Exception, _error_response)
        app.add_url_rule("/", view_func=_heartbeat)
        app.add_url_rule("/health", view_func=_health)
        for blueprint in _BLUEPRINTS:
            app.register_blueprint(blueprint)

    def _guard(self) -> flask.Response | None:
        """A response from here takes the place of the view's."""
        request = flask.request
        if request.method == "OPTIONS":
            return None
        # The gateway's own routes ask for the registration secret in place of a key.
        is_open = request.endpoint == _health.__name__ or request.blueprint == gateway.routes.name
        if not is_open:
            flask.g.meter = meter = self._keys.check()
            _when_sent(meter.close)
        if self.is_closing:
            raise EngineGoneError
        if self.is_loading:
            raise ApiError(503, "Loading model")
        if request.method == "POST" and not is_open:
            self._admit()
        if need := need_of(self.app.view_functions.get(request.endpoint or "")):
            flask.g.model = model = self.catalog.choose_for_request(need)
            if isinstance(model, gateway.RemoteModel):
                return model.forward()
        return None

    def _allow_origin(self, response: flask.Response) -> flask.Response:
        request, headers = flask.request, response.headers
        if self._origins:
            response.vary.add("Origin")
        if request.origin and self._origins & {"*", request.origin}:
            headers["Access-Control-Allow-Origin"] = request.origin
            if request.method == "OPTIONS":
                headers["Access-Control-Allow-Methods"] = "GET, POST"
                # A "*" here would not cover Authorization.
                asked = request.headers.get("Access-Control-Request-Headers", "*")
                headers["Access-Control-Allow-Headers"] = asked
        return response

    def _admit(self) -> None:
        if not self._places.acquire(blocking=False):
            raise ApiError(503, f"The server is overloaded with {self.max_requests} requests")
        _when_sent(self._places.release)


def _when_sent(action: Callable[[], None]) -> None:
    """However the response ends: whole, as an error, or dropped by the client."""

    @flask.after_this_request
    def arrange(response: flask.Response) -> flask.Response:
        response.call_on_close(action)
        return response


def _heartbeat() -> flask.Response:
    """Ollama's command line asks for this before anything else."""
    return flask.Response("llama_serve is running\n", mimetype="text/plain")


def _health() -> flask.Response:
    return json_response({"status": "ok"})


def _error_response(error: Exception) -> flask.Response:
    request = flask.request
    if request.url_rule is None:  # no route matched, so no dialect's handler has been asked
        # What stands before a /v1, as in /api/v1/x, is only a prefix.
        for segment in reversed(request.path.rpartition("/v1/")[2].split("/")):
            if segment in _ERROR_SHAPES:
                return _ERROR_SHAPES[segment](error)
    api_error = as_api_error(error)
    return json_response(api_error.body, api_error.status)
