"""Drafts against a simulated clock: they speed up what can be guessed, and else cost little."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from llama_serve.engine import engine as engine_module
from llama_serve.engine.budget import TokenBudget
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.engine import Engine
from llama_serve.engine.model_state import ModelState
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.speculative import model_drafts
from llama_serve.engine.speculative.ngram import NgramProposer
from llama_serve.engine.speculative.proposer import Guess, Proposer
from llama_serve.engine.speculative.speculator import Speculation
from llama_serve.ipc.messages import Job

PROMPT_TOKENS = 200


class Server(Proposer):
    """A target, whose plain step takes 1, and a proposer that is right at the rate `accuracy`."""

    def __init__(self, monkeypatch, accuracy, row=0.1, per_pass=0.1, is_noisy=False):
        self.accuracy, self.row, self.per_pass, self.is_noisy = accuracy, row, per_pass, is_noisy
        self.rng, self.now, self.speed, self.num_read = random.Random(0), 0.0, 1.0, {}
        self.num_passes = self.num_drafted = self.num_steps = 0
        self.work = 0.0  # the time without the noise
        monkeypatch.setattr(model_drafts, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self.scheduler = Scheduler(CacheManager(400), max_batch_size=8, proposer=self)

    def spend(self, work):
        """With noise, the machine's speed wanders, and one time in ten is up to five times long."""
        self.work += work
        if self.is_noisy:
            self.speed = min(max(self.speed * self.rng.uniform(0.97, 1.03), 0.5), 2)
            stall = self.rng.uniform(1, 5) if self.rng.random() < 0.1 else 1
            work *= stall * self.rng.uniform(0.95, 1.05) / self.speed
        self.now += work

    def count_backlog(self, request):
        return max(len(request.tokens) - 1 - self.num_read.get(request, 0), 0)

    def propose(self, rows):
        ((request, draft),) = rows
        self.spend(self.per_pass * (1 + self.count_backlog(request) / 15))
        self.num_read[request] = position = len(request.tokens) + len(draft)
        self.num_passes += 1
        is_right = self.rng.random() < self.accuracy
        return [Guess(self.text[position] if is_right else 0, 0.99)]  # It is always sure.

    def serve(self, num_tokens, text=None):
        """Return a reply's time, as a share of plain decoding's."""
        self.text = text or self.rng.choices(range(1, 10**6), k=PROMPT_TOKENS + num_tokens)
        self.scheduler.add(Job(0, self.text[:PROMPT_TOKENS], num_tokens, max_draft_tokens=47))
        work, reply = self.work, []
        while True:
            started_at = self.now
            if not (scheduled := self.scheduler.schedule(2000)):
                break
            self.spend(1 + self.row * (len(scheduled.sampled) - 1))
            scheduled.speculation.observe_time(self.now - started_at)
            positions = scheduled.step.positions[scheduled.step.logit_rows]
            (output,) = self.scheduler.update(scheduled, [self.text[p + 1] for p in positions], {})
            reply += output.tokens
            self.num_drafted += output.num_drafted
            self.num_steps += 1
        assert reply == self.text[PROMPT_TOKENS:]
        return (self.work - work) / num_tokens


def best_time(accuracy, row, per_pass):
    """Leviathan et al.'s formula, at the best fixed length of a draft."""
    return min(
        (1 + length * (row + per_pass)) * (1 - accuracy) / (1 - accuracy ** (length + 1))
        for length in range(48)
    )


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize(
    "case", [(0.9, 0.02, 0.03), (0.8, 0.1, 0.1), (0.6, 0.1, 0.1), (0.9, 0.5, 0.1), (0.9, 0.1, 0.5)]
)
def test_drafts_come_near_the_best_fixed_length(monkeypatch, case, is_noisy):
    server = Server(monkeypatch, *case, is_noisy=is_noisy)
    server.serve(500)
    assert server.serve(3000) < 1.08 * best_time(*case)


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize(
    "case", [(0, 0.1, 0.1), (0, 0.02, 0.03), (0.15, 0.3, 0.15), (0.9, 0.9, 0.3), (0.9, 0.1, 1.2)]
)
def test_drafts_that_do_not_pay_cost_under_three_percent(monkeypatch, case, is_noisy):
    server = Server(monkeypatch, *case, is_noisy=is_noisy)
    assert sum(server.serve(200) for _ in range(15)) / 15 < 1.03


@pytest.mark.parametrize("bad", [{"accuracy": 0}, {"row": 2}, {"per_pass": 1.5}], ids=str)
def test_drafting_resumes_once_it_pays_again(monkeypatch, bad):
    good = {"accuracy": 0.85, "row": 0.1, "per_pass": 0.1}
    server = Server(monkeypatch, **good | bad)
    assert min(server.serve(300) for _ in range(5)) > 0.99
    vars(server).update(good)
    times = [server.serve(300) for _ in range(8)]
    assert times[-1] < 0.6, times


def test_a_long_match_wins_over_the_model(monkeypatch):
    server = Server(monkeypatch, accuracy=0.7)
    file = server.rng.choices(range(1, 10**6), k=150)
    assert server.serve(700, file * 6) < 0.2
    assert server.num_passes == 0


def test_probes_are_rationed_though_no_step_is_ever_timed(monkeypatch):
    """That is the lot of a pipeline's micro-batch that is always behind a larger one."""
    monkeypatch.setattr(Speculation, "observe_time", lambda self, _: self.observe_untimed())
    server = Server(monkeypatch, accuracy=0)
    server.serve(1000)
    assert 0 < server.num_passes < 200


class Gpu(Proposer):
    """A runner and a head. The host takes `host` to submit a step, and the device 1 to run it."""

    group = SimpleNamespace(num_stages=1)

    def __init__(self, monkeypatch, host, accuracy, row=0.01):
        self.host, self.accuracy, self.row = host, accuracy, row
        self.rng, self.now, self.free_at, self.steps = random.Random(0), 0.0, 0.0, deque()
        self.text = self.rng.sample(range(1, 10**6), k=2000)
        for module in (model_drafts, engine_module):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def submit(self, scheduled):
        self.now += self.host
        self.free_at = max(self.free_at, self.now) + 1 + self.row * (len(scheduled.sampled) - 1)
        self.steps.append((scheduled.step, self.free_at))

    def is_done(self):
        return self.steps[0][1] <= self.now

    def collect(self):
        step, done_at = self.steps.popleft()
        self.now = max(self.now, done_at)
        return [self.text[at + 1] for at in step.positions[step.logit_rows]], {}

    def propose(self, rows):
        self.now = self.free_at = max(self.now, self.free_at) + 0.03
        tokens = [self.text[len(request.tokens) + len(draft)] for request, draft in rows]
        return [Guess(token * (self.rng.random() < self.accuracy), 0.99) for token in tokens]

    def serve(self, limits, has_head=True):
        """Run a request for each draft limit until one ends. Return the speed-up over no drafts."""
        scheduler = Scheduler(CacheManager(2000), 32, "cuda", proposer=self if has_head else None)
        engine = Engine(ModelState(self, scheduler, TokenBudget(512)))
        for job_id, limit in enumerate(limits):
            engine.add(Job(job_id, self.text[:1], 900, max_draft_tokens=limit))
        replies = [[] for _ in limits]
        while len(scheduler.requests) == len(limits):
            for output in engine.step():
                replies[output.id] += output.tokens
        assert all(reply == self.text[1 : 1 + len(reply)] for reply in replies)
        plain_rate = len(limits) / (1 + self.row * (len(limits) - 1))
        return sum(map(len, replies)) / self.now / plain_rate


@pytest.mark.parametrize(
    ("limits", "host", "accuracy", "least_speedup"),
    [
        ([8] + [0] * 7, 0.5, 0.9, 0.95),  # One request's gain is less than the batch's loss,
        ([8] * 8, 0.5, 0.3, 0.95),  # and so is that of a poor head.
        ([8] + [0] * 7, 0.02, 0.9, 1.1),  # With a fast host, overlap is worth less than drafts,
        ([8] * 8, 0.5, 0.9, 1.7),  # as it is if all gain,
        ([8], 0.9, 0.8, 1.3),  # even if only a draft of several tokens repays it.
    ],
)
def test_a_head_takes_the_overlap_only_if_the_batch_gains(
    monkeypatch, limits, host, accuracy, least_speedup
):
    assert Gpu(monkeypatch, host, accuracy).serve(limits) > least_speedup


@pytest.mark.parametrize(("confidence", "least_speedup"), [(0.5, 0.995), (0.95, 1.01)])
def test_a_draft_must_repay_the_step_that_its_request_sits_out(
    monkeypatch, confidence, least_speedup
):
    gpu, limits = Gpu(monkeypatch, host=0.5, accuracy=0), [3] + [0] * 15

    def guess(_, request, num_drafted):
        token = gpu.text[request.num_tokens + num_drafted]
        return Guess(token * (gpu.rng.random() < confidence), confidence)

    monkeypatch.setattr(NgramProposer, "_guess", guess)
    assert gpu.serve(limits, has_head=False) > least_speedup


class TwoStages:
    """A pipeline's runner, whose model counts from 1 to 8 again and again."""

    group = SimpleNamespace(num_stages=2)

    def __init__(self):
        self.steps = deque()

    def submit(self, scheduled):
        self.steps.append(scheduled.step)

    def collect(self):
        step = self.steps.popleft()
        return (step.token_ids[step.logit_rows] % 8 + 1).tolist(), {}


def test_a_micro_batch_that_is_always_behind_a_larger_one_goes_on_drafting():
    """Its plain steps are never timed, so it must not wait for one that is."""
    scheduler = Scheduler(CacheManager(400), max_batch_size=8)
    engine = Engine(ModelState(TwoStages(), scheduler, TokenBudget(512)))
    engine.add(Job(0, [1], 1000))
    engine.add(Job(1, [2], 1000))
    outputs = engine.step()
    engine.add(Job(2, [*range(1, 9)] * 3, 600, max_draft_tokens=7))
    while 2 in scheduler.requests:
        outputs += engine.step()
    own = [output.tokens for output in outputs if output.id == 2]
    assert [token for tokens in own for token in tokens] == [*range(1, 9)] * 75
    assert len(own) < 200
