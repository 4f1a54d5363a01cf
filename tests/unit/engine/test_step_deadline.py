"""Rank 0 times its own steps where NCCL's watchdog cannot."""

import threading
from functools import partial
from queue import Empty, Queue
from unittest.mock import Mock

import pytest
import torch

from llama_serve.config.settings import Settings
from llama_serve.engine import loop
from llama_serve.parallel.deadlines import step_deadline
from llama_serve.parallel.group import Group
from llama_serve.parallel.watchdog import Watchdog


def end_of_a_stuck_step(group, patience_s):
    """Return the watchdog's reason for ending the rank. Raise Empty if it does not end it."""
    ends, reasons = Queue(), []
    watchdog = Watchdog(lambda reason: (ends.put(reason), threading.Event().wait()))
    engine = Mock(models={}, step=lambda: reasons.append(ends.get(timeout=patience_s)))
    pipe = Mock(poll=lambda: False)
    deadline = partial(step_deadline, Settings(collective_timeout=0.1), group, watchdog)
    loop.driver_loop(Mock(), engine, {}, pipe, lambda: bool(reasons), 1, deadline)
    return reasons[0]


@pytest.fixture(autouse=True)
def _leave_signals_to_pytest(monkeypatch):
    monkeypatch.setattr("llama_serve.parallel.watchdog.signal", Mock())


def test_a_stuck_step_on_several_gpus_ends_the_rank():
    reason = end_of_a_stuck_step(Group(torch.device("cuda"), size=2), patience_s=60)
    assert "--collective_timeout" in reason


@pytest.mark.parametrize(("device", "size"), [("cuda", 1), ("cpu", 2)])
def test_a_step_on_one_gpu_or_on_cpus_has_no_deadline(device, size):
    with pytest.raises(Empty):
        end_of_a_stuck_step(Group(torch.device(device), size=size), patience_s=0.6)
