"""Measures one key's short request under another key's load, and two flooding keys' shares.

Run it as `python -m benchmarks.fairness`. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from statistics import median
from typing import Any

from benchmarks import BenchmarkError, client
from benchmarks.assets import SMALL, run
from benchmarks.report import header, row
from benchmarks.servers import Ours, serve

MIN_LOAD_S, MAX_ATTEMPTS = 10.0, 3
MAX_FRACTION, MAX_SHARE_ERROR = 0.1, 0.1  # the goals
PAUSE_S = 0.7  # between short requests
KV_TOKENS = 8192
SETTLE_S, FLOOD_S = 3.0, 15.0
WEIGHTS = {"a": 1, "b": 3}
KEY_FLAGS = {
    **{name: f"--weight {weight} --max_requests unlimited" for name, weight in WEIGHTS.items()},
    "single": "--max_requests 1",
    "probe": "",
}


@dataclass(frozen=True)
class Key:
    port: int
    secret: str

    @contextmanager
    def send(self, path: str, **body: Any) -> Iterator[HTTPConnection]:
        """Send a request, and hang up when the block ends."""
        headers = {"Authorization": f"Bearer {self.secret}", "Content-Type": "application/json"}
        with closing(HTTPConnection(client.HOST, self.port, timeout=client.TIMEOUT_S)) as link:
            link.request("POST", path, json.dumps(body), headers)
            yield link

    def post(self, path: str, status: int = 200, **body: Any) -> None:
        with self.send(path, **body) as link:
            response = link.getresponse()
            text = response.read().decode()
        if response.status != status:
            raise BenchmarkError(f"{path} answered {response.status}: {text[:500]}")

    def complete(self, prompt: list[int] | list[list[int]], num_tokens: int, **more: Any) -> None:
        self.post("/v1/completions", **_fields(prompt, num_tokens), **more)

    def stream(self, prompt: list[int], num_tokens: int) -> Iterator[int]:
        """Yield the reply's length so far, at each event."""
        with self.send("/completion", **_fields(prompt, num_tokens), stream=True) as link:
            if (response := link.getresponse()).status != 200:
                raise BenchmarkError(f"/completion answered {response.status}")
            for line in response:
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])["tokens_predicted"]


Keys = dict[str, Key]


def _fields(prompt: list[int] | list[list[int]], num_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": num_tokens, "ignore_eos": True, **client.SAMPLING}


def _tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def _words(num_chars: int) -> str:
    return " ".join(f"{random.getrandbits(20):05x}" for _ in range(num_chars // 6))


HELD_PROMPT = _tokens(3 * KV_TOKENS // 10)
HUGE_TEXT, LONG_TEXT = _words(3_600_000), _words(60_000)


def long_prompt(keys: Keys, size: int) -> None:
    """A size that exceeds the context is sent as several prompts."""
    count = math.ceil(size / (KV_TOKENS - 192))
    keys["a"].complete([_tokens(size // count) for _ in range(count)], 1)


def many_prompts(keys: Keys, size: int) -> None:
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(lambda _: keys["a"].complete(_tokens(60), 1), range(size)))


def many_replies(keys: Keys, size: int) -> None:
    keys["single"].complete([_tokens(8) for _ in range(8)], size, n=128)


def prompt_that_does_not_fit(keys: Keys, size: int) -> None:
    """The load lasts as long as the reply that holds 30% of the cache."""
    reply = keys["a"].stream(HELD_PROMPT, min(size, KV_TOKENS - len(HELD_PROMPT) - 64))
    next(reply)
    with keys["a"].send("/completion", **_fields(_tokens(8 * KV_TOKENS // 10), 1)):
        list(reply)


def huge_texts(keys: Keys, size: int) -> None:
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: keys["a"].post("/completion", 400, prompt=HUGE_TEXT), range(size)))


def short_completion(key: Key) -> None:
    key.complete(_tokens(12), 4)


def short_tokenization(key: Key) -> None:
    key.post("/tokenize", content=LONG_TEXT)


@dataclass(frozen=True)
class Load:
    name: str  # with {} for its size
    size: int  # to begin with
    send: Callable[[Keys, int], None]
    probe: Callable[[Key], None] = short_completion
    cached_prompt: list[int] | None = None


LOADS = [
    Load("A prompt of {:,} tokens", 5000, long_prompt),
    Load("{:,} prompts of 60 tokens, 50 at a time", 120, many_prompts),
    Load("One request for 1,024 replies of {:,} tokens", 2, many_replies),
    Load(
        "A prompt that does not fit, behind a reply of {:,} tokens",
        800,
        prompt_that_does_not_fit,
        cached_prompt=HELD_PROMPT,
    ),
    Load("{:,} prompts of 3.6 million characters, 3 at a time", 3, huge_texts, short_tokenization),
]


def _time(action: Callable[..., None], *arguments: Any) -> float:
    started_at = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started_at


def measure_load(keys: Keys, load: Load) -> tuple[int, float, list[float]]:
    """Grow the load until it lasts MIN_LOAD_S. Return its size and time, and the probes' times."""
    size = load.size
    for _ in range(MAX_ATTEMPTS):
        if load.cached_prompt:
            keys["a"].complete(load.cached_prompt, 1)
        with ThreadPoolExecutor(1) as pool:
            running, probes_s = pool.submit(_time, load.send, keys, size), []
            while wait([running], PAUSE_S).not_done:
                probes_s.append(_time(load.probe, keys["probe"]))
        if (load_s := running.result()) >= MIN_LOAD_S:
            return size, load_s, probes_s
        size = math.ceil(1.25 * size * MIN_LOAD_S / load_s)
    raise BenchmarkError(f"{load.name.format(size)}: the load ends too soon")


def measure_shares(keys: Keys, num_clients: int, num_in: int, num_out: int) -> dict[str, int]:
    """Return the prompt and reply tokens that each flooding key gets in FLOOD_S."""
    start = time.perf_counter() + SETTLE_S

    def flood(name: str) -> int:
        num_served = 0
        while True:
            num_counted = -num_in
            for length in keys[name].stream(_tokens(num_in), num_out):
                if (now := time.perf_counter()) > start + FLOOD_S:
                    return num_served
                num_served += (length - num_counted) * (now >= start)
                num_counted = length

    with ThreadPoolExecutor(num_clients * len(WEIGHTS)) as pool:
        floods = {name: pool.map(flood, [name] * num_clients) for name in WEIGHTS}
        return {name: sum(counts) for name, counts in floods.items()}


def report(keys: Keys) -> bool:
    """Print both tables, and return whether every goal was met."""
    is_met = True
    short_completion(keys["a"])
    print(header("Load", "Lasts, s", "Short request alone, s", "Median", "Longest", "Of the load"))
    for load in LOADS:
        alone_s = median(_time(load.probe, keys["a"]) for _ in range(3))
        size, load_s, probes_s = measure_load(keys, load)
        times = (f"{seconds:.2f}" for seconds in (alone_s, median(probes_s), max(probes_s)))
        fraction = max(probes_s) / load_s
        print(row(load.name.format(size), f"{load_s:.1f}", *times, f"{fraction:.1%}"), flush=True)
        is_met &= fraction < MAX_FRACTION
    print("\n" + header("Flood", "Tokens at weight 1", "At weight 3", "Off the weights by"))
    for num_clients, num_in, num_out in ((12, 64, 1), (72, 4, 24)):
        served = measure_shares(keys, num_clients, num_in, num_out)
        fair = sum(served.values()) / sum(WEIGHTS.values())
        error = max(abs(served[name] / weight / fair - 1) for name, weight in WEIGHTS.items())
        name = f"{num_clients} clients a key: {num_in} tokens in, {num_out} out"
        print(row(name, *(f"{count:,}" for count in served.values()), f"{error:.1%}"), flush=True)
        is_met &= error < MAX_SHARE_ERROR
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    num_threads = parser.parse_args().threads
    with tempfile.TemporaryDirectory() as folder:
        database = f"--database {folder}/keys.db"
        add_key = (sys.executable, "-m", "llama_serve", "keys", "add", *database.split())
        secrets = {name: run(*add_key, name, *flags.split()) for name, flags in KEY_FLAGS.items()}
        flags = f"{database} --kv_cache_tokens {KV_TOKENS} --max_seq_len {KV_TOKENS} --quiet"
        with serve(Ours(SMALL, 1, num_threads, flags)) as running:
            keys = {name: Key(running.port, secret.strip()) for name, secret in secrets.items()}
            return 0 if report(keys) else 1


if __name__ == "__main__":
    sys.exit(main())
