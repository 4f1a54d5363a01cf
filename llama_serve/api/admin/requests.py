"""/admin/requests: the requests under way, without their text, and a way to end one."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flask
from flask.blueprints import BlueprintSetupState

from llama_serve.api.core.catalog import current_catalog
from llama_serve.api.core.meter import Meter, current_meter
from llama_serve.api.gateway import RemoteModel
from llama_serve.api.http.addresses import client_address
from llama_serve.api.http.auth import for_admins
from llama_serve.api.http.body import Json, json_response
from llama_serve.api.http.errors import ApiError, CancelledError
from llama_serve.api.http.request_ids import current_client_id, current_request_id
from llama_serve.api.http.settings import current_settings

log = logging.getLogger(__name__)

routes = flask.Blueprint("admin_requests", __name__)


@dataclass(frozen=True, kw_only=True)
class OpenRequest:
    id: str
    client_id: str
    address: str
    route: str
    meter: Meter


@routes.record_once
def _keep_open_requests(state: BlueprintSetupState) -> None:
    state.app.extensions["open_requests"] = {}


def _open_requests() -> dict[str, OpenRequest]:
    """By id, oldest first. Each use of the dict is one atomic operation, so it needs no lock."""
    requests: dict[str, OpenRequest] = flask.current_app.extensions["open_requests"]
    return requests


def enlist(meter: Meter) -> Callable[[], object]:
    """Add the current request to the list. Return the function that takes it off."""
    request = OpenRequest(
        id=current_request_id(),
        client_id=current_client_id(),
        address=client_address(),
        route=str(flask.request.url_rule),
        meter=meter,
    )
    _open_requests()[request.id] = request
    return partial(_open_requests().pop, request.id, None)


@routes.get("/admin/requests")
@for_admins
def list_requests() -> flask.Response:
    response = json_response({"requests": [*map(_describe, _open_requests().copy().values())]})
    response.cache_control.no_store = True
    return response


@routes.post("/admin/requests/<request_id>/cancel")
@for_admins
def cancel(request_id: str) -> flask.Response:
    if not (request := _open_requests().get(request_id)):
        raise ApiError(404, "No request under way has this id")
    if not current_settings().quiet:
        log.info("%s cancels the request %s", current_meter().caller.name or "an admin", request.id)
    request.meter.cancel(CancelledError())
    return json_response({"success": True})


def _describe(request: OpenRequest) -> Json:
    meter, jobs = request.meter, request.meter.jobs
    queue_s, num_counted = meter.queue_s(), meter.num_prompt_tokens
    prompts = [job for job in jobs if not job.repeats_prompt]
    return {
        "id": request.id,
        "client_id": request.client_id or None,
        "key": meter.caller.name or None,
        "address": request.address,
        "route": request.route,
        "model": meter.model_name or None,
        "state": state_of(meter),
        "age_s": round(time.monotonic() - meter.started_at, 3),
        "queue_s": None if queue_s is None else round(queue_s, 3),
        "replies": len(jobs) or None,
        "prompt_tokens": sum(job.num_prompt_tokens for job in prompts) or num_counted,
        "processed_tokens": sum(job.num_processed for job in prompts) or num_counted,
        "completion_tokens": meter.num_completion_tokens,
    }


def state_of(meter: Meter) -> str:
    if meter.is_cancelled:
        return "cancelling"
    if meter.is_waiting_for_model:
        return "loading"
    if states := {job.state for job in meter.jobs}:  # The job that is furthest on speaks for all.
        return next(
            (each for each in ("decoding", "prefill", "queued") if each in states), "sending"
        )
    model = current_catalog().get(meter.model_name)
    if isinstance(model, RemoteModel):
        return "relayed"
    return "encoding" if model and model.role in ("embedding", "rerank") else "preparing"
