"""Whole servers as real processes, on loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.models import ROOT
from tests.support.ports import free_port
from tests.support.waiting import wait_until

INSTALLED = [str(Path(sys.executable).with_name("llama-serve"))]
FORKING = [
    sys.executable,
    str(ROOT / "tests/support/forking_launcher.py"),
]  # in place of `python -m`
LLAMA_SERVE = [*FORKING, "llama_serve"]  # the same, with ranks that start in half the time
ENDLESS = {"prompt": [5, 6], "ignore_eos": True, "stream": True}
# With --max_batch_size 1 these take turns, for far longer than a stop gives them.
MARATHON = ENDLESS | {"prompt": [[5, 6]] * 16}


def torchrun(num_ranks, *options, forks=True, module="llama_serve"):
    python = FORKING if forks else [sys.executable, "-m"]
    options = [*(options or ["--standalone"]), "--nproc_per_node", str(num_ranks)]
    return [*python, "torch.distributed.run", *options, "-m", module]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def listening(*processes):
    """The address of every socket on which one of them listens."""
    sockets = [each for process in processes for each in process.net_connections()]
    return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]


class Server:
    def __init__(self, command, *flags, env=None, port=None):
        self.port = free_port() if port is None else port
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._temp = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._shared_memory = set()
        env = (env or os.environ) | {"TMPDIR": self._temp.name}
        command = [*command, *map(str, flags), "--port", str(self.port)]
        self.process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, env=env
        )
        self.family = []
        self.statuses = []  # of /health, while starting
        if not self.port:
            found = wait_until(lambda: re.search(r"serving at .*:(\d+)", self.log), 240)
            self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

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
        self._temp.cleanup()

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
        self.ranks = sorted(
            self.process.children(), key=lambda rank: (rank.create_time(), rank.pid)
        )
        (self.api_server,) = self.ranks[0].children()
        for process in [self.process, *self.family]:
            files = [*process.memory_maps(), *process.open_files()]
            self._shared_memory |= {each.path for each in files if "/dev/shm/" in each.path}
        return self

    def wait_restarted(self):
        """Until new processes have taken the place of all the old ones."""
        wait_until(lambda: not any(map(is_alive, self.family)), 60)
        return self.wait_ready()

    def wait_gone(self, timeout_s=10):
        """The launcher's exit status, once no process is left. No file may be left either."""
        wait_until(lambda: not any(map(is_alive, self.family)), timeout_s)
        status = self.process.wait(timeout_s)
        assert [path for path in self._shared_memory if Path(path).exists()] == []
        left = [path.name for path in Path(self._temp.name).iterdir()]
        if "torch.distributed.run" in self.process.args:  # It has a folder for logs of its own.
            left = [name for name in left if not name.startswith("torchelastic_")]
        assert left == []
        return status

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

    def signal_all(self, number):
        """As systemd does."""
        for process in [self.process, *self.family]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def errors(self):
        return re.findall(r"llama-serve: error: (.*)", self.log)


@contextmanager
def serving(command, *flags, **options):
    with Server(command, *flags, **options) as server:
        yield server.wait_ready()
