"""What a request leaves behind: its id, its line in a JSON log, and the server's metrics."""

import json
import re
import socket
import subprocess
import sys
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llama_serve import __version__
from llama_serve.api.app import ApiServer
from llama_serve.api.core.catalog import Model
from llama_serve.config.settings import Settings
from tests.http.admin.office import ADMIN, MONITOR, USER
from tests.support.waiting import PATIENCE_S, wait_until


def scrape(office, reader, name):
    """A metric's values, by its labels' values."""
    text = office.http.get("/metrics", headers=reader.headers).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {tuple(s.labels.values()): s.value for s in samples if s.name == f"llama_serve:{name}"}


def test_every_reply_has_an_id_of_its_own(office):
    own = {"X-Request-Id": "mine"}
    responses = [
        *(office.http.get(path, headers=own) for path in ("/", "/health", "/v1/models", "/none")),
        office.http.options("/completion"),
        office.ask(USER, stream=True),
        office.ask(USER, "/v1/messages", messages=5),
        office.ask(USER, "/v1/completions", model="far"),
    ]
    ids = {response.headers["X-Request-Id"] for response in responses}
    with socket.create_connection(("127.0.0.1", office.port), PATIENCE_S) as client:
        client.sendall(b"not HTTP\r\n\r\n")
        ids.add(re.search(r"X-Request-Id: (\w+)", client.recv(1000).decode())[1])
    assert len(ids) == len(responses) + 1


def test_a_line_in_json_has_the_facts_as_fields(office):
    response = office.ask(USER, prompt=[5, 6, 7])
    line = office.line_of(request_id := response.headers["X-Request-Id"])
    assert datetime.fromisoformat(line.pop("time")).tzinfo
    assert line.pop("duration_s") >= line.pop("first_token_s") >= line.pop("queue_s") >= 0
    assert f" {request_id} api_key#2 200 POST /completion smol: " in line.pop("message")
    assert line == {
        "level": "info",
        "pid": office.process.pid,
        "id": request_id,
        "key": "api_key#2",
        "status": 200,
        "final_status": 200,
        "method": "POST",
        "route": "/completion",
        "model": "smol",
        "prompt_tokens": 3,
        "cached_tokens": 1,
        "completion_tokens": 8,
        "tokens_per_s": 10,
        "ending": "end of turn",
    }


def test_a_refusal_has_the_date_the_ids_the_key_and_the_cause(office):
    ann = office.new_person()
    ann.headers["X-Request-Id"] = b'a") 200 \x9b' + b"x" * 500
    request_id = office.ask(ann, seed="private").headers["X-Request-Id"]
    own_id = re.escape(r'("a\") 200 \u009b' + "x" * 119 + '")')
    assert re.fullmatch(
        rf"\d{{4}}-\d\d-\d\d [\d:]{{8}} {request_id} {own_id} {ann.name} 400 POST /completion "
        r"smol: [\d.]+ s in all, error: seed: Expected `int`, got `str`",
        office.line_of(request_id)["message"],
    )
    line = office.line_of(office.ask(MONITOR).headers["X-Request-Id"])
    assert (line["status"], line["key"]) == (403, "metrics_key#1")


@pytest.mark.parametrize("status", [400, 401, 500])
def test_an_upstreams_words_stay_out_of_the_log(office, monkeypatch, status):
    refusal = {"error": {"message": "private"}}
    monkeypatch.setattr(office.upstream, "answer", lambda call: call.reply(refusal, status))
    response = office.ask(USER, "/v1/completions", model="far")
    line = office.line_of(response.headers["X-Request-Id"])
    assert "upstream" in line["error"]
    assert "private" not in json.dumps(line)


def test_the_command_logs_in_json_from_its_first_line_to_its_last():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"--log_format json --model none --mlock --port {taken.getsockname()[1]}".split()
        result = subprocess.run([sys.executable, "-m", "llama_serve", *flags], capture_output=True)
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    assert "--mlock" in lines[0]["message"]
    assert (lines[-1]["level"], result.returncode) == ("error", 1)


def test_metrics_count_statuses_and_queue_time_and_give_the_version(office):
    office.line_of(office.ask(USER).headers["X-Request-Id"])
    before = scrape(office, MONITOR, "requests_total")
    num_queued = scrape(office, MONITOR, "queue_time_seconds_count")["smol",]
    with office.waiting(USER, model="smol") as (connection, _):
        office.cancel(office.await_request(state="queued")["id"])
        connection.getresponse().read()
    office.ask(USER, seed="x")
    after = before | {(s,): before.get((s,), 0) + 1 for s in ("200", "400", "410")}
    wait_until(lambda: scrape(office, MONITOR, "requests_total") == after)
    assert scrape(office, MONITOR, "queue_time_seconds_count")["smol",] == num_queued + 1
    assert scrape(office, MONITOR, "build_info") == {(__version__,): 1}


def test_a_key_sees_only_its_own_tokens_unless_it_is_for_watching(office):
    ann, bob = office.new_person(), office.new_person()
    for person in (ann, ann, bob):
        office.line_of(office.ask(person, prompt=[5, 6, 7]).headers["X-Request-Id"])
    own = {(ann.name, "prompt"): 6, (ann.name, "completion"): 16}
    assert scrape(office, ann, "key_tokens_total") == own
    for reader in (ADMIN, MONITOR):
        seen = scrape(office, reader, "key_tokens_total")
        assert (own | {(bob.name, "prompt"): 3}).items() <= seen.items()


def test_with_a_folder_of_models_a_lone_unloaded_one_has_its_label():
    api = ApiServer(Settings(models_dir="models"))
    api.catalog.add(Model(name="cold", role="chat", settings=Settings()))
    api.is_loading = False
    assert 'replies_total{model="cold"} 0.0' in api.app.test_client().get("/metrics").text
