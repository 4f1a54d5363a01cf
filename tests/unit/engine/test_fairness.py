"""How owners share one model, on a stand-in whose every step takes STEP_S of a simulated clock."""

import random
from collections import Counter, defaultdict
from itertools import count

import pytest

from llama_serve.engine import fair_queue, owners, policy
from llama_serve.engine.cache.groups import count_window_blocks
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.cache.states import StateCacheManager
from llama_serve.engine.engine import Engine
from llama_serve.engine.fair_queue import MAX_WAIT_S, Usage
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.shares import split_tokens
from llama_serve.ipc.messages import Job
from llama_serve.parallel.step import BLOCK_SIZE
from tests.unit.engine.test_turns import FakeRanks

STEP_S = 0.1
MAX_WAIT_STEPS = round(MAX_WAIT_S / STEP_S)
CACHES = {
    "full": CacheManager,
    "sliding": lambda num_blocks: CacheManager([num_blocks, 400], (None, 32)),
    "recurrent": lambda num_blocks: StateCacheManager(num_blocks, num_slots=80),
}


class Server:
    def __init__(self, cache, max_batch_size, token_budget):
        self.scheduler, self.token_budget = Scheduler(cache, max_batch_size), token_budget
        self.num_steps = self.num_computed = 0
        self.token_steps = defaultdict(list)  # by job id: the steps that gave it a token
        self.served = Counter()  # by owner: prompt and reply tokens, but none that was recomputed
        self._jobs, self._ids, self._rng = {}, count(), random.Random(0)

    def monotonic(self):
        return self.num_steps * STEP_S

    def text(self, length):
        return self._rng.choices(range(2, 30000), k=length)

    def add(self, owner, prompt, max_tokens=1, **options):
        prompt = self.text(prompt) if isinstance(prompt, int) else prompt
        job = Job(next(self._ids), prompt, max_tokens, owner=owner, **options)
        self._jobs[job.id] = job
        self.scheduler.add(job)
        return job.id

    def step(self, num_steps=1):
        for _ in range(num_steps):
            self.num_steps += 1
            scheduled = self.scheduler.schedule(self.token_budget)
            self.num_computed += len(scheduled.step.token_ids)
            for output in self.scheduler.update(scheduled, [1] * len(scheduled.sampled), {}):
                job, steps = self._jobs[output.id], self.token_steps[output.id]
                self.served[job.owner] += 1 if steps else len(job.prompt)
                steps.append(self.num_steps)

    def count_steps_until_token(self, job_id, limit=2000):
        start = self.num_steps
        while not self.token_steps[job_id] and self.num_steps - start < limit:
            self.step()
        return self.num_steps - start

    def top_up(self, owner, num_requests, *request, **options):
        held = sum(each.job.owner == owner for each in self.scheduler.requests.values())
        for _ in range(num_requests - held):
            self.add(owner, *request, **options)

    def drain(self):
        while self.scheduler.requests:
            self.step()


@pytest.fixture
def make_server(monkeypatch):
    def make_server(num_blocks=4000, max_batch_size=16, token_budget=64, cache=CacheManager):
        server = Server(cache(num_blocks), max_batch_size, token_budget)
        for module in (fair_queue, owners, policy):
            monkeypatch.setattr(module, "time", server)
        return server

    return make_server


def one_long_prompt(server):
    server.add("a", 3000)


def many_prompts(server):
    for _ in range(50):
        server.add("a", 60)


def many_choices(server):
    prompt = server.text(20)
    for _ in range(1024):
        server.add("a", prompt, 200)


def a_prompt_that_does_not_fit(server):
    server.add("a", 1000, 400)
    server.step(16)
    server.add("a", 3200)


def long_replies_in_every_block(server):
    for _ in range(4):
        server.add("a", 975, 3000)
    server.step(62)
    while server.scheduler.cache.num_held_tokens < 4000 - 32:
        server.step()


@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
@pytest.mark.parametrize(
    "load",
    [
        one_long_prompt,
        many_prompts,
        many_choices,
        a_prompt_that_does_not_fit,
        long_replies_in_every_block,
    ],
)
def test_another_owners_short_request_gets_a_token_within_three_steps(make_server, load, cache):
    server = make_server(num_blocks=250, cache=cache)
    load(server)
    for pause in (2, 9, 9):
        server.step(pause)
        assert server.count_steps_until_token(server.add("b", 40, 4)) <= 3
        server.scheduler.check_invariants()
    assert server.scheduler.policy.num_owners == 2, "the load had ended"


@pytest.mark.parametrize("num_places", [1, 2, 4])
def test_short_requests_in_a_row_take_turns_when_owners_outnumber_places(make_server, num_places):
    server = make_server(max_batch_size=num_places)
    for owner in "acde"[:num_places]:
        server.top_up(owner, 3, 20, 1000)
    server.step(50)
    for _ in range(8):
        # At worst, another owner must first catch up with the 20 tokens of the previous request.
        assert server.count_steps_until_token(server.add("b", 12, 8), limit=30) <= 22
        server.step(7)
    assert server.scheduler.num_preemptions <= 8


def test_requests_in_a_row_get_no_more_than_their_share_of_one_place(make_server):
    server = make_server(max_batch_size=1)
    server.add("a", 4, 2000)
    for _ in range(1000):
        server.top_up("b", 1, 4, 30)
        server.step()
    assert server.served["b"] == pytest.approx(server.served["a"], rel=0.1)


@pytest.mark.parametrize("token_budget", [256, 2048])
def test_short_requests_pass_their_owners_long_prompt_in_a_full_batch(make_server, token_budget):
    server = make_server(max_batch_size=64, token_budget=token_budget)
    server.top_up("a", 68, 20, 400)
    server.step(10)
    server.add("b", 8000, 200)
    for _ in range(3):
        server.step(3)
        for short in [server.add("b", 12, 2) for _ in range(2)]:
            assert server.count_steps_until_token(short, limit=5) == 1


def test_tokens_that_the_others_left_are_not_held_against_an_owner(make_server):
    server = make_server(max_batch_size=8, token_budget=256)
    server.top_up("a", 200, 4, 10)
    server.count_steps_until_token(server.add("b", 8000))
    server.top_up("b", 20, 4, 10)
    server.step(100)
    assert server.served["b"] > 8000 + 100


@pytest.mark.parametrize("load", [one_long_prompt, many_prompts, a_prompt_that_does_not_fit])
def test_an_owners_short_request_passes_its_own_long_ones(make_server, load):
    server = make_server(num_blocks=250)
    load(server)
    server.step(5)
    assert server.count_steps_until_token(server.add("a", 12)) == 1


def test_a_prompt_counts_as_short_if_most_of_it_is_cached(make_server):
    server = make_server()
    server.add("a", history := server.text(2000))
    server.drain()
    server.add("a", 1000)
    server.step()
    assert server.count_steps_until_token(server.add("a", history + server.text(20))) == 1


@pytest.mark.parametrize("weights", [(1, 1), (1, 3), (5, 2)])
@pytest.mark.parametrize(
    ("request_size", "limits"),
    [
        ((150, 1), {}),
        ((4, 30), {"max_batch_size": 8}),
        ((4, 10), {"max_batch_size": 1}),
        ((150, 1), {"num_blocks": 15}),
        ((20, 30), {"num_blocks": 20}),
    ],
    ids=["prefill", "a full batch", "one place", "prefill in few blocks", "decode in few blocks"],
)
def test_flooding_owners_get_tokens_by_weight(make_server, weights, request_size, limits):
    server = make_server(**limits)
    server.top_up("a", 20, *request_size, weight=weights[0])
    server.step(20)  # Neither this head start nor b's idle time may count later.
    server.served.clear()
    for _ in range(700):
        server.top_up("a", 40, *request_size, weight=weights[0])
        server.top_up("b", 20, *request_size, weight=weights[1])
        server.step()
    ratio = server.served["a"] / server.served["b"]
    assert ratio == pytest.approx(weights[0] / weights[1], rel=0.1)
    assert server.served.total() > 0.9 * server.num_computed, "too much was recomputed"


def test_a_flood_of_prompts_that_needs_few_places_gets_only_its_share_of_tokens(make_server):
    server = make_server()
    for _ in range(500):
        server.top_up("a", 20, 20, 50)
        server.top_up("b", 6, 100, 4)
        server.step()
    assert server.served["b"] == pytest.approx(server.served["a"], rel=0.1)


def test_an_owners_decoding_counts_against_its_share_of_a_step():
    weights = {"a": 1, "b": 3, "c": 1}
    assert split_tokens(70, weights, {"a": 10, "b": 0, "c": 50}) == {"a": 10, "b": 60}


def test_every_prefill_advances_when_there_are_more_owners_than_tokens(make_server):
    server = make_server(token_budget=4)
    for owner in "abcdefgh":
        server.add(owner, 500)
    server.step(40)
    counts = [request.num_computed_tokens for request in server.scheduler.requests.values()]
    assert min(counts) >= 15


def test_a_long_prompt_cannot_take_every_block_of_a_small_sliding_pool(make_server):
    pools = [4000, 2 * count_window_blocks(32)]
    server = make_server(pools, token_budget=512, cache=lambda n: CacheManager(n, (None, 32)))
    server.add("a", 9000)
    server.step(3)
    assert server.count_steps_until_token(server.add("b", 12)) <= 3


def test_a_request_that_does_not_fit_is_passed_only_for_a_time(make_server):
    server = make_server(num_blocks=40)
    for owner in "ab":
        server.add(owner, 30, 10)
    server.step()
    large = server.scheduler.requests[server.add("a", 620)]
    while not large.started_at and server.num_steps < 3 * MAX_WAIT_STEPS:
        server.add("ab"[server.num_steps % 2], 5, 10)
        server.step()
    assert MAX_WAIT_STEPS < server.num_steps < MAX_WAIT_STEPS + 30
    assert server.served["b"] > MAX_WAIT_STEPS / 2 * 10


@pytest.mark.parametrize("owner", "ab")
def test_an_overdue_request_leaves_others_the_blocks_that_it_will_not_need(make_server, owner):
    server = make_server(num_blocks=250)
    server.add("c", 1000, 400)
    server.step(16)
    large = server.scheduler.requests[server.add("a", 3200)]
    server.step(MAX_WAIT_STEPS + 5)
    first, second = (server.add(owner, 450, 300) for _ in range(2))
    server.step(40)
    assert server.token_steps[first]
    assert not server.token_steps[second]
    while not large.started_at:
        server.step()
    assert not server.token_steps[second]


def test_an_overdue_request_preempts_a_long_reply_that_passed_it(make_server):
    server = make_server(num_blocks=256)
    server.add("c", 1000, 200)
    server.step(20)
    large = server.add("a", 3200, 10)
    server.step(10)
    passer = server.add("c", 900, 400)
    while not server.token_steps[large] and server.num_steps < 300:
        assert server.count_steps_until_token(server.add("b", 12, 8), limit=5) <= 3
        server.step(15)
    assert server.token_steps[large]
    server.drain()
    assert len(server.token_steps[passer]) == 400
    assert server.scheduler.num_preemptions == 1


@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
def test_owners_with_one_request_pass_an_overdue_one_but_cannot_starve_it(make_server, cache):
    server = make_server(num_blocks=64, cache=cache)
    server.add("c", 300, 2 * MAX_WAIT_STEPS)
    server.step(5)
    large = server.add("a", 800)
    server.step(MAX_WAIT_STEPS + 5)
    while not server.token_steps[large] and server.num_steps < 3 * MAX_WAIT_STEPS:
        # Each fits beside the large request, but no two do, and two are always running.
        for owner in "bde":
            server.top_up(owner, 1, 130, 25)
            server.step(10)
        assert all(server.served[owner] for owner in "bde")
    assert server.token_steps[large][0] < 2.5 * MAX_WAIT_STEPS


def test_an_overdue_request_waits_for_an_owner_with_several_replies(make_server):
    server = make_server(num_blocks=64)
    server.add("c", 300, 20)
    server.step(5)
    large = server.add("a", 800)
    for _ in range(2):
        server.add("c", 20, MAX_WAIT_STEPS + 50)
    server.step(MAX_WAIT_STEPS + 20)
    assert server.count_steps_until_token(server.add("b", 12, 8)) == 1
    assert server.count_steps_until_token(large) < 60
    assert server.scheduler.num_preemptions == 0


@pytest.mark.parametrize("priority", [0, 5])
def test_an_endless_run_of_better_requests_starves_none_of_their_owners(make_server, priority):
    server = make_server()
    server.top_up("a", 9, 16)
    long = server.add("a", 300, priority=priority)
    while not server.token_steps[long] and server.num_steps < 3 * MAX_WAIT_STEPS:
        server.top_up("a", 10, 16)
        server.step()
    assert server.token_steps[long]


def test_priority_orders_only_the_owners_requests(make_server):
    server = make_server(token_budget=40)
    ids = [server.add("a", 100, priority=priority) for priority in (0, 7, -3, -9)]
    other = server.add("b", 100, priority=1000)
    server.drain()
    assert sorted(ids, key=server.token_steps.get) == [ids[3], ids[2], ids[0], ids[1]]
    assert server.token_steps[other] == server.token_steps[ids[3]]


def test_the_worst_priority_of_the_owner_with_the_most_blocks_is_preempted(make_server):
    server = make_server(num_blocks=7, token_budget=200)
    ids = [server.add("a", 30, 9, priority=priority) for priority in (0, 1, 0)]
    server.add("b", 16, 9, priority=9)
    server.step(2)
    assert [request.job.id for request in server.scheduler.waiting] == [ids[1]]


@pytest.mark.parametrize("cache_prompt", [True, False])
@pytest.mark.parametrize("limits", [{"max_batch_size": 1}, {"num_blocks": 66}])
def test_a_request_that_newcomers_keep_preempting_still_ends(make_server, limits, cache_prompt):
    server = make_server(**limits)
    long = server.add("a", 1000, 50, cache_prompt=cache_prompt)
    while long in server.scheduler.requests and server.num_steps < 400:
        server.top_up("b", 1, 100, 5)
        server.step()
    assert len(server.token_steps[long]) == 50
    assert server.scheduler.num_preemptions > 0


@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
@pytest.mark.parametrize("names", ["aaa", "abc"])
def test_prefills_that_overlap_in_time_compute_a_shared_prefix_once(make_server, names, cache):
    server = make_server(cache=cache)
    prefix = server.text(640)
    for index, owner in enumerate(names):
        server.add(owner, prefix + server.text(50), priority=-index)
        server.step(2)
    server.drain()
    # A snapshot one block before the fork is near enough to resume from.
    slack = 2 * BLOCK_SIZE if cache is CACHES["recurrent"] else 0
    assert 0 <= server.num_computed - (640 + 3 * 50) <= slack


def test_use_is_remembered_only_for_so_many_idle_owners():
    usage = Usage()
    usage.join("stuck", [])
    for name in map(str, range(fair_queue.MAX_IDLE_OWNERS + 50)):
        usage.join(name, ["stuck"])
        usage.charge(name, 1)
    assert len(usage) < 60
    usage.join(name, ["stuck"])
    assert usage[name] == 1


def test_a_lone_prompts_steps_are_short_once_the_model_has_had_two_owners(monkeypatch):
    ranks = FakeRanks(monkeypatch)
    engine = Engine(ranks.model_state(0.01, 0.002))
    engine.add(Job(0, [1], 1, owner="b"))
    ranks.run(engine)
    engine.add(Job(1, list(range(6000)), 1, owner="a"))
    ranks.run(engine, until=2.5)
    engine.add(Job(2, [5] * 12, 4, owner="b"))
    assert ranks.run(engine)[2][-1] < 2.5 + 0.7  # A full step alone takes 1.2 s.
