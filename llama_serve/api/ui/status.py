"""All that the page shows of the server, in one reply that it asks for every second."""

import time

import flask
import msgspec

from llama_serve.api.core.catalog import (
    LocalModel,
    Model,
    ServedModel,
    current_catalog,
    describe_state,
)
from llama_serve.api.core.monitoring import totals_of
from llama_serve.api.gateway import RemoteModel
from llama_serve.api.http.body import Json, json_response
from llama_serve.config.settings import Settings


def status() -> flask.Response:
    settings: Settings = flask.current_app.extensions["settings"]
    response = json_response(
        {
            "time_s": time.time(),  # The page computes rates by this clock, free of network delay.
            "needs_key": settings.needs_key,
            "keeps_usage": bool(settings.database),
            "models": [_describe(model) for model in current_catalog().models],
        }
    )
    response.cache_control.no_store = True
    return response


def _describe(model: Model) -> Json:
    facts: Json = {
        "name": model.name,
        "role": model.role,
        "status": describe_state(model),
        "max_seq_len": model.max_seq_len,
        "sees_images": model.sees_images,
        "reports_progress": True,
        "can_infill": model.role == "infill"
        or (isinstance(model, ServedModel) and model.text.prompts.can_infill),
        "totals": totals_of(model, model.metrics.live_sums()),
    }
    if isinstance(model, LocalModel):
        facts["local"] = msgspec.structs.asdict(model.limits)
        totals = facts["totals"]
        # The engine reports only after a step, and a long prompt's first step takes seconds. With
        # nothing else running, the engine has begun on one of the waiting jobs, with unknown KV.
        if totals["queued"] and not totals["running"]:
            totals |= {"running": 1, "queued": totals["queued"] - 1, "kv_cache_tokens": None}
    elif isinstance(model, RemoteModel):
        upstreams = model.pool.upstreams  # Their addresses are not shown to users.
        facts["upstreams"] = {"all": len(upstreams), "up": len(model.pool.up(tried=()))}
        # Another kind of server may refuse `return_progress`.
        facts["reports_progress"] = all(each.reports_counts for each in upstreams)
        facts["totals"] |= {"running": sum(each.num_requests for each in upstreams), "queued": 0}
    return facts
