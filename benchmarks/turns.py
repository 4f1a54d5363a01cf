"""Measures autocomplete's latency while a chat model on the same rank prefills a long prompt."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks import BenchmarkError, client
from benchmarks.assets import MEDIUM, SMALL
from benchmarks.client import Request
from benchmarks.race import Rules
from benchmarks.report import header, row
from benchmarks.servers import Ours, serve

NUM_CHAT_TOKENS = 4096
NUM_PROMPT_TOKENS, NUM_REPLY_TOKENS = 128, 16
PAUSE_S = 0.5  # between completions, as a typist's


def turns_report(rules: Rules) -> Iterator[str]:
    models = {"chat": {"model": MEDIUM}, "code": {"model": SMALL, "role": "infill"}}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "team.json")
        config.write_text(json.dumps({"models": models}))
        with serve(Ours(None, 1, rules.num_threads, f"--config {config}")) as running:
            _complete(running.port)
            alone, beside, chat_alone, chat_beside = [], [], [], []
            for _ in range(rules.num_rounds):
                alone += [_complete(running.port) for _ in range(5)]
                chat_alone.append(_chat(running.port))
                with ThreadPoolExecutor(1) as pool:
                    chat = pool.submit(_chat, running.port)
                    while time.sleep(PAUSE_S) or not chat.done():
                        seconds = _complete(running.port)
                        beside += [] if chat.done() else [seconds]
                    chat_beside.append(chat.result())
    if not beside:
        raise BenchmarkError("no completion ended before the chat model's prompt did")
    yield "Two decoders on one rank, in seconds: the median (and the longest).\n"
    yield header("Request", "Alone", "Beside the other")
    completion = f"135M: {NUM_PROMPT_TOKENS} tokens in and {NUM_REPLY_TOKENS} out"
    yield row(completion, _figure(alone), _figure(beside))
    yield row(f"360M: {NUM_CHAT_TOKENS:,} tokens in", _figure(chat_alone), _figure(chat_beside))


def _complete(port: int) -> float:
    return _seconds(port, "code", NUM_PROMPT_TOKENS, NUM_REPLY_TOKENS)


def _chat(port: int) -> float:
    return _seconds(port, "chat", NUM_CHAT_TOKENS, 1)


def _seconds(port: int, model: str, num_prompt_tokens: int, num_reply_tokens: int) -> float:
    prompt = random.choices(range(1000, 30000), k=num_prompt_tokens)
    request = Request(prompt, num_reply_tokens, 0, fields={"model": model})
    (reply,) = client.complete_all(port, [request])
    return reply.last_s - reply.sent_s


def _figure(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} ({max(seconds):.2f})"
