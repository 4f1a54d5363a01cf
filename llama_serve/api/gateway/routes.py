"""The routes that gateways and their upstreams call on each other. They take no client's key."""

import hmac

import flask
from flask.blueprints import BlueprintSetupState

from llama_serve.api.gateway import counts
from llama_serve.api.gateway.http_client import Peer
from llama_serve.api.gateway.registration import REGISTER_ROUTE, Heartbeat, Members
from llama_serve.api.http.body import json_response, read_body, validate
from llama_serve.api.http.errors import ApiError
from llama_serve.errors import FatalError, InputError

routes = flask.Blueprint("gateway", __name__)
routes.before_app_request(counts.note_ticket)
routes.after_app_request(counts.add_counts)
routes.get(counts.COUNTS_ROUTE)(counts.report_counts)


@routes.record_once
def _keep_members(state: BlueprintSetupState) -> None:
    extensions = state.app.extensions
    extensions["members"] = Members(extensions["catalog"], extensions["settings"])


@routes.post(REGISTER_ROUTE)
def register() -> flask.Response:
    request, extensions = flask.request, flask.current_app.extensions
    settings = extensions["settings"]
    if not settings.takes_members:
        raise ApiError(404, "This server is no gateway: it needs a --registration_secret")
    offered = request.headers.get("Authorization", "").encode("latin-1")  # as WSGI has decoded it
    if not hmac.compare_digest(offered, f"Bearer {settings.registration_secret}".encode()):
        raise ApiError(401, "Wrong registration secret")
    heartbeat = validate(read_body(), Heartbeat)
    host = request.remote_addr or ""
    host = f"[{host}]" if ":" in host else host
    try:
        url = Peer(heartbeat.url or f"http://{host}:{heartbeat.port}").url
    except FatalError as error:
        raise InputError(f"url: {error}") from None
    return json_response(extensions["members"].take_heartbeat(url, heartbeat))
