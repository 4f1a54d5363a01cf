"""The conformance script notices what it should, and the manual lists what it lets pass."""

import httpx

from conformance.deliberate import DELIBERATE
from conformance.shapes import differences, shape_of
from tests.support.models import ROOT


def compare(ours, theirs):
    return differences(shape_of(ours), shape_of(theirs))


def reply(body, status=200):
    return httpx.Response(status, json=body)


def stream(text):
    return httpx.Response(200, text=text, headers={"Content-Type": "text/event-stream"})


def test_values_may_differ_but_not_statuses_keys_or_types():
    assert compare(reply({"a": ["x"], "b": 1}), reply({"b": 2, "a": ["y", "z"]})) == []
    assert compare(reply({"a": 1}), reply({}, 400)) == ["status: 200 / 400"]
    ours = reply({"a": [{"b": 1}], "c": {"d": 1}, "type": "x"})
    assert compare(ours, reply({"a": [{"b": 1}, {"b": None}], "type": "y"})) == [
        "body.a[].b: integer / integer|null",
        "body.c: object / absent",
        "body.type: 'x' / 'y'",
    ]


def test_streams_are_compared_by_their_events_and_their_end():
    ours, theirs = stream('data: {"a":1}\n\ndata: [DONE]\n\n'), stream('data: {"a":1.5}\n\n')
    assert compare(ours, theirs) == ["end: [DONE] / none", "events[].a: integer / float"]


def test_metrics_are_compared_by_name_and_kind():
    ours, theirs = "# TYPE a counter\na 1\n# TYPE b gauge\nb 1\n", "# TYPE a counter\na 2\n"
    replies = (httpx.Response(200, text=text) for text in (ours, theirs))
    assert compare(*replies) == ["b: gauge / absent"]


def test_the_manual_lists_every_deliberate_difference():
    manual = (ROOT / "docs/api.md").read_text()
    assert [rule.reason for rule in DELIBERATE if f"| {rule.reason} |" not in manual] == []
