"""The real API server process on a loopback socket, with a scripted engine behind its pipe."""

import contextlib
import http.client
import json
import queue
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import msgspec
import openai
import pytest
import tokenizers

from llama_serve.config.file import read_settings
from llama_serve.config.settings import Settings
from llama_serve.ipc.messages import (
    Cancel,
    Job,
    Load,
    Loaded,
    Output,
    Outputs,
    Ready,
    Start,
    ToEngine,
)
from llama_serve.ipc.pipe import Pipe
from tests.support.text_folders import smollm_folder
from tests.support.waiting import PATIENCE_S, wait_until

LIMITS = Ready(
    backend="cpu",
    dtype="bfloat16",
    num_ranks=2,
    vocab_size=49_200,  # SmolLM2's tokenizer has 49,152
    max_seq_len=256,
    trained_seq_len=8192,
    max_batch_size=64,
    kv_cache_tokens=4096,
)
TOWER_PATIENCE_S = 120  # Its worker imports torch and transformers.
END = 2  # <|im_end|>, and </s> in sentencepiece
MESSAGES = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/completion": {"prompt": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": MESSAGES},
}
both_ways = pytest.mark.parametrize("stream", [False, True])


class Server:
    """Jobs are answered with `script`, a token per step. While it is None, they just wait."""

    def __init__(self, at_port=0, **settings):
        self.script = None
        self.jobs, self.cancels, self.answers = queue.Queue(), queue.Queue(), queue.Queue()
        self._socket, theirs = socket.socketpair()
        with socket.create_server(("127.0.0.1", at_port)) as listener, theirs:
            self.port = listener.getsockname()[1]
            fds = [listener.fileno(), theirs.fileno()]
            self.process = subprocess.Popen(
                [sys.executable, "-m", "llama_serve.api", *map(str, fds)],
                pass_fds=fds,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)
        self.pipe = Pipe(self._socket.dup().detach(), ToEngine)
        self.settings = Settings(**{"quiet": True} | settings)
        self.pipe.send(Start(self.settings))
        threading.Thread(target=self._serve, daemon=True).start()

    def load(self, folder=None, name="smol", kind="decoder", tower=None):
        self.pipe.send(Load(name, str(folder or smollm_folder()), kind, tower=tower))
        return self.answers.get(timeout=TOWER_PATIENCE_S if tower else PATIENCE_S)

    def start(self, folder=None, tower=None):
        """Each local model is a decoder: in `folder`, else its own if it has one, else SmolLM2."""
        for own in self.settings.start_models:
            own_folder = own.model if own.model and Path(own.model).is_dir() else None
            assert self.load(folder or own_folder, own.alias or "smol", tower=tower) == Loaded()
        for own in self.settings.start_models:
            sizes = {name: getattr(own, name) for name in ("max_seq_len", "max_batch_size")}
            given = {name: size for name, size in sizes.items() if size}
            self.pipe.send(msgspec.structs.replace(LIMITS, **given))
        wait_until(lambda: self.http.get("/health").status_code == 200)
        return self

    def reset(self, script):
        """Forget an earlier test's messages. The pipe keeps order, so one request flushes them."""
        self.script = script
        self.post("/completion").raise_for_status()
        self.jobs, self.cancels = queue.Queue(), queue.Queue()
        return self

    def close_pipe(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def stop(self):
        assert self.read_log() == ""

    def read_log(self):
        """End the server, and give back what it has printed beside its summary."""
        self.close_pipe()
        self.http.close()
        try:
            printed, _ = self.process.communicate(timeout=PATIENCE_S)
        finally:
            self.process.kill()
        assert self.process.returncode == 0, printed.decode()
        return re.sub(r"(?m)^llama-serve: (serving at |  ).*\n", "", printed.decode())

    def _serve(self):
        with contextlib.suppress(EOFError), contextlib.closing(self.pipe):
            while True:
                message = self.pipe.receive()
                script = self.script  # A test that has seen the job may set the next one's.
                {Job: self.jobs, Cancel: self.cancels}.get(type(message), self.answers).put(message)
                if isinstance(message, Job) and script is not None:
                    self._play(message, script)

    def _play(self, job, script):
        if job.max_tokens == 0:
            self.emit(job, [], "length")
        for count, token in enumerate(script[: job.max_tokens], start=1):
            at_limit = "length" if count == job.max_tokens else None
            finish = "stop" if token in job.stop_ids else at_limit
            self.emit(job, [token], finish, elapsed_s=count / 10)
            if finish:
                return

    def emit(self, job, tokens, finish=None, elapsed_s=0.1, num_cached_tokens=0, **more):
        output = Output(job.id, tokens, num_cached_tokens, elapsed_s, finish, **more)
        self.pipe.send(Outputs([output]))

    def next_job(self):
        return self.jobs.get(timeout=PATIENCE_S)

    def next_cancel(self):
        return self.cancels.get(timeout=PATIENCE_S)

    def post(self, route, **fields):
        """`fields` add to a small valid request. Python's JSON can spell NaN and half a pair."""
        return self.http.post(route, content=json.dumps(ROUTES.get(route, {}) | fields))

    def job_for(self, route, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 200, response.text
        return self.next_job()

    def begin(self, route, **fields):
        """Send a request, and leave reading the response to the caller."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        connection.request("POST", route, json.dumps(ROUTES[route] | fields))
        return connection

    def openai(self, api_key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)


def configured(folder, toml):
    """The arguments for a Server with this --config."""
    (folder / "team.toml").write_text(toml)
    flags = {"config": str(folder / "team.toml"), "quiet": True}
    return msgspec.structs.asdict(read_settings(flags))


def smollm_tokenizer():
    return tokenizers.Tokenizer.from_file(str(smollm_folder() / "tokenizer.json"))


def events(body):
    """The JSON events of a stream, which must hold nothing but `data:` lines."""
    *frames, rest = body.decode("ascii").split("\n\n")
    assert rest == ""
    assert all(frame.startswith("data: ") and "\n" not in frame for frame in frames)
    return [json.loads(frame[6:]) for frame in frames if frame != "data: [DONE]"]


def text_of(response):
    """The reply's text, from any route, streamed or whole."""
    assert response.status_code == 200, response.text
    is_stream = "event-stream" in response.headers["Content-Type"]
    text = ""
    for item in events(response.content) if is_stream else [response.json()]:
        for choice in item.get("choices", [item]):
            holder = choice.get("delta") or choice.get("message") or choice
            text += holder.get("content") or holder.get("text") or ""
    return text
