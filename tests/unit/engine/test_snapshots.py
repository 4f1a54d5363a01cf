"""Where snapshots of recurrent state are taken, how long they last, and how their pool is sized."""

import random
from contextlib import suppress

import pytest

from llama_serve.config.settings import Settings
from llama_serve.engine.cache.sizing import CacheCost, StateCost
from llama_serve.engine.cache.states import StateCacheManager
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.startup.cache_shares import CacheRequest
from llama_serve.engine.startup.capacity import plan_capacity
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Job
from tests.unit.engine.test_scheduler import FakeDevice, continuation

# The fake model copies from seven tokens back, so after this header no reply has END.
END, HEADER, THINK = 200, [*range(201, 208)], [208, 209]
MIB = 2**20
QWEN_27B = CacheCost((None,), (MIB,), StateCost(150 * MIB, 340 * MIB))


class Server:
    def __init__(self, num_slots=40, token_budget=200):
        self.scheduler = Scheduler(StateCacheManager(4000, num_slots), max_batch_size=12)
        self.device, self.token_budget, self.rng = FakeDevice(), token_budget, random.Random(0)
        self.num_jobs = self.num_computed = 0

    def text(self, length):
        return self.rng.choices(range(5, 100), k=length)

    def message(self, length):
        return [*self.text(length), END]

    def add(self, prompt, max_tokens=1, **options):
        self.num_jobs += 1
        job = Job(self.num_jobs, prompt, max_tokens, stop_ids=frozenset([END]), **options)
        self.scheduler.add(job)
        return job

    def step(self):
        scheduled = self.scheduler.schedule(self.token_budget)
        self.num_computed += len(scheduled.step.token_ids)
        outputs = self.scheduler.update(scheduled, self.device.run(scheduled.step), {})
        self.scheduler.check_invariants()
        return outputs

    def drain(self):
        outputs = []
        while self.scheduler.requests:
            outputs += self.step()
        return outputs

    def ask(self, prompt, max_tokens=1, **options):
        """Return how many of the prompt's tokens were cached, and the reply."""
        job, outputs = self.add(prompt, max_tokens, **options), self.drain()
        reply = [token for output in outputs for token in output.tokens]
        assert reply == continuation(job)
        return outputs[0].num_cached_tokens, reply


@pytest.mark.parametrize("max_draft_tokens", [0, 47])
def test_a_turn_resumes_at_the_end_of_the_reply_before_it(max_draft_tokens):
    server = Server()
    prompt = server.message(100) + HEADER
    for length in (70, 150, 3, 33):
        _, reply = server.ask(prompt, length, max_draft_tokens=max_draft_tokens)
        num_known = len(prompt) + len(reply)
        prompt = [*prompt, *reply, END, *server.message(20), *HEADER]
        # A last draft's tokens never reach the state.
        assert server.ask(prompt)[0] > num_known - 18 - max_draft_tokens


@pytest.mark.parametrize("num_slots", [6, 40])
def test_a_new_user_turn_resumes_before_the_reasoning_that_it_drops(num_slots):
    """The tool turns in between take far more snapshots than the small pool holds."""
    server = Server(num_slots)
    history = server.message(90) + server.message(40) + HEADER
    for _ in range(3):
        prompt, fork = history + THINK, len(history)
        for turn in range(12):
            num_known = len(prompt)
            _, reply = server.ask(prompt, 40, follows_tool_result=turn > 0)
            result = server.message(30)
            prompt = [*prompt, *reply, END, *result, *HEADER, *THINK]
            history += [*reply[25:], END, *result, *HEADER]
            assert server.ask(prompt, follows_tool_result=True)[0] > num_known - 32
        history += server.message(40) + HEADER
        assert server.ask(history + THINK)[0] > fork - 32


def run_agents(server, num_agents, num_turns, changes_replies):
    """Run agents side by side. Return the most that a turn computed again of an earlier prompt."""
    system, excesses, waiting = server.message(300), [], {}

    def converse():
        history = system + server.message(400) + HEADER
        prompt, fork, num_known = history + THINK, len(history), 0
        for turn in range(num_turns):
            num_cached, reply = yield prompt, server.rng.randint(70, 110), turn > 0
            excesses.append(num_known - num_cached)
            reply[-20:] = server.text(20) if changes_replies else reply[-20:]
            num_known, result = len(prompt), [END, *server.message(50), *HEADER]
            prompt, history = prompt + reply + result + THINK, history + reply[40:] + result
        num_cached, _ = yield history + server.message(30) + HEADER + THINK, 5, False
        excesses.append(fork - num_cached)

    def go_on(agent, answer):
        with suppress(StopIteration):
            prompt, max_tokens, is_tool_turn = agent.send(answer)
            waiting[server.add(prompt, max_tokens, follows_tool_result=is_tool_turn).id] = agent, []

    for _ in range(num_agents):
        go_on(converse(), None)
    scheduler = server.scheduler
    while scheduled := scheduler.schedule(2048):
        for output in scheduler.update(scheduled, server.text(len(scheduled.sampled)), {}):
            agent, reply = waiting[output.id]
            reply += output.tokens
            if output.finish:
                go_on(agent, (output.num_cached_tokens, reply))
    assert len(excesses) == num_agents * (num_turns + 1)
    return max(excesses)


@pytest.mark.parametrize("changes_replies", [False, True])
@pytest.mark.parametrize(("num_slots", "num_agents"), [(5, 1), (12, 1), (17, 4), (33, 8), (49, 12)])
def test_agents_keep_their_prompts_on_four_slots_each(num_slots, num_agents, changes_replies):
    """Snapshots at the ends of replies, and at forks within them, must not push the others out."""
    assert run_agents(Server(num_slots), num_agents, 10, changes_replies) <= 32


def test_abandoned_snapshots_make_way_for_one_at_the_end_of_a_reply():
    server = Server(num_slots=12)
    for _ in range(20):
        server.ask(server.message(100))
    _, reply = server.ask(prompt := server.message(93) + HEADER, 90)
    assert server.ask([*prompt, *reply, END, *server.message(20)])[0] == 176


def test_a_fork_within_a_conversation_lasts_once_it_has_been_used():
    server = Server(num_slots=9)
    server.ask(opening := server.message(100))
    document = opening + server.text(300)
    hits = [server.ask(document + server.message(50))[0] for _ in range(20)]
    assert hits == [96, 96, *[400] * 18]


def test_another_conversation_resumes_after_the_system_text():
    server = Server(num_slots=6)
    system = server.message(330)
    for _ in range(10):
        num_cached, _ = server.ask(system + server.message(50) + HEADER, 40)
    assert (num_cached, server.scheduler.cache.num_snapshot_misses) == (320, 0)


def test_a_fork_that_no_message_marks_is_missed_once_and_counted():
    server = Server()
    document = server.text(500)
    hits = [server.ask(document + server.text(50))[0] for _ in range(3)]
    assert hits == [0, 0, 496]
    assert server.scheduler.occupancy().num_snapshot_misses == 496


@pytest.mark.parametrize("num_steps_ahead", [0, 1])
@pytest.mark.parametrize("token_budget", [100, 256, 2000])
def test_clients_that_come_together_compute_a_shared_prefix_once(token_budget, num_steps_ahead):
    server = Server(token_budget=token_budget)
    is_passed = num_steps_ahead * token_budget > 512  # Only a message's end then tells of the fork.
    shared = server.message(511) if is_passed else server.text(512)
    server.add(shared + server.message(39), 2)
    for _ in range(num_steps_ahead):
        server.step()
    for _ in range(7):
        server.add(shared + server.message(39), 2)
    server.drain()
    # A snapshot one block short of the fork is good enough to start from.
    assert 0 <= server.num_computed - (512 + 8 * 41) <= 7 * 16


def test_a_cancelled_prefill_resumes_near_where_it_stopped():
    server = Server()
    prompt = server.text(900)
    job = server.add(prompt)
    for _ in range(3):
        server.step()
    server.scheduler.remove(job.id)
    assert server.ask(prompt)[0] == 592


def test_snapshots_are_not_shared_across_cache_salts():
    server = Server()
    prompt = server.message(99)
    assert [server.ask(prompt, cache_salt=salt)[0] for salt in (b"a", b"b", b"a")] == [0, 0, 96]


def plan(memory_mib, **flags):
    settings = Settings(**flags)
    pools = CacheRequest(settings, 262_144, QWEN_27B, 2048).fit(memory_mib * MIB)
    limits = plan_capacity(settings, 262_144, pools)
    assert QWEN_27B.count_bytes(limits.all_pools) <= memory_mib * MIB
    return limits.num_state_slots, limits.max_batch_size, limits.num_blocks


@pytest.mark.parametrize(
    ("memory_mib", "flags", "expected"),
    [
        (4000, {}, (6, 4, 2760)),  # a third
        (100_000, {}, (219, 64, 66_810)),
        (1000, {}, (2, 1, 360)),
        (4000, {"max_batch_size": 16}, (17, 16, 1110)),
        (4000, {"state_cache_mib": 2000}, (11, 8, 2010)),
        (4000, {"kv_cache_tokens": 8000}, (21, 15, 500)),  # what the KV cache leaves
        (4000, {"max_seq_len": 50_000}, (3, 2, 3210)),
    ],
)
def test_the_state_pool_follows_the_memory_and_lowers_the_batch(memory_mib, flags, expected):
    assert plan(memory_mib, **flags) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"max_batch_size": 32},
            "--max_batch_size 32 needs 33 slots .* free memory allows 24; lower",
        ),
        ({"max_batch_size": 8, "state_cache_mib": 1000}, "--state_cache_mib 1000 allows 4; lower"),
        ({"state_cache_mib": 500}, "one request needs 2 .* allows 1; raise --state_cache_mib$"),
    ],
)
def test_flags_that_the_state_pool_cannot_meet_are_refused(flags, message):
    with pytest.raises(FatalError, match=message):
        plan(4000, **flags)
