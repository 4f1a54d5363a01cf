"""/metrics, as Prometheus's own parser reads it."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.dialects import answered_with
from tests.api.harness import END, wait_until


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {sample.name.removeprefix("llamacpp:"): sample.value for sample in samples}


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
        "prompt_tokens_total": 4,
        "prompt_tokens_cached_total": 2,
        "prompt_seconds_total": pytest.approx(0.5),
        "tokens_predicted_total": 8,
        "tokens_predicted_seconds_total": pytest.approx(2),
        "spec_decode_num_draft_tokens_total": 10,
        "spec_decode_num_accepted_tokens_total": 4,
    }
    assert server.http.get("/props").json()["endpoint_metrics"] is True


def test_gauges_follow_the_jobs_and_a_cancelled_reply_counts(server):
    before, server.script = scrape(server), None
    connection = server.begin("/completion", n=70, stream=True)
    server.emit(server.next_job(), [10])
    response = connection.getresponse()
    during = scrape(server)
    assert (during["requests_processing"], during["requests_deferred"]) == (64, 6)
    response.close()
    connection.close()
    wait_until(lambda: scrape(server)["requests_processing"] == 0)
    assert scrape(server)["tokens_predicted_total"] == before["tokens_predicted_total"] + 1
