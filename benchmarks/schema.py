"""Measures how a JSON schema slows its own stream and others, and validates the replies."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

import jsonschema

from benchmarks import BenchmarkError, client
from benchmarks.assets import HERE, SMALL
from benchmarks.race import Rules
from benchmarks.report import header, row
from benchmarks.servers import Ours, serve

PROMPT = list(range(2000, 2016))
NUM_TOKENS = 96
NUM_SAMPLES = 200
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
ENDLESS = {"type": "array", "items": PERSON, "minItems": NUM_TOKENS}
LARGE = {
    "type": "object",
    "properties": {
        f"field_{i}": {"type": "string", "pattern": f"^[a-z]{{{i % 9},{i + 9}}}-{i}$"}
        for i in range(2000)
    },
}


def schema_report(rules: Rules) -> Iterator[str]:
    yield f"JSON schemas on {SMALL}:\n"
    yield header("What", "With a schema", "Without")
    with serve(Ours(SMALL, 1, rules.num_threads)) as running:
        port = running.port
        _decode_rate(port, None, seed=0)
        quiet_s = _longest_gap(port, None)
        for what in ("the server's first schema", "a schema of 2,000 patterns"):
            gap_s = _longest_gap(port, PERSON if "first" in what else LARGE)
            what = f"Longest pause in another stream, during {what}"
            yield row(what, f"{gap_s * 1000:.0f} ms", f"{quiet_s * 1000:.0f} ms")

        seeds = range(3 * rules.num_rounds * rules.num_repetitions)
        pairs = [(_decode_rate(port, ENDLESS, s), _decode_rate(port, None, s)) for s in seeds]
        held, free = map(median, zip(*pairs, strict=True))
        yield row("Tokens per second", f"{held:.1f} ({held / free:.0%})", f"{free:.1f}")

        with ThreadPoolExecutor(16) as pool:
            verdicts = list(pool.map(lambda seed: _verdict(port, seed), range(NUM_SAMPLES)))
        counts = ", ".join(f"{verdicts.count(v)} {v}" for v in ("valid", "cut short", "invalid"))
        yield row(f"{NUM_SAMPLES} sampled replies", counts, "-")


def _decode_rate(port: int, schema: Any, seed: int) -> float:
    """Return tokens/s without speculation, which would hide the cost on repetitive JSON."""
    request = client.Request(PROMPT, NUM_TOKENS, seed, schema, {"speculative.n_max": 0})
    (reply,) = client.complete_all(port, [request])
    if reply.num_tokens != NUM_TOKENS:
        raise BenchmarkError(f"asked for {NUM_TOKENS} tokens, but got {reply.num_tokens}")
    return reply.decode_rate


def _longest_gap(port: int, schema: Any) -> float:
    """Return the longest gap in a plain stream, while a one-token request with `schema` runs."""
    with ThreadPoolExecutor(1) as pool:
        watched = pool.submit(client.stream, port, client.Request(PROMPT, 4 * NUM_TOKENS, 0))
        time.sleep(0.3)
        client.complete_all(port, [client.Request(PROMPT[:1], 1, 0, schema)])
        if watched.done():
            raise BenchmarkError("the watched stream ended before the schema was ready")
        _, lines = watched.result()
    return max(later - earlier for (earlier, _), (later, _) in pairwise(lines))


def _verdict(port: int, seed: int) -> str:
    schemas = json.loads((HERE / "schemas.json").read_text())
    schema = schemas[seed % len(schemas)]
    _, lines = client.stream(port, client.Request(PROMPT, 256, seed, schema))
    events = [json.loads(line[5:]) for _, line in lines if line.strip()]
    if events[-1].get("stop_type") == "limit":
        return "cut short"
    try:
        value = json.loads("".join(event["content"] for event in events))
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    except (KeyError, ValueError, jsonschema.ValidationError):
        return "invalid"
    return "valid"
