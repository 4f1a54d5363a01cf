"""The soak's requests: a few questions in every dialect, and ways to get a request wrong."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from benchmarks import client

Json = dict[str, Any]

# Long enough to fill some KV blocks, which questions then share through the prefix cache.
PREAMBLE = "You are helping a new colleague, who is curious and likes thorough answers. " * 2
QUESTIONS = (
    "What is a mutex, and when do I need one?",
    "Write a Python function that merges two sorted lists.",
    "Tell a story about a lighthouse keeper and a café in 東京.",
    f"{PREAMBLE}Why is the sky blue?",
    f"{PREAMBLE}How does a hash table work?",
    f"{PREAMBLE}Repeat this list twice: red, green, blue, cyan, magenta, yellow, black.",
)
REPLY_TOKENS = (12, 48, 96)


@dataclass(frozen=True)
class Dialect:
    route: str
    body: Callable[[str, int], Json]  # from a question, and the most tokens in its reply
    text: Callable[[Json], str | None]  # of a whole reply, or of one event
    is_last: Callable[[Json], object]  # for events


def _user(question: str) -> list[Json]:
    return [{"role": "user", "content": question}]


def _chat_text(item: Json) -> str | None:
    choice = item["choices"][0]
    return choice.get("delta", choice.get("message")).get("content")


def _responses_text(item: Json) -> str | None:
    if "output" in item:
        return item["output"][0]["content"][0]["text"]
    return item["delta"] if item["type"] == "response.output_text.delta" else None


def _anthropic_text(item: Json) -> str | None:
    return (item["content"][0] if "content" in item else item.get("delta", {})).get("text")


DIALECTS = (
    Dialect(
        "/completion",
        lambda question, count: {"prompt": f"[INST] {question} [/INST]", "n_predict": count},
        lambda item: item["content"],
        lambda item: item["stop"],
    ),
    Dialect(
        "/v1/completions",
        lambda question, count: {"prompt": f"{question} Well,", "max_tokens": count},
        lambda item: item["choices"][0]["text"],
        lambda item: item["choices"][0]["finish_reason"],
    ),
    Dialect(
        "/v1/chat/completions",
        lambda question, count: {"messages": _user(question), "max_tokens": count},
        _chat_text,
        lambda item: item["choices"][0]["finish_reason"],
    ),
    Dialect(
        "/v1/responses",
        lambda question, count: {"input": question, "max_output_tokens": count},
        _responses_text,
        lambda item: item["type"] in ("response.completed", "response.incomplete"),
    ),
    Dialect(
        "/v1/messages",
        lambda question, count: {"messages": _user(question), "max_tokens": count},
        _anthropic_text,
        lambda item: item["type"] == "message_stop",
    ),
    Dialect(
        "/api/chat",
        lambda question, count: {
            "messages": _user(question),
            "options": {"num_predict": count, "temperature": 0},
        },
        lambda item: item["message"]["content"],
        lambda item: item["done"],
    ),
)

BAD_REQUESTS = (
    ("/completion", '{"prompt": "cut off'),
    ("/completion", '{"prompt": [1, 2, 99999999]}'),
    ("/completion", '{"prompt": "Hi", "grammar": "root ::= ("}'),
    ("/v1/completions", json.dumps({"prompt": "far too long " * 2000})),
    ("/v1/completions", '{"prompt": "Hi", "temperature": NaN}'),
    ("/v1/chat/completions", '{"messages": "Hi"}'),
    ("/v1/messages", '{"messages": ' + "[" * 5000),
    ("/api/chat", "[]"),
    ("/v1/nothing", "{}"),
)


@dataclass(frozen=True)
class Case:
    """A greedy request, whose text must not depend on what else the server does."""

    model: str
    dialect: Dialect
    question: str
    num_tokens: int

    def body(self, is_streamed: bool) -> str:
        body = self.dialect.body(self.question, self.num_tokens)
        return json.dumps(body | {"model": self.model, "temperature": 0, "stream": is_streamed})

    def read(self, response: HTTPResponse, is_streamed: bool) -> str | None:
        """Return the reply's text, or None if its stream did not end properly."""
        items = list(_events(response)) if is_streamed else [json.load(response)]
        if is_streamed and (not items or "error" in items[-1]):
            return None
        if is_streamed and not self.dialect.is_last(items[-1]):
            return None
        return "".join(self.dialect.text(item) or "" for item in items)


def make_cases(rng: random.Random, model: str) -> list[Case]:
    return [
        Case(model, d, question, rng.choice(REPLY_TOKENS))
        for d in DIALECTS
        for question in QUESTIONS
    ]


def send(port: int, route: str, body: str, key: str) -> closing[HTTPConnection]:
    connection = HTTPConnection(client.HOST, port, timeout=client.TIMEOUT_S)
    connection.request("POST", route, body, client.headers(key))
    return closing(connection)


def _events(response: HTTPResponse) -> Iterator[Json]:
    """Parse a stream of server-sent events or of JSON lines."""
    lines = (line.removeprefix(b"data: ") for line in response)
    return (json.loads(line) for line in lines if line.startswith(b"{"))
