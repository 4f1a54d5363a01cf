"""Idling and stopping, against real processes. `wait_gone` also looks for files left behind."""

import os
import signal
import time

import pytest

from tests.support.servers import INSTALLED, LLAMA_SERVE, MARATHON, Server, serving, torchrun
from tests.support.waiting import wait_until


def test_idle_ranks_outlast_the_collective_timeout_use_no_processor_and_stop_at_once(tiny):
    flags = ["--model", tiny, "--ranks", 2, "--collective_timeout", 5, "--shutdown_timeout", 600]
    with serving(["nohup", *LLAMA_SERVE], *flags) as server:
        server.process.send_signal(signal.SIGHUP)
        before = server.complete(prompt=[5], n_predict=4)["tokens"]
        assert max(server.cpu_shares(20)) < 0.02
        assert server.complete(prompt=[5], n_predict=4)["tokens"] == before
        server.process.terminate()
        assert server.wait_gone() == 0
        assert all(line.startswith("llama-serve: ") for line in server.log.splitlines())
        assert server.errors() == []


@pytest.mark.parametrize(
    ("signals", "flags"),
    [
        ("SIGTERM", ""),
        ("SIGINT SIGINT", "--shutdown_timeout 600"),
        ("SIGKILL", "--shutdown_timeout 600"),
    ],
)
def test_no_busy_rank_outlives_torchrun(tiny, signals, flags):
    """Idle ones are stopped in test_serving.py."""
    with serving(torchrun(2), "--model", tiny, "--max_batch_size", 1, *flags.split()) as server:
        with server.stream(**MARATHON) as events:
            next(events)
            for name in signals.split():
                server.process.send_signal(signal.Signals[name])
                wait_until(lambda: server.health() != 200, 10)
            server.wait_gone(10)
            assert list(events)[-1]["error"]["code"] == 503
        assert server.errors() == []


def test_a_python_without_memfd_serves_and_a_third_ctrl_c_leaves_no_launcher(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.memfd_create\n")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    with serving(LLAMA_SERVE, "--model", tiny, "--ranks", 2, "--backend", "cpu", env=env) as server:
        assert "share no memory" not in server.log
        server.ranks[1].suspend()  # so that the stop is still going on
        for _ in range(3):
            server.process.send_signal(signal.SIGINT)
            time.sleep(0.5)  # Signals that are pending together count once.
        server.ranks[1].resume()
        assert server.wait_gone() == 0


def test_a_signal_while_loading_stops_everything(tiny):
    with Server(INSTALLED, "--model", tiny, "--ranks", 2) as server:
        wait_until(lambda: server.health() == 503, 60)
        server.family = server.process.children(recursive=True)
        server.process.send_signal(signal.SIGINT)
        assert server.wait_gone() == 0
        assert "Traceback" not in server.log


def test_a_signal_before_the_ranks_start_is_a_clean_stop_too(tiny):
    with Server(INSTALLED, "--model", tiny) as server:
        wait_until(lambda: any("torch" in each.path for each in server.process.memory_maps()), 60)
        server.process.terminate()
        assert server.wait_gone() == 0
