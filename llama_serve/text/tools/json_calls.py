"""Parses tool calls that are written as JSON objects, as most families write them."""

import json

from llama_serve.text.tools.base import END_CALL, CallSink, ToolSyntax
from llama_serve.text.tools.scanner import Scanner, Waiting


class JsonSyntax(ToolSyntax):
    """One {"name": ..., "arguments": ...} object or several, with or without a list around them."""

    def parse(self, source: Scanner, out: CallSink, opener: str) -> Waiting[None]:
        is_list = yield from source.token("[")
        while (yield from source.token("{")) and (yield from _call(source, out, bool(opener))):
            if not (yield from source.token(",", ";")):
                break
        if is_list:
            yield from source.token("]")


def parse_arguments(source: Scanner, out: CallSink) -> Waiting[None]:
    """Stream the JSON arguments of a call that has started, and end the call if they are whole."""
    first = yield from source.peek()
    if first == "{":
        if (yield from source.json_value(out.add_arguments, END_CALL)):
            out.end_call("")
    elif first == '"':  # the object inside a string, as in OpenAI's API
        if text := (yield from _string(source)):
            out.end_call(text)
    elif (yield from source.accept("null")):
        out.end_call("{}")


def _call(source: Scanner, out: CallSink, is_announced: bool) -> Waiting[bool]:
    """Read an object's members, in any order, and return whether the object is a call."""
    name, has_started = "", False
    arguments: list[str] = []  # held here if they come before the name
    while (key := (yield from _string(source))) and (yield from source.token(":")):
        yield from source.space()
        if key == "name":
            name = yield from _string(source)
            if not is_announced and name not in out.tools:
                return has_started
        elif key in ("id", "type"):
            yield from _string(source)
        elif key not in ("arguments", "parameters") or has_started:
            return has_started
        elif name:
            has_started = True
            out.start_call(name)
            yield from parse_arguments(source, out)
        elif (yield from source.peek()) == "{":
            yield from source.json_value(arguments.append, END_CALL)
        yield from source.token(",")
    is_call = name and (is_announced or arguments)
    if (yield from source.token("}")) and is_call and not has_started:
        out.start_call(name)
        out.end_call("".join(arguments) or "{}")
        return True
    return has_started


def _string(source: Scanner) -> Waiting[str]:
    """Read the JSON string that comes next. Return "" if there is none."""
    written: list[str] = []
    yield from source.space()
    if (yield from source.peek()) == '"':
        yield from source.json_value(written.append, END_CALL)
    try:
        return str(json.loads("".join(written), strict=False)).encode(errors="replace").decode()
    except ValueError:
        return ""
