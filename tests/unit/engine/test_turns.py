"""Time sharing between models and pipeline overlap, on fake ranks with a simulated clock."""

import socket
from collections import deque
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from llama_serve.engine import loop
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.engine import Engine
from llama_serve.engine.model_state import ModelState
from llama_serve.engine.scheduler import Scheduler
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Cancel, Failed, Job, Occupancy, Outputs, ToEngine
from llama_serve.ipc.pipe import Pipe


class FakeRanks:
    """Pipeline stages that each run their steps in order. The host itself takes no time."""

    def __init__(self, monkeypatch, num_stages=1):
        self.now_s, self.free_at = 0.0, [0.0] * num_stages
        monkeypatch.setattr("llama_serve.engine.engine.time", self)

    def perf_counter(self):
        return self.now_s

    def model_state(self, weights_s, token_s, max_tokens=576, max_batch_size=64):
        num_stages, results, steps = len(self.free_at), deque(), []

        def submit(scheduled):
            steps.append(scheduled.step)
            stage_s = (weights_s + token_s * len(scheduled.step.token_ids)) / num_stages
            at = self.now_s
            for stage in range(num_stages):
                at = self.free_at[stage] = max(at, self.free_at[stage]) + stage_s
            self.now_s = self.free_at[0]
            results.append((at, [1] * len(scheduled.sampled)))

        def collect():
            at, tokens = results.popleft()
            self.now_s = max(self.now_s, at)
            return tokens, {}

        group = SimpleNamespace(num_stages=num_stages)
        runner = Mock(group=group, submit=submit, collect=collect, steps=steps)
        return ModelState(
            runner, Scheduler(CacheManager(2000), max_batch_size), TokenBudget(max_tokens)
        )

    def run(self, engine, until=None):
        """Step the engine, and return the times of each job's tokens."""
        times = {}
        while engine.is_busy and not (until and self.now_s >= until):
            for output in engine.step():
                times.setdefault(output.id, []).append(self.now_s)
        return times


@pytest.mark.parametrize("num_stages", [1, 2])
def test_a_small_model_answers_soon_during_a_large_ones_prefill(monkeypatch, num_stages):
    ranks = FakeRanks(monkeypatch, num_stages)
    engine = Engine(ranks.model_state(0.03, 0.004), ranks.model_state(0.008, 0.001))
    engine.add(Job(0, list(range(8000)), 1))
    ranks.run(engine, until=5)
    assert ranks.now_s < 5.25, "a step was not paced"
    engine.add(Job(1, [5] * 30, 20, model=1))
    times = ranks.run(engine)
    assert times[1][-1] < 5.25 + 0.7  # Alone it takes 0.21 s, and with turns by the step 4 s.
    assert {step.model for step in engine.models[1].runner.steps} == {1}


def test_a_model_that_was_idle_gets_half_the_time_and_no_more(monkeypatch):
    ranks = FakeRanks(monkeypatch)
    engine = Engine(ranks.model_state(0.05, 0), ranks.model_state(0.01, 0))
    engine.add(Job(0, [1], 9000))
    ranks.run(engine, until=10)
    engine.add(Job(1, [1], 9000, model=1))
    times = ranks.run(engine, until=12)
    assert [len(times[0]), len(times[1])] == pytest.approx([20, 100], rel=0.1)
    assert max(later - sooner for sooner, later in pairwise(times[0])) < 0.12


@pytest.mark.parametrize("num_stages", [1, 2, 4])
def test_all_of_a_models_sequences_advance_beside_another_busy_model(monkeypatch, num_stages):
    ranks = FakeRanks(monkeypatch, num_stages)
    engine = Engine(ranks.model_state(0.05, 0), ranks.model_state(0.01, 0))
    for i in range(16):
        engine.add(Job(i, [i], 900, model=i % 2))
    times = ranks.run(engine, until=5)
    for model in (0, 1):
        counts = [len(times[i]) for i in range(model, 16, 2)]
        assert min(counts) >= max(counts) - 2 > 10


def test_one_model_alone_prefills_with_the_full_token_budget(monkeypatch):
    ranks = FakeRanks(monkeypatch)
    engine = Engine(state := ranks.model_state(0.03, 0.004))
    engine.add(Job(0, list(range(1152)), 1))
    ranks.run(engine)
    assert [len(step.token_ids) for step in state.runner.steps] == [576, 576]


@pytest.mark.parametrize(("num_stages", "speed_up"), [(2, 1.85), (4, 3.3)])
@pytest.mark.parametrize(
    ("num_jobs", "num_prompt_tokens", "max_tokens"),
    [(16, 64, 64), (40, 5, 100), (1, 4000, 1)],
    ids=["a full batch", "a queue", "a long prompt"],
)
def test_stages_overlap(monkeypatch, num_stages, speed_up, num_jobs, num_prompt_tokens, max_tokens):
    ranks = FakeRanks(monkeypatch, num_stages)
    engine = Engine(state := ranks.model_state(0.001, 0.002, max_tokens=128, max_batch_size=16))
    for i in range(num_jobs):
        engine.add(Job(i, [i] * num_prompt_tokens, max_tokens))
    ranks.run(engine)
    sizes = [len(step.token_ids) for step in state.runner.steps]
    work_s = sum(0.001 + 0.002 * size for size in sizes)
    assert work_s / ranks.now_s > speed_up
    assert sum(sizes) / len(sizes) >= 0.8 * 16 / num_stages, "split finer than needed"


def run_driver_loop(engine, *rounds):
    """Return what the API server receives, when it sends one round of messages before each step."""
    ours, theirs = (end.detach() for end in socket.socketpair())
    api_server, rounds, received = Pipe(theirs, Outputs), list(rounds), []

    def should_stop():
        while api_server.poll():
            received.append(api_server.receive())
        for message in rounds[0] if rounds else ():
            api_server.send(message)
        return not rounds or rounds.pop(0) is None

    compilers = {model_id: Mock(num_jobs=0, take_finished=list) for model_id in engine.models}
    loop.driver_loop(Mock(), engine, compilers, Pipe(ours, ToEngine), should_stop, heartbeat_s=9)
    return received


def test_occupancy_is_sent_when_it_changes_even_with_no_tokens(monkeypatch):
    ranks = FakeRanks(monkeypatch)
    engine = Engine(ranks.model_state(0.01, 0), ranks.model_state(0.01, 0, max_batch_size=1))
    jobs = [Job(i, [1] * 20, 50, model=1) for i in range(2)]
    received = run_driver_loop(engine, jobs, [], [Cancel(0), Cancel(1)], [])
    assert [(len(outputs.items), outputs.occupancy) for outputs in received] == [
        (1, {0: Occupancy(), 1: Occupancy(num_running=1, num_waiting=1, num_kv_tokens=32)}),
        (1, {}),
        (0, {0: Occupancy(), 1: Occupancy()}),
    ]


def test_the_api_servers_failure_ends_the_engine_with_its_reason():
    with pytest.raises(FatalError, match=r"^embed has died$"):
        run_driver_loop(Engine(), [Failed("embed has died")])
