"""What the flags for sampling defaults, reasoning, the page and /slots do to requests."""

import shlex

import pytest
from msgspec.structs import asdict, replace

from llama_serve.command_line import parse_flags
from llama_serve.ipc.messages import Sampling
from tests.support.scripted_server import END, ROUTES, Server

DEFAULTS = {
    "repeat_last_n": 7,
    "typical_p": 0.5,
    "top_n_sigma": 2.0,
    "xtc_probability": 0.25,
    "xtc_threshold": 0.3,
    "dry_multiplier": 0.8,
    "dry_base": 2.0,
    "dry_allowed_length": 3,
    "dry_penalty_last_n": 100,
}
TEMPLATE = "{{ messages[-1].content }} thinks={{ enable_thinking }}"
FLAGS = "--quiet --no-ui --no-slots --reasoning off --dry-sequence-breaker ';'"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def flagged():
    words = [f"--{name.replace('_', '-')}={value}" for name, value in DEFAULTS.items()]
    server = Server(
        **asdict(parse_flags([*words, *shlex.split(FLAGS), "--chat-template", TEMPLATE]))
    )
    server.script = [END]
    try:
        yield server.start()
    finally:
        server.stop()


@pytest.mark.parametrize("route", ROUTES)
def test_sampling_flags_are_defaults_that_a_request_overrides(flagged, route):
    job = flagged.job_for(route)
    assert job.sampling == replace(job.sampling, **DEFAULTS, dry_sequence_breakers=(";",))
    assert job.dry_breakers
    off = {name: getattr(Sampling(), name) for name in DEFAULTS}
    job = flagged.job_for(route, **off)
    assert job.sampling == replace(job.sampling, **off)
    assert not job.dry_breakers


@pytest.mark.parametrize(
    ("fields", "thinks"), [({}, False), ({"chat_template_kwargs": {"enable_thinking": True}}, True)]
)
def test_reasoning_off_holds_unless_the_request_says_otherwise(flagged, fields, thinks):
    prompt = flagged.post("/apply-template", **ROUTES[CHAT], **fields).json()["prompt"]
    assert prompt.endswith(f"thinks={thinks}")


def test_no_ui_turns_the_page_and_its_routes_off(flagged, server):
    for path in ("/", "/index.html", "/page/setup.js", "/page/status"):
        assert [each.http.get(path).status_code for each in (server, flagged)] == [200, 404]
    assert flagged.post("/page/inspect", prompt="a").status_code == 404
    assert [each.http.get("/props").json()["ui"] for each in (server, flagged)] == [True, False]


def test_no_slots_turns_the_route_off(flagged):
    response = flagged.http.get("/slots")
    assert response.status_code == 501
    assert "--slots" in response.json()["error"]["message"]
    assert flagged.http.get("/props").json()["endpoint_slots"] is False
