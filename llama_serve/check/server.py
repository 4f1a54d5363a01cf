"""Starts the real server on a random model, and talks to it over HTTP on loopback."""

import json
import os
import re
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import msgspec
import urllib3

from llama_serve.backends.compare import truth
from llama_serve.check.model import regret
from llama_serve.check.model_folder import served_model, write_folder
from llama_serve.check.rig import Rig, Target
from llama_serve.check.table import Finding, Result, judge
from llama_serve.engine.runner import Runner
from llama_serve.engine.startup.self_test import logits_tolerance
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.logs import count
from llama_serve.parallel.step import count_blocks

CONTEXT = 2048  # The tools' prompt has a token for each byte.
MOST_STREAMS = 64
# What would make the server one of this check's ranks, or give it the settings of the user's own.
FOREIGN_VARIABLE = re.compile(r"RANK$|(LOCAL_)?WORLD_SIZE$|MASTER_|LLAMA_(?!SERVE_CPU_FLAGS)")
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "seed": 0, "max_tokens": 200}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "hourly": {"type": "boolean"}},
    "required": ["city", "hourly"],
    "additionalProperties": False,
}
VALID = [{"city": city, "hourly": hourly} for city in ("Oslo", "Lima") for hourly in (False, True)]


class Server:
    """A server with a rank on each GPU. It is ready once it has been made."""

    def __init__(self, target: Target) -> None:
        self.num_ranks = max(target.num_gpus, 1)
        self.source = served_model(target, self.num_ranks)
        self._log = TemporaryFile()  # noqa: SIM115
        self._http = urllib3.PoolManager(maxsize=MOST_STREAMS, retries=False)
        with TemporaryDirectory() as folder:
            write_folder(Path(folder), self.source)
            self.process = subprocess.Popen(
                _command(target, folder, self.num_ranks),
                env={k: v for k, v in os.environ.items() if not FOREIGN_VARIABLE.match(k)},
                stdout=self._log,
                stderr=self._log,
            )
            weakref.finalize(self, self.process.kill)  # Its ranks end when it does.
            while not self._is_ready():
                if self.process.poll() is not None:
                    raise FatalError(f"the server did not start: {self.last_words()}")
                time.sleep(0.1)

    def request(self, path: str, body: dict[str, Any] | None = None) -> str:
        reply = self._http.request("POST" if body else "GET", self._url + path, json=body)
        text = reply.data.decode()
        if reply.status != 200:
            raise FatalError(f"{path} answered {reply.status}: {text.strip()}")
        return text

    def chat(self, **fields: Any) -> Any:
        """Return the assistant's message."""
        reply = json.loads(self.request("/v1/chat/completions", CHAT | fields))
        return reply["choices"][0]["message"]

    def last_words(self) -> str:
        return self._read_log().strip().rpartition("\n")[2]

    def _read_log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def _is_ready(self) -> bool:
        if found := re.search(r"serving at (http://127\.0\.0\.1:\d+)\D", self._read_log()):
            self._url = found[1]
            with suppress(FatalError, urllib3.exceptions.HTTPError):
                return bool(self.request("/health"))
        return False


def _command(target: Target, folder: str, num_ranks: int) -> list[str]:
    flags = {
        "model": folder,
        "ranks": num_ranks,
        "backend": target.backend,
        "dtype": str(target.dtype).removeprefix("torch."),
        "max_seq_len": CONTEXT,
        "max_batch_size": _count_streams(target),
        "kv_cache_tokens": 4 * CONTEXT,
        "host": "127.0.0.1",
        "port": 0,
    }
    options = (f"--{name}={value}" for name, value in flags.items())
    return [sys.executable, "-m", "llama_serve", "--offline", *options]


def _count_streams(target: Target) -> int:
    return target.size(MOST_STREAMS, 8)


def _server(rig: Rig) -> Server:
    return rig.hold("server", lambda: Server(rig.target))


def start(rig: Rig) -> Result:
    server = _server(rig)
    backend = json.loads(server.request("/props"))["backend"]
    detail = f"{count(server.num_ranks, 'rank')}, on the {backend} back end"
    return Result("ok" if backend == rig.target.backend else "FAILED", detail)


def stream(rig: Rig) -> Result:
    num_tokens = 32
    fields = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    text = _server(rig).request("/v1/chat/completions", CHAT | fields | {"max_tokens": num_tokens})
    *events, end = re.findall(r"^data: (.*)$", text, re.MULTILINE)
    if end != "[DONE]" or "usage" not in (last := json.loads(events[-1])):
        return Result("FAILED", f"it broke off: {(events[-1] if end == '[DONE]' else end)}")
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    num_pieces = sum(bool(choice["delta"].get("content")) for choice in choices)
    num_sent = last["usage"]["completion_tokens"]
    detail = f"{num_sent} of {num_tokens} tokens, in {count(num_pieces, 'piece')}"
    return Result("ok" if num_sent == num_tokens and num_pieces else "FAILED", detail)


def crowd(rig: Rig) -> Result:
    """Greedy replies to a batch of requests at once, judged by the reference back end."""
    server, num_tokens = _server(rig), 16
    prompts = [list(range(n, 2 * n)) for n in range(1, _count_streams(rig.target) + 1)]

    def complete(prompt: list[int]) -> list[int]:
        body = {"prompt": prompt, "n_predict": num_tokens, "temperature": 0, "return_tokens": True}
        return list(json.loads(server.request("/completion", body))["tokens"])

    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(complete, prompts))
    longest = len(prompts[-1]) + num_tokens
    reference = Runner(Decoder(server.source, truth()), count_blocks(longest) + 1, longest)
    limit = logits_tolerance(server.source, rig.target.dtype, [[longest]])
    label = f"greedy tokens of {len(prompts)} requests"
    return judge([Finding(label, regret(reference, prompts, replies), limit)])


def tools(rig: Rig) -> Result:
    tool = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}
    message = _server(rig).chat(tools=[tool], tool_choice="required", parallel_tool_calls=False)
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    if [call["name"] for call in calls] != ["forecast"]:
        return Result("FAILED", f"not one call of the tool: {message!a}")
    return _judge_json(calls[0]["arguments"])


def schema(rig: Rig) -> Result:
    format = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
    return _judge_json(_server(rig).chat(response_format=format)["content"])


def _judge_json(text: str) -> Result:
    with suppress(msgspec.DecodeError):
        if (value := msgspec.json.decode(text)) in VALID:
            return Result("ok", json.dumps(value))
    return Result("FAILED", f"it breaks the schema: {text!a}")


def stop(rig: Rig) -> Result:
    server = _server(rig)
    server.process.terminate()
    status = server.process.wait()
    rig.let_go()
    if status:
        return Result("FAILED", f"status {status} after SIGTERM: {server.last_words()}")
    return Result("ok", "status 0 after SIGTERM")
