"""The scheduler against a fake device, whose KV blocks hold token ids in place of keys."""

import random
import zlib
from functools import partial
from itertools import count, pairwise, product, starmap
from math import inf
from types import SimpleNamespace

import pytest

from llama_serve.engine import fair_queue, owners, policy
from llama_serve.engine.budget import MIN_PREFILL_TOKENS, TokenBudget
from llama_serve.engine.cache.groups import count_window_blocks
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.cache.pool import BlockPool
from llama_serve.engine.cache.states import StateCacheManager
from llama_serve.engine.scheduler import Scheduler
from llama_serve.ipc.messages import Job
from llama_serve.parallel.state_plan import ZERO_STATE, read_state_plans
from llama_serve.parallel.step import BLOCK_SIZE


def next_token(context):
    """Mostly a copy of an earlier token, so that some drafts hit and some miss."""
    roll = zlib.crc32(bytes(context)) % 40
    return context[-7] if roll >= 5 and len(context) >= 7 else roll % 5


def continuation(job):
    tokens = list(job.prompt)
    for _ in range(job.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in job.stop_ids:
            break
    return tokens[len(job.prompt) :]


class FakeDevice:
    """Each slot holds the whole text up to its token, on which real keys and values depend."""

    def __init__(self, windows=(None,)):
        self.windows, self.slots, self.sample = windows, [{} for _ in windows], []
        self.states, self.draft_log = {}, {}  # the text that a slot has seen; a row's token

    def run(self, step):
        texts = []
        token_ids = [t if t >= 0 else self.sample[~t] for t in step.token_ids.tolist()]
        tables = step.block_tables.reshape(len(self.windows), -1).tolist()
        sequences = []  # its rows, its first position, and each group's slots by position
        for rows, (start, stop) in zip(
            starmap(range, pairwise(step.token_starts)), pairwise(step.table_starts), strict=True
        ):
            places = [[*product(table[start:stop], range(BLOCK_SIZE))] for table in tables]
            first = int(step.positions[rows[0]])
            text = self.slots[0][places[0][first - 1]] if first else b""
            for position, row in enumerate(rows, first):
                texts.append(text := text + bytes([token_ids[row]]))
                assert len(text) == position + 1
                for slots, place in zip(self.slots, places, strict=True):
                    slots[place[position]] = text
            sequences.append((text, first, places))
        for text, first, places in sequences:  # All of a step's writes come before its reads.
            for window, slots, place in zip(self.windows, self.slots, places, strict=True):
                for position in range(max(first + 1 - (window or inf), 0), len(text)):
                    assert slots[place[position]] == text[: position + 1]
        self.run_states(step, texts)
        self.sample = [next_token(texts[row]) for row in step.logit_rows]
        return self.sample

    def run_states(self, step, texts):
        """Sequences run side by side, so none may write what another reads or writes."""
        plans = [*read_state_plans(step)]
        saved = [slot for _, plan in plans for _, slot in plan.saves]
        logged = [row for _, plan in plans for row in (*plan.replayed, *plan.logged)]
        assert len({*saved}) == len(saved)
        assert len({*logged}) == len(logged)
        for rows, (source, saves, replayed, logged) in plans:
            assert source not in saved or source == saves[-1][1]
            state, text = b"" if source == ZERO_STATE else self.states[source], texts[rows][-1]
            assert state + bytes(map(self.draft_log.get, replayed)) == texts[rows][0][:-1]
            assert len(state) + saves[-1][0] == len(text) - len(logged)
            assert all((len(state) + offset) % BLOCK_SIZE == 0 for offset, _ in saves[:-1])
            assert not (replayed or logged) or len(texts[rows]) == 1 + len(logged)
            self.states |= {slot: text[: len(state) + offset] for offset, slot in saves}
            self.draft_log |= zip(logged, text[len(text) - len(logged) :], strict=True)


def size_pools(rng, windows):
    """Pools down to the smallest in which the longest request, of 8 blocks, fits alone."""
    least = [count_window_blocks(window) if window else 8 for window in windows]
    return [rng.choice([n, n + 2, rng.randint(n, 30)]) for n in least]


WINDOWS = [(None, 16), (9,), (None, 2, 33), (17,), (None, 32)]


@pytest.mark.parametrize("num_stages", [1, 3])
@pytest.mark.parametrize("drafts", [0, 20])
@pytest.mark.parametrize("seed", range(90))
def test_random_traffic_gets_the_replies_it_would_get_alone(monkeypatch, seed, drafts, num_stages):
    windows = WINDOWS[seed % len(WINDOWS)] if 40 <= seed < 60 else (None,)
    rng, device = random.Random(seed), FakeDevice(windows)
    pools = rng.randint(8, 30) if windows == (None,) else size_pools(rng, windows)
    cache = CacheManager(pools, windows)
    if seed >= 60:
        cache = StateCacheManager(pools, num_slots=rng.choice([2, 3, 5, 9, 30]))
    scheduler = Scheduler(cache, max_batch_size=rng.randint(1, 8))
    prefixes = [rng.choices(range(5), k=70) for _ in range(3)]
    jobs, replies, finished, cancelled, in_flight = [], {}, set(), set(), []
    num_drafted = num_accepted = 0
    weights = {name: rng.choice([0.5, 1, 3]) for name in "abcd"[: 1 + seed % 4]}
    clock = SimpleNamespace(monotonic=partial(next, count(0, rng.choice([0.01, 1]))))
    for module in (fair_queue, owners, policy):
        monkeypatch.setattr(module, "time", clock)
    while len(jobs) < 40 or scheduler.requests:
        if len(jobs) < 40 and rng.random() < (0.05 / num_stages if drafts else 0.3):
            prompt = rng.choice(prefixes)[: rng.randint(1, 70)]
            if jobs and rng.random() < 0.3:  # the next turn of a conversation
                earlier = rng.choice(jobs)
                prompt = (earlier.prompt + continuation(earlier))[:80]
            stop_ids = frozenset([0] if rng.random() < 0.2 else [])
            limits = {"stop_ids": stop_ids, "max_draft_tokens": drafts}
            owner = rng.choice([*weights])
            share = {"owner": owner, "weight": weights[owner], "priority": rng.randint(-1, 1)}
            jobs.append(Job(len(jobs), prompt, rng.randint(0, 48), **limits, **share))
            replies[jobs[-1].id] = []
            scheduler.add(jobs[-1])
        if jobs and rng.random() < 0.03:
            cancelled.add(victim := rng.choice(jobs).id)
            scheduler.remove(victim)
        budget = rng.choice([1, 5, 40, 200])
        if scheduled := scheduler.schedule(budget, rng.randint(1, 3) if num_stages > 1 else None):
            assert num_stages == 1 or scheduled.step.token_ids.min() >= 0
            assert len(scheduled.step.token_ids) <= budget
            in_flight.append((scheduled, device.run(scheduled.step), {}))
        scheduler.check_invariants()
        num_left = bool(scheduled) and scheduled.speculation.may_overlap and rng.random() < 0.7
        if num_stages > 1:
            num_left = num_stages - 1 if scheduled else max(len(in_flight) - 1, 0)
        while len(in_flight) > num_left:
            for output in scheduler.update(*in_flight.pop(0)):
                assert output.id not in finished | cancelled
                replies[output.id] += output.tokens
                finished |= {output.id} if output.finish else set()
                num_drafted += output.num_drafted
                num_accepted += len(output.tokens[1:])
    assert 0 < num_accepted < num_drafted if drafts else num_drafted == 0
    assert finished | cancelled == set(replies)
    for job in jobs:
        length = None if job.id in finished else len(replies[job.id])
        assert replies[job.id] == continuation(job)[:length]
    assert scheduler.cache.is_idle
    assert not scheduler.policy.num_owners


@pytest.mark.parametrize(("cache_prompt", "num_tokens"), [(True, 64 + 4 * 3), (False, 4 * 67)])
def test_requests_that_arrive_together_compute_a_shared_prefix_once(cache_prompt, num_tokens):
    scheduler = Scheduler(CacheManager(100), max_batch_size=8)
    for i in range(4):
        scheduler.add(Job(i, [1] * 64 + [i] * 3, 1, cache_prompt=cache_prompt))
    scheduled = scheduler.schedule(1000)
    assert len(scheduled.step.token_ids) == num_tokens
    cached = [output.num_cached_tokens for output in scheduler.update(scheduled, [0] * 4, {})]
    assert cached == [0] + [64 * cache_prompt] * 3


def test_only_jobs_with_the_same_salt_share_a_prefix():
    scheduler = Scheduler(CacheManager(100), max_batch_size=8)
    for i, salt in enumerate([b"a", b"b", b"", b"a"]):
        scheduler.add(Job(i, [1] * 40, 1, cache_salt=salt))
    outputs = scheduler.update(scheduler.schedule(1000), [0] * 4, {})
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 32]


def test_decoding_advances_in_every_step_of_a_chunked_prefill():
    scheduler = Scheduler(CacheManager(100), max_batch_size=8)
    scheduler.add(Job(0, [1], 100))
    scheduler.add(Job(1, [2] * 1000, 1))
    for _ in range(20):
        assert [output.id for output in scheduler.update(scheduler.schedule(40), [3], {})] == [0]


def test_the_newest_request_is_the_one_preempted():
    scheduler = Scheduler(CacheManager(3), max_batch_size=8)
    for i in range(3):
        scheduler.add(Job(i, [i] * (BLOCK_SIZE if i == 0 else 2), 10))
    scheduler.update(scheduler.schedule(100), [1, 1, 1], {})
    assert [row.request.job.id for row in scheduler.schedule(100).sampled] == [0, 1]
    assert scheduler.occupancy().num_preemptions == 1


def test_empty_blocks_go_first_then_untouched_ones_then_the_least_recently_used():
    pool = BlockPool(4)
    old, new, empty = pool.allocate(3)
    pool.cache_block(old, b"old")
    pool.cache_block(new, b"new")
    for block in (old, new, empty):
        pool.free([block])
    assert pool.allocate(3) == [empty, 3, old]
    assert (pool.find_cached_prefix([b"old"]), pool.find_cached_prefix([b"new"])) == ([], [new])
    assert not pool.can_allocate(1, cached=[new])


@pytest.mark.parametrize("s_per_token", [1e-3, 3e-3])
def test_the_budget_keeps_steps_short_while_anything_decodes(s_per_token):
    budget = TokenBudget(max_tokens=512)
    for _ in range(12):
        num_tokens = budget.next(num_decoding=4)
        budget.observe(num_tokens, step_s := 0.03 + num_tokens * s_per_token)
        assert step_s <= 0.25
    assert step_s > 0.15
    assert budget.next(num_decoding=0) == 512
    budget.observe(100, 60)
    assert budget.next(num_decoding=4) == 4 + MIN_PREFILL_TOKENS


@pytest.mark.parametrize("s_per_token", [1e-4, 1e-3, 1e-2])
def test_a_lone_prompts_steps_shrink_only_as_its_context_slows_them(s_per_token):
    budget, position, sizes = TokenBudget(max_tokens=576), 0, []
    while position < 6000:
        sizes.append(num_tokens := budget.next(num_decoding=0))
        step_s = num_tokens * s_per_token * (1 + position / 2000)
        assert step_s < max(0.7, 1.6 * 576 * s_per_token)
        budget.observe(num_tokens, step_s)
        position += num_tokens
    assert sizes[:2] == [576, 576]
    assert min(sizes) == 576 if s_per_token == 1e-4 else 144 <= min(sizes) < 288
