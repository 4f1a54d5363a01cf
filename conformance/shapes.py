"""Reduces a response to its shape (fields and types, without values), and compares two shapes."""

import json
import re
from collections import defaultdict

import httpx

Shape = dict[str, set[str]]  # a place, such as "body.choices[].text", and the types seen there

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
_TYPES |= {float: "float", type(None): "null"}
# The values of these keys are part of the protocol, so they must be equal too.
_LITERAL_KEYS = {"type", "object", "code", "role"}


def shape_of(response: httpx.Response) -> Shape:
    """Return the shape. A stream counts as an array of events; metrics, as names and kinds."""
    shape: Shape = defaultdict(set, status={str(response.status_code)})
    if origin := response.headers.get("Access-Control-Allow-Origin"):
        shape["origin"].add(origin)
    if response.headers.get("Content-Type", "").startswith("text/event-stream"):
        lines = response.text.split("\n")
        events = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        shape["end"].add(events.pop() if events[-1:] == ["[DONE]"] else "none")
        _add(shape, "events", [json.loads(event) for event in events])
    elif metrics := re.findall(r"(?m)^# TYPE (\S+) (\w+)$", response.text):
        shape.update({name: {kind} for name, kind in metrics})
    elif response.content:
        _add(shape, "body", response.json())
    return dict(shape)


def _add(shape: Shape, place: str, value: object) -> None:
    is_literal = place.rpartition(".")[2] in _LITERAL_KEYS and isinstance(value, str | int)
    shape[place].add(repr(value) if is_literal else _TYPES[type(value)])
    if isinstance(value, dict):
        for key, item in value.items():
            _add(shape, f"{place}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            _add(shape, f"{place}[]", item)


def differences(ours: Shape, theirs: Shape) -> list[str]:
    """List each difference as "place: ours / theirs", without those nested inside another."""
    places = ["status"] if ours["status"] != theirs["status"] else sorted(ours | theirs)
    differing: list[str] = []
    for place in places:
        is_inside = place.startswith(tuple(outer + mark for outer in differing for mark in ".["))
        if ours.get(place) != theirs.get(place) and not is_inside:
            differing.append(place)
    return [f"{place}: {_types(ours, place)} / {_types(theirs, place)}" for place in differing]


def _types(shape: Shape, place: str) -> str:
    return "|".join(sorted(shape.get(place, ["absent"])))
