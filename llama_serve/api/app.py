"""The Flask application, and the checks before every view: origin, key, admission and model."""

from collections.abc import Callable, Sequence
from functools import partial
from wsgiref.types import WSGIEnvironment

import flask

from llama_serve.api import gateway, ui, usage
from llama_serve.api.admin import models as admin_models
from llama_serve.api.admin import reload
from llama_serve.api.admin import requests as admin_requests
from llama_serve.api.core import monitoring
from llama_serve.api.core.catalog import (
    Catalog,
    LocalModel,
    Model,
    Need,
    UnloadedModel,
    current_catalog,
    need_of,
)
from llama_serve.api.core.model_loader import ModelLoader
from llama_serve.api.core.residency import Residency
from llama_serve.api.core.traffic import Traffic
from llama_serve.api.dialects import (
    anthropic,
    embeddings,
    llama_cpp,
    ollama,
    openai,
    rerank,
    responses,
)
from llama_serve.api.http import access_log, cors, outcomes, request_ids, requester
from llama_serve.api.http.admission import AdmissionLimit
from llama_serve.api.http.auth import Keys, is_management
from llama_serve.api.http.body import claim_room, json_response
from llama_serve.api.http.errors import (
    ApiError,
    EngineGoneError,
    hide_exception_messages,
)
from llama_serve.api.http.large_bodies import Room
from llama_serve.api.http.routing import forgiving_paths
from llama_serve.api.http.waitress import current_client
from llama_serve.config.settings import Settings

RETRY_AFTER_S = 1
NO_SLOTS = "This server does not support slots endpoint. Start it with `--slots`"
DIALECTS = (
    llama_cpp.DIALECT,
    openai.DIALECT,
    responses.DIALECT,
    anthropic.DIALECT,
    ollama.DIALECT,
    embeddings.DIALECT,
    rerank.DIALECT,
)
_DIALECT_OF = {route: dialect for dialect in DIALECTS for route in dialect.specs}


class ApiServer:
    def __init__(self, settings: Settings) -> None:
        self.catalog = Catalog(settings.takes_members)
        self.admission = AdmissionLimit(settings, self.catalog)
        self.residency = Residency(self.catalog, settings)
        self.is_loading = True
        self.is_closing = False  # New requests get 503, while those under way go on.
        self._keys = Keys(settings)
        traffic = Traffic()

        self.app = app = outcomes.App(__name__, static_folder=None)
        app.extensions |= {"catalog": self.catalog, "settings": settings, "traffic": traffic}
        app.extensions |= {"residency": self.residency, "room": Room()}
        app.wsgi_app = forgiving_paths(app.wsgi_app, app.url_map)  # type: ignore[method-assign,assignment]
        hide_exception_messages(app.name, "waitress")
        app.before_request(self._guard)
        app.before_request(requester.name_requester)
        app.teardown_request(requester.forget_requester)
        app.after_request(access_log.log_when_sent)
        app.after_request(traffic.count_when_sent)
        app.after_request(request_ids.add_header)
        app.after_request(cors.add_cors_headers)
        app.after_request(_say_when_to_retry)
        app.register_error_handler(Exception, _error_response)
        app.add_url_rule("/health", view_func=_health)
        for dialect in DIALECTS:
            dialect.register(app)
        for module in (monitoring, usage, ui, gateway, admin_requests, admin_models, reload):
            app.register_blueprint(module.routes)

    def take_models(self, loader: ModelLoader, models: Sequence[Model]) -> reload.Reloader:
        """Put the models of the start in the catalog, and return what may later change them."""
        for model in models:
            self.catalog.add(model)
        local = [model for model in models if isinstance(model, LocalModel | UnloadedModel)]
        self.residency.start(loader, local)
        publish = partial(self.app.extensions.__setitem__, "settings")
        reloader = reload.Reloader(self.settings, self.catalog, self.residency, loader, publish)
        self.app.extensions["reloader"] = reloader
        return reloader

    @property
    def settings(self) -> Settings:
        """The settings as they are now."""
        settings: Settings = self.app.extensions["settings"]
        return settings

    @property
    def num_requests(self) -> int:
        """How many requests have been admitted and not yet fully answered."""
        return self.admission.num_admitted

    def admit_large_body(self, environ: WSGIEnvironment, num_bytes: int) -> None:
        """Check a request's headers and claim room for its body, which has yet to arrive."""
        with self.app.request_context(environ):
            cors.check_origin()
            self._keys.check()
            claim_room(num_bytes)

    def _guard(self) -> flask.Response | None:
        """Check the request and choose its model. A remote model's response replaces the view's."""
        request, client, is_managing = flask.request, current_client(), is_management()
        if client.refusal and not (is_managing and client.may_manage):
            raise client.refusal
        if request.method == "OPTIONS":
            return None
        is_probe = request.endpoint == _health.__name__
        if not is_probe:
            cors.check_origin()
        if request.blueprint == ui.routes.name and not self.settings.ui:
            raise ApiError(404, "File Not Found")
        if request.endpoint in ui.OPEN_ENDPOINTS:
            return None
        # The gateway's own routes ask for the registration secret in place of a key.
        is_open = is_probe or request.blueprint == gateway.routes.name
        if not is_open:
            flask.g.meter = meter = self._keys.check()
            _when_sent(meter.close)
        if self.is_loading:
            raise ApiError(503, "Loading model")
        if str(request.url_rule) == "/slots" and not self.settings.slots:  # a remote model's too
            raise ApiError(501, NO_SLOTS)
        if request.blueprint == admin_requests.routes.name:
            return None  # An admin may watch and cancel while the server drains.
        if request.method == "POST" and not (is_open or is_managing):
            _when_sent(admin_requests.enlist(flask.g.meter))
            self._admit()
        elif str(request.url_rule) == admin_models.EVENTS_ROUTE:
            self._admit()
        if self.is_closing:  # after admission, so that `num_requests` misses none
            raise EngineGoneError
        if need := need_of(self.app.view_functions.get(request.endpoint or "")):
            return self._choose_model(need)
        return None

    def _admit(self) -> None:
        _when_sent(self.admission.acquire(flask.g.meter))

    def _choose_model(self, need: Need) -> flask.Response | None:
        """Set `flask.g.model`, once it has loaded. A response takes the place of the view's."""
        request = flask.request
        dialect = _DIALECT_OF.get(route := str(request.url_rule))  # The page's routes have none.
        if dialect and (response := dialect.before_model(need)):
            return response
        flask.g.model = model = current_catalog().choose_for_request(need)
        flask.g.meter.model_name = model.name
        if not isinstance(model, gateway.RemoteModel):
            flask.g.model = self._lease(model)
            flask.g.model.require(need)  # Its role may have been unknown until now.
        elif dialect:
            response = model.forward(dialect.specs[route], dialect.with_history)
            if response.status_code >= 400:
                flask.g.cause = "the upstream refused the request"
            return response
        return None

    def _lease(self, model: Model) -> LocalModel:
        request = flask.request
        is_post = request.method == "POST"
        if model.state != "loaded":
            if request.args.get("autoload") in ("false", "0"):
                raise ApiError(400, f"The model {model.name} is not loaded", param="model")
            if not is_post:
                self._admit()  # It will hold its thread while it waits.
        keep_s = flask.g.get("keep_s")
        loaded, release = self.residency.lease(model.name, flask.g.meter, keep_s, is_use=is_post)
        _when_sent(release)
        return loaded


def _when_sent(action: Callable[[], object]) -> None:
    """Run `action` when the response ends, whether whole, as an error or by a disconnect."""

    @flask.after_this_request
    def arrange(response: flask.Response) -> flask.Response:
        response.call_on_close(action)
        return response


def _say_when_to_retry(response: flask.Response) -> flask.Response:
    if response.status_code in (429, 503):
        response.headers.setdefault("Retry-After", str(RETRY_AFTER_S))
    return response


def _health() -> flask.Response:
    return json_response({"status": "ok"})


def _error_response(error: Exception) -> flask.Response:
    request = flask.request
    if request.url_rule is None:  # no route matched, so no dialect's handler has been asked
        # What stands before a /v1, as in /api/v1/x, is only a prefix.
        for segment in reversed(request.path.rpartition("/v1/")[2].split("/")):
            for dialect in DIALECTS:
                if segment == dialect.path_segment:
                    return dialect.error_response(error)
    return llama_cpp.DIALECT.error_response(error)
