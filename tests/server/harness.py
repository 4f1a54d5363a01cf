"""Whole servers as real processes, on loopback."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests import models

LLAMA_SERVE = [str(Path(sys.executable).with_name("llama-serve"))]
ENDLESS = {"prompt": [5, 6], "ignore_eos": True, "stream": True}


def torchrun(num_ranks, *options):
    return models.torchrun_command(num_ranks, "llama_serve", *options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s"
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __init__(self, command, *flags, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*command, *map(str, flags), "--port", str(self.port)]
        self.process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, env=env
        )
        self.family = []
        self.statuses = []  # of /health, while starting

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            self.family += self.process.children(recursive=True)
        for process in [self.process, *self.family]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self.http.close()
        print(self.log)
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def health(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code

    def wait_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log
            self.statuses.append(self.health())
            return self.statuses[-1] == 200

        wait_until(is_ready, 240)
        self.family = self.process.children(recursive=True)
        self.ranks = sorted(self.process.children(), key=lambda rank: rank.environ()["RANK"])
        (self.facade,) = self.ranks[0].children()
        return self

    def wait_gone(self, timeout_s=10):
        """The launcher's exit status, once no process is left."""
        wait_until(lambda: not any(map(is_alive, self.family)), timeout_s)
        return self.process.wait(timeout_s)

    def complete(self, **fields):
        body = {"temperature": 0, "return_tokens": True} | fields
        response = self.http.post("/completion", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextmanager
    def stream(self, **fields):
        with self.http.stream("POST", "/completion", json=fields) as response:
            assert response.status_code == 200
            yield (json.loads(line[6:]) for line in response.iter_lines() if line)

    def cpu_shares(self, seconds):
        """The share of a core that each process takes over the next seconds."""

        def used():
            return [sum(process.cpu_times()[:2]) for process in self.family]

        before = used()
        time.sleep(seconds)
        return [(now - then) / seconds for then, now in zip(before, used(), strict=True)]

    def errors(self):
        return re.findall(r"llama-serve: error: (.*)", self.log)


@contextmanager
def serving(command, *flags):
    with Server(command, *flags) as server:
        yield server.wait_ready()
