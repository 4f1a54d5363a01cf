"""Races llama-server to the first token about an image, and to that of a second turn about it.

Both servers get the same two GGUF files, such as SmolVLM-256M's from llama.cpp's converter. They
take turns, each round with a new image. llama-server runs with flash attention, as that is faster.
"""

import argparse
import base64
import io
import random
import time
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import psutil
from PIL import Image, ImageDraw

from benchmarks import client
from benchmarks.report import describe_machine, header, row
from benchmarks.servers import Ours, Peer, Pool, Server

SIZE = 1280, 720
CONTEXT_TOKENS = 8192


class Turn(NamedTuple):
    seconds: float
    num_tokens: int
    num_cached_tokens: int


def draw_screenshot(seed: int) -> str:
    """Return a data: URL of a PNG with some windows of text."""
    chance, image = random.Random(seed), Image.new("RGB", SIZE, "white")
    pen = ImageDraw.Draw(image)
    for _ in range(8):
        x, y = (chance.randrange(side - 200) for side in SIZE)
        pen.rectangle((x, y, x + 400, y + 200), tuple(chance.choices(range(128, 256), k=3)))
        pen.text((x + 10, y + 10), f"Window {chance.random()}", "black", font_size=24)
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def converse(port: int, image: str) -> tuple[Turn, Turn]:
    """Time two turns. Each reply is one token, so a request ends with its first."""
    parts = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "text", "text": "What does this show?"},
    ]
    first: list[Any] = [{"role": "user", "content": parts}]
    more = [{"role": "assistant", "content": "Windows."}, {"role": "user", "content": "How many?"}]
    return ask(port, first), ask(port, first + more)


def ask(port: int, messages: list[Any]) -> Turn:
    sent_s = time.perf_counter()
    reply = client.post(port, "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    seconds = time.perf_counter() - sent_s
    return Turn(seconds, reply["usage"]["prompt_tokens"], reply["timings"]["cache_n"])


def describe(turns: tuple[Turn, ...]) -> tuple[str, str]:
    seconds = [turn.seconds for turn in turns]
    tokens = f"{turns[-1].num_tokens} ({turns[-1].num_cached_tokens})"
    return f"{median(seconds):.3g} ({min(seconds):.3g} to {max(seconds):.3g})", tokens


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.images", description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("mmproj", help="its vision tower's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()
    tower = f"--mmproj {args.mmproj}"
    servers: dict[str, Server] = {
        "llama_serve": Ours(args.model, 1, args.threads, tower, "auto"),
        "llama-server": Peer(args.model, args.threads, CONTEXT_TOKENS, f"{tower} -np 1 -fa on"),
    }

    results = defaultdict(list)
    with Pool() as pool:
        for round_ in range(1 + args.rounds):  # The first is a warm-up.
            for name in [*servers][:: -1 if round_ % 2 else 1]:
                with pool.use(servers[name]) as running:
                    results[name].append(converse(running.port, draw_screenshot(round_)))
    print(f"{describe_machine(args.threads)}. Seconds: the median, and the range.\n")
    print(header("Server", "First turn", "Tokens (cached)", "Second turn", "Tokens (cached)"))
    for name, rounds in results.items():
        first, second = zip(*rounds[1:], strict=True)
        print(row(name, *describe(first), *describe(second)))


if __name__ == "__main__":
    main()
