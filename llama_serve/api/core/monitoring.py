"""/metrics for Prometheus, under llama-server's names where it has them, and totals in JSON."""

from collections.abc import Iterator, Mapping

import flask
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge

from llama_serve import __version__
from llama_serve.api.core.catalog import Catalog, LocalModel, Model, current_catalog
from llama_serve.api.core.meter import current_meter
from llama_serve.api.core.traffic import current_traffic
from llama_serve.api.http.auth import for_monitors
from llama_serve.api.http.body import json_response
from llama_serve.api.http.settings import current_settings

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# For each of a model's sums: its counter's name and help text.
_COUNTERS = {
    "replies": ("llama_serve:replies", "Replies, finished or not"),
    "prompt_n": ("llamacpp:prompt_tokens", "Prompt tokens computed"),
    "cache_n": ("llamacpp:prompt_tokens_cached", "Prompt tokens taken from the cache"),
    "prompt_ms": ("llamacpp:prompt_seconds", "Time from leaving the queue to the first token"),
    "predicted_n": ("llamacpp:tokens_predicted", "Tokens generated"),
    "predicted_ms": ("llamacpp:tokens_predicted_seconds", "Time from the first token to the last"),
    "draft_n": ("llamacpp:spec_decode_num_draft_tokens", "Draft tokens proposed"),
    "draft_n_accepted": ("llamacpp:spec_decode_num_accepted_tokens", "Draft tokens accepted"),
}

routes = flask.Blueprint("monitoring", __name__)


@routes.get("/metrics")
@for_monitors
def prometheus() -> flask.Response:
    text = generate_latest(_Collector(current_catalog()))
    return flask.Response(text, content_type=CONTENT_TYPE)


@routes.get("/v1/metrics")
@for_monitors
def totals() -> flask.Response:
    models = {m.name: totals_of(m, m.metrics.sums()) for m in current_catalog().models}
    names = ("replies", "prompt_tokens", "cached_tokens", "completion_tokens", "total_tokens")
    overall = {name: sum(model[name] for model in models.values()) for name in names}
    return json_response(overall | {"models": models})


def totals_of(model: Model, sums: Mapping[str, float]) -> dict[str, float]:
    num_prompt_tokens = sums["prompt_n"] + sums["cache_n"]
    totals = {
        "replies": sums["replies"],
        "prompt_tokens": num_prompt_tokens,
        "cached_tokens": sums["cache_n"],
        "completion_tokens": sums["predicted_n"],
        "total_tokens": num_prompt_tokens + sums["predicted_n"],
    }
    if isinstance(model, LocalModel):
        now = model.link.occupancy(model.index)
        totals |= {"running": now.num_running, "queued": now.num_waiting}
        totals |= {"kv_cache_tokens": now.num_kv_tokens, "preemptions": now.num_preemptions}
    return totals


class _Collector:
    def __init__(self, catalog: Catalog) -> None:
        self._models = catalog.models
        # A lone model has no label, as in llama-server, for scripts that read a bare name. Where
        # models come and go, a series must not change its name with their number.
        may_change = catalog.takes_members or bool(current_settings().models_dir)
        self._has_labels = len(self._models) > 1 or may_change

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for model in self._models:
            label = {"model": model.name} if self._has_labels else {}
            for family in _families(model):
                empty = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, empty).samples += [
                    sample._replace(labels=sample.labels | label)
                    for sample in family.samples
                    if not sample.name.endswith("_created")
                ]
        return [*merged.values(), *_server_families()]


def _server_families() -> Iterator[Metric]:
    traffic = current_traffic()
    requests = Counter("llama_serve:requests", "Requests, by how they ended", labels=["status"])
    for status, count in sorted(traffic.requests_by_status().items()):
        requests.add_metric([str(status)], count)
    tokens = Counter("llama_serve:key_tokens", "Tokens charged to a key", labels=["key", "kind"])
    for labels, count in sorted(traffic.tokens_by_key(current_meter().caller).items()):
        tokens.add_metric(labels, count)
    build = Gauge("llama_serve:build_info", "Always 1; see its label", labels=["version"])
    build.add_metric([__version__], 1)
    yield from (requests, tokens, build)


def _families(model: Model) -> Iterator[Metric]:
    sums = model.metrics.sums()
    for key, (name, meaning) in _COUNTERS.items():
        yield Counter(name, meaning, sums[key] / (1000 if key.endswith("_ms") else 1))
    for phase in ("prompt", "predicted"):
        rate = 1000 * sums[f"{phase}_n"] / sums[f"{phase}_ms"] if sums[f"{phase}_ms"] else 0
        yield Gauge(f"llamacpp:{phase}_tokens_seconds", "Mean tokens a second in one reply", rate)
    yield from model.metrics.time_to_first_token.collect()
    yield from model.metrics.time_per_token.collect()
    yield from model.metrics.queue_time.collect()
    if isinstance(model, LocalModel):
        now = model.link.occupancy(model.index)
        yield Gauge("llamacpp:requests_processing", "In the batch", now.num_running)
        yield Gauge("llamacpp:requests_deferred", "In the queue", now.num_waiting)
        yield Counter("llama_serve:preemptions", "For lack of KV cache", now.num_preemptions)
        if model.limits.num_state_slots:
            meaning = "Tokens computed again for want of a snapshot of recurrent state"
            yield Counter("llama_serve:snapshot_missed_tokens", meaning, now.num_snapshot_misses)
        if capacity := model.limits.kv_cache_tokens:
            used = now.num_kv_tokens
            yield Gauge("llamacpp:kv_cache_tokens", "Held by running requests", used)
            yield Gauge("llamacpp:kv_cache_usage_ratio", "As a share of all", used / capacity)
