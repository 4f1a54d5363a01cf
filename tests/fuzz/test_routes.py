"""Every route in Flask's map: no failure of ours, strict JSON, and only jobs that can be run."""

import json
import re
from collections import defaultdict
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_serve.api.app import ApiServer
from llama_serve.api.core.catalog import need_of
from tests.fuzz import strategies as ours
from tests.fuzz.bodies import BODIES, REFUSING
from tests.fuzz.effort import effort
from tests.fuzz.rig import DECODERS, SETTINGS

APP = ApiServer(SETTINGS).app
RULES = sorted(APP.url_map.iter_rules(), key=str)
PATHS = defaultdict(list)  # of each view that takes a body
for rule in RULES:
    if "POST" in rule.methods:
        PATHS[rule.endpoint].append(re.sub("<.*?>", "0", rule.rule))

FIELDS = [field for bodies in BODIES.values() for body in bodies for field in body.items()]
grafts = st.one_of(
    st.sampled_from(FIELDS),
    st.sampled_from([("stream", True), ("model", "cramped"), ("model", "embedding")]),
    st.tuples(st.sampled_from(["prompt", "input"]), ours.prompts),
)
strings = st.one_of(ours.texts, ours.texts, ours.prompts, st.just("half a pair \ud83e"))


def bodies_for(view):
    return [body for path in PATHS[view] for body in BODIES.get(path, ())]


def models_for(view):
    need = need_of(APP.view_functions[view])
    return [need] if need in ("embedding", "rerank") else list(DECODERS)


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def check(rig, response):
    """Only llama-server's features that are missing may answer with a 5xx."""
    assert response.status_code < 500 or response.status_code == 501, response.text
    assert "Internal error" not in response.text  # as a stream's last event
    assert not rig.faults, rig.jobs
    if response.status_code >= 400:
        assert response.mimetype == "application/json"
        assert not rig.jobs
    if response.request.method == "HEAD":
        return
    if response.mimetype == "application/json":
        strict(response.data.decode("ascii"))
    elif response.mimetype == "application/x-ndjson":
        assert [*map(strict, response.data.decode("ascii").splitlines())][-1]["done"]
    elif response.mimetype == "text/event-stream":
        *frames, rest = response.data.decode("ascii").removesuffix("data: [DONE]\n\n").split("\n\n")
        assert frames and not rest
        for frame in frames:
            strict(re.fullmatch(r"(?:event: \S+\n)?data: (.+)", frame)[1])


@pytest.mark.parametrize("view", PATHS)
def test_every_view_has_valid_bodies_to_start_from(rig, view):
    path, rig.reply = PATHS[view][0], "Hello"
    if path in REFUSING:
        assert rig.send(path, json={}).status_code == REFUSING[path]
        return
    assert bodies_for(view), f"add a body for {path} to tests/fuzz/bodies.py"
    for body in bodies_for(view):
        response = rig.send(path, json=body)
        assert response.status_code == 200, (body, response.text)
        check(rig, response)


@pytest.mark.parametrize("view", PATHS)
def test_a_changed_body_and_any_reply(rig, view):
    originals = bodies_for(view) or [{}]
    named = [body | {"model": model} for body in originals for model in models_for(view)]
    bodies = st.sampled_from(named).flatmap(lambda body: ours.mutants(body, grafts, strings))

    @effort(20 * len(originals))
    @given(path=st.sampled_from(PATHS[view]), body=bodies, reply=ours.replies)
    def run(path, body, reply):
        rig.reply = reply
        check(rig, rig.send(path, data=json.dumps(body)))

    run()


@effort(150)
@given(data=st.data(), path=st.sampled_from(sorted(BODIES)))
def test_a_body_with_damaged_bytes(rig, data, path):
    body = json.dumps(data.draw(st.sampled_from(BODIES[path])), ensure_ascii=False)
    encoding = data.draw(st.sampled_from(["utf-8"] * 4 + ["utf-8-sig", "utf-16"]))
    check(rig, rig.send(path, data=data.draw(ours.damaged(body.encode(encoding)))))


segments = st.sampled_from(["hermes", "rerank", "0", "9" * 5000, "..", "v1"]) | ours.texts
QUERIES = st.sampled_from(["model", "fail_on_no_slot", "ticket"])
HEADERS = (
    "Accept Authorization Content-Type Host If-None-Match Origin Originator Range Sec-Fetch-Site "
    "User-Agent Via X-Api-Key X-Cache-Salt Access-Control-Request-Headers"
)
header_values = ours.texts_of(["http://", "localhost", ":", "[", "]", "80", "Bearer ", "\xff"]).map(
    lambda text: re.sub("[^ -~\x80-\xff]", "", text)
)


@pytest.mark.parametrize("rule", RULES, ids=str)
@effort(6)
@given(
    prefix=st.sampled_from(["", "/v1", "/api/v1/", "/v1/engines/hermes"]),
    segment=segments,
    query=st.dictionaries(QUERIES, segments, max_size=2),
    headers=st.dictionaries(st.sampled_from(HEADERS.split()), header_values, max_size=3),
    data=st.data(),
)
def test_any_method_path_query_and_headers(rig, rule, prefix, segment, query, headers, data):
    own = sorted(rule.methods - {"HEAD", "OPTIONS"})
    method = data.draw(st.sampled_from([*own * 4, "HEAD", "OPTIONS", "DELETE"]))
    path = prefix + re.sub("<.*?>", quote(segment), rule.rule)
    body = BODIES.get(rule.rule, [{}])[0]
    check(rig, rig.send(path, method, query_string=query, headers=headers, json=body))
