"""Turns replies and metrics into sets of short facts, so that "nothing was lost" is a subset test.

A fact reads `.choices[].message.content: string`, or `.choices[].finish_reason = "stop"` for a
field whose values are names that programs compare with.
"""

import json
import re

NAMING_FIELDS = {
    *("code", "done", "done_reason", "finish_reason", "format", "object", "prompt_format"),
    *("reason", "role", "status", "stop", "stop_reason", "stop_type", "type"),
}
HEADERS = (
    *("Content-Type", "Cache-Control", "X-Accel-Buffering", "X-Truncated-Inputs"),
    *("Access-Control-Allow-Origin", "Access-Control-Allow-Headers"),
)
LIST_HEADERS = ("Access-Control-Allow-Methods", "Access-Control-Expose-Headers", "Vary")
NUMBER_HEADERS = ("Retry-After", "X-Token-Counts")  # Only their form is promised.
# Clients recognise a context overflow by these words in the error's message.
PHRASES = (
    *("maximum context length is N tokens", "exceed context limit"),
    *("prompt is too long: N tokens > N maximum", "the input length exceeds the context length"),
)
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


def of_json(value, path=""):
    """The path of an object that has a `type` includes it, as in `.content[]<tool_use>.id`."""
    if isinstance(value, dict):
        path += f"<{value['type']}>" if isinstance(value.get("type"), str) else ""
        inner = [of_json(item, f"{path}.{key}") for key, item in value.items()]
        return set().union(*inner) or {f"{path}: object"}
    if isinstance(value, list):
        return set().union(*(of_json(item, f"{path}[]") for item in value)) or {f"{path}: array"}
    if path.rpartition(".")[2] in NAMING_FIELDS:
        return {f"{path} = {json.dumps(value)}"}
    return {f"{path}: {_TYPES[type(value)]}"}


def of_response(response):
    """The status, the headers and the body. A stream has the facts of all its events together."""
    headers, facts = response.headers, {f"status {response.status_code}"}
    for name in filter(headers.__contains__, HEADERS):
        facts.add(f"header {name}: {headers[name]}")
    for name in LIST_HEADERS:
        facts |= {f"header {name}: {item}" for item in headers.get_list(name, split_commas=True)}
    for name in filter(headers.__contains__, NUMBER_HEADERS):
        facts.add(f"header {name}: {_without_numbers(headers[name])}")
    if response.is_error:
        facts |= {f"says {words}" for words in PHRASES if words in _without_numbers(response.text)}

    content_type = headers.get("Content-Type", "")
    if "event-stream" in content_type or "ndjson" in content_type:
        return facts.union(*map(_of_line, filter(None, response.text.split("\n"))))
    return facts | of_json(response.json()) if "json" in content_type and response.text else facts


def _of_line(line):
    if line in ("event: ping", 'data: {"type":"ping"}'):  # Only a slow machine sends these.
        return set()
    if line.startswith(("{", "data: {")):
        prefix, brace, rest = line.partition("{")
        return of_json(json.loads(brace + rest), prefix)
    return {_without_numbers(line)}  # such as `event: message_stop` and `data: [DONE]`


def _without_numbers(text):
    return re.sub(r"\d+", "N", text)


def of_metrics(text):
    """Each metric's type, and each series with its labels, from Prometheus's text format."""
    lines = [line for line in text.splitlines() if not line.startswith("# HELP")]
    return {line if line.startswith("# TYPE") else line.rpartition(" ")[0] for line in lines}


def of_help(text):
    """The flags that a --help text names."""
    return set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", text))


def missing(recorded, facts):
    """The recorded facts that no longer hold."""
    # An integer is a number too, and an array or object that was empty may have gained members.
    implied = {re.sub(r": integer$", ": number", fact) for fact in facts}
    for fact in facts:
        for step in re.finditer(r"\[\]|[.<]", fact):
            implied.add(fact[: step.start()] + (": array" if step[0] == "[]" else ": object"))
    return sorted(set(recorded) - facts - implied)


def cut_to(recorded, value):
    """`value` without the keys that `recorded` lacks, so that `==` allows additions."""
    if isinstance(recorded, dict) and isinstance(value, dict):
        return {key: cut_to(recorded[key], value[key]) for key in recorded if key in value}
    if isinstance(recorded, list) and isinstance(value, list) and len(recorded) == len(value):
        return list(map(cut_to, recorded, value))
    return value
