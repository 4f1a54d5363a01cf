"""/metrics, as Prometheus's own parser reads it."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llama_serve.ipc.messages import Occupancy, Output, Outputs
from tests.http.api.dialects import answered_with
from tests.support.scripted_server import END
from tests.support.waiting import wait_until


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    own = (family for family in families if family.name != "llama_serve:requests")  # the model's
    samples = (sample for family in own for sample in family.samples)
    return {sample.name.partition(":")[2]: sample.value for sample in samples}


def test_counters_sum_the_replies_of_every_dialect(server):
    before = scrape(server)
    steps = [
        {"tokens": [10], "elapsed_s": 0.25, "num_cached_tokens": 1},
        {"tokens": [11, 12, END], "elapsed_s": 1.25, "num_drafted": 5, "finish": "stop"},
    ]
    answered_with(server, lambda: server.post("/completion", prompt=[5, 6, 7], stream=True), *steps)
    answered_with(server, lambda: server.post("/api/generate", prompt="a b c", raw=True), *steps)
    after = scrape(server)
    assert {name: after[name] - before[name] for name in after if "_total" in name} == {
        "replies_total": 2,
        "preemptions_total": 0,
        "prompt_tokens_total": 4,
        "prompt_tokens_cached_total": 2,
        "prompt_seconds_total": pytest.approx(0.5),
        "tokens_predicted_total": 8,
        "tokens_predicted_seconds_total": pytest.approx(2),
        "spec_decode_num_draft_tokens_total": 10,
        "spec_decode_num_accepted_tokens_total": 4,
    }
    assert server.http.get("/props").json()["endpoint_metrics"] is True
    assert after["time_per_token_seconds_count"] - before["time_per_token_seconds_count"] == 2
    seconds = after["time_per_token_seconds_sum"] - before["time_per_token_seconds_sum"]
    assert seconds == pytest.approx(2 / 3)


def test_the_time_to_the_first_token_includes_the_queue(server):
    before, server.script = scrape(server), None
    connection = server.begin("/completion")
    job = server.next_job()
    time.sleep(0.2)
    server.emit(job, [END], "stop", elapsed_s=0.001)
    connection.getresponse().read()
    connection.close()
    name = "time_to_first_token_seconds_sum"
    assert scrape(server)[name] - before[name] >= 0.2


def test_the_json_totals_equal_the_counters(server):
    counters, totals = scrape(server), server.http.get("/v1/metrics").json()
    assert totals["completion_tokens"] == counters["tokens_predicted_total"] > 0
    assert totals["prompt_tokens"] == (
        counters["prompt_tokens_total"] + counters["prompt_tokens_cached_total"]
    )
    assert totals["models"]["smol"]["replies"] == totals["replies"] == counters["replies_total"]


def test_gauges_follow_the_jobs_and_a_cancelled_reply_counts(server):
    before, server.script = scrape(server), None
    connection = server.begin("/completion", n=70, stream=True)
    first = Output(server.next_job().id, [10], 0, 0.1)
    server.pipe.send(Outputs([first], {0: Occupancy(64, 2, 1024, 5)}))  # four jobs are on their way
    response = connection.getresponse()
    wait_until(lambda: scrape(server)["requests_processing"])
    during = scrape(server)
    assert (during["requests_processing"], during["requests_deferred"]) == (64, 6)
    assert (during["kv_cache_tokens"], during["kv_cache_usage_ratio"]) == (1024, 0.25)
    totals = server.http.get("/v1/metrics").json()["models"]["smol"]
    assert during["preemptions_total"] == totals["preemptions"] == 5
    response.close()
    connection.close()
    wait_until(lambda: scrape(server)["requests_processing"] == 0)
    assert scrape(server)["tokens_predicted_total"] == before["tokens_predicted_total"] + 1


def test_where_models_may_register_even_a_lone_one_has_its_label(server, new_server):
    gateway = new_server(model="smol", registration_secret="secret").start()
    assert 'llama_serve:replies_total{model="smol"} 0.0' in gateway.http.get("/metrics").text
    assert "model=" not in server.http.get("/metrics").text
