"""The Flask application, and what stands before every dialect: keys, CORS and admission."""

import hmac
import threading

import flask

from llama_serve.api import (
    anthropic,
    infill,
    llama_cpp,
    llama_cpp_info,
    ollama,
    openai,
    openai_text,
    responses,
)
from llama_serve.api.errors import ApiError, EngineGoneError, as_api_error
from llama_serve.api.model import ServedModel
from llama_serve.api.paths import forgiving_paths
from llama_serve.api.wire import json_response
from llama_serve.settings import Settings

MAX_BODY_BYTES = 16 * 2**20
MIN_MAX_REQUESTS = 512
_ERROR_SHAPES = {  # by the segment that a dialect's paths have in common
    "api": ollama.error_response,
    "messages": anthropic.error_response,
    "responses": responses.error_response,
}


class Facade:
    def __init__(self, settings: Settings) -> None:
        self.model: ServedModel | None = None  # until every rank is ready
        self.is_closing = False
        # Running and queued together. Each holds a thread for as long as it lasts.
        self.max_requests = max(MIN_MAX_REQUESTS, 2 * (settings.max_batch_size or 0))
        self._places = threading.Semaphore(self.max_requests)
        self._keys = [key.encode() for key in settings.api_key]
        self._origins = {origin.rstrip("/").lower() for origin in settings.cors_origins}

        self.app = app = flask.Flask(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
        app.wsgi_app = forgiving_paths(app.wsgi_app, app.url_map)  # type: ignore[method-assign,assignment]
        app.before_request(self._guard)
        app.after_request(self._allow_origin)
        app.register_error_handler(Exception, _error_response)
        app.add_url_rule("/", view_func=_heartbeat)
        app.add_url_rule("/health", view_func=_health)
        app.register_blueprint(llama_cpp.routes)
        app.register_blueprint(llama_cpp_info.routes)
        app.register_blueprint(infill.routes)
        app.register_blueprint(openai.routes)
        app.register_blueprint(openai_text.routes)
        app.register_blueprint(responses.routes)
        app.register_blueprint(anthropic.routes)
        app.register_blueprint(ollama.routes)

    def _guard(self) -> None:
        request = flask.request
        if request.method == "OPTIONS":
            return
        if self._keys and request.endpoint != _health.__name__:
            self._check_key(request)
        if self.is_closing:
            raise EngineGoneError
        if self.model is None:
            raise ApiError(503, "Loading model")
        flask.g.model = self.model
        if request.method == "POST":
            self._admit()

    def _check_key(self, request: flask.Request) -> None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = [request.headers.get("X-Api-Key", "")]
        if scheme.lower() == "bearer":
            offered.append(bearer.strip())
        # WSGI presents a header's bytes as Latin-1.
        guesses = [text.encode("latin-1") for text in offered]
        if not any(hmac.compare_digest(guess, key) for guess in guesses for key in self._keys):
            raise ApiError(401, "Invalid API Key")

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

        @flask.after_this_request
        def release_when_sent(response: flask.Response) -> flask.Response:
            response.call_on_close(self._places.release)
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
