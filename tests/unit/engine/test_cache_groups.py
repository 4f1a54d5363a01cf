"""Sliding windows: what they hold, what stays in the prefix cache, and their pools' sizes."""

import random
from itertools import count

import pytest
import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.cache.groups import count_window_blocks
from llama_serve.engine.cache.manager import CacheManager
from llama_serve.engine.cache.sizing import CacheCost
from llama_serve.engine.scheduler import Scheduler
from llama_serve.engine.startup import memory
from llama_serve.engine.startup.cache_shares import CacheRequest
from llama_serve.engine.startup.capacity import STEP_TOKENS, plan_capacity
from llama_serve.engine.startup.fit import announce_weights, estimate_context_tokens
from llama_serve.engine.startup.warmup import warm_up
from llama_serve.errors import FatalError
from llama_serve.ipc.messages import Job
from llama_serve.layers.decoder import Decoder
from llama_serve.layers.source import ModelSource
from llama_serve.parallel.step import BLOCK_SIZE, count_blocks
from tests.support import drive
from tests.support.shapes import shaped

KIB, GIB = 2**10, 2**30
REPLY = [7] * 100
# 10 full layers with 4 KV heads of 512, and 50 sliding ones with 16 of 256, in bf16.
GEMMA_4_31B = CacheCost((None, 1024), (BLOCK_SIZE * 80 * KIB, BLOCK_SIZE * 800 * KIB))
MISTRAL_7B = CacheCost((4096,), (BLOCK_SIZE * 128 * KIB,))


def text(seed, length):
    return random.Random(seed).choices(range(8, 1000), k=length)


class Server:
    """Answers one prompt at a time with REPLY, and keeps each pool's peak use."""

    def __init__(self, pools, windows=(None, 128), token_budget=64):
        self.scheduler, self.token_budget = Scheduler(CacheManager(pools, windows), 8), token_budget
        self.peaks, self._ids = [0] * len(windows), count()
        cache, commit = self.scheduler.cache, self.scheduler.cache.commit

        def measure_and_commit(requests):
            used = [group.pool.num_used for group in cache.groups]
            self.peaks = [*map(max, self.peaks, used)]
            commit(requests)

        cache.commit = measure_and_commit

    def ask(self, prompt, token=REPLY[0]):
        """Return how many of the prompt's tokens came from the prefix cache."""
        self.scheduler.add(Job(next(self._ids), prompt, len(REPLY)))
        outputs = []
        while scheduled := self.scheduler.schedule(self.token_budget):
            outputs += self.scheduler.update(scheduled, [token] * len(scheduled.sampled), {})
        self.scheduler.check_invariants()
        assert outputs[-1].finish
        assert not self.scheduler.num_preemptions
        return outputs[0].num_cached_tokens


def whole_blocks(num_tokens):
    return num_tokens // BLOCK_SIZE * BLOCK_SIZE


@pytest.mark.parametrize("token_budget", STEP_TOKENS.values())
def test_32_windows_hold_under_a_quarter_with_five_sliding_layers_to_each_full_one(token_budget):
    num_blocks = count_blocks(32 * 1024)
    server = Server(num_blocks, (None, 1024), token_budget)
    server.ask(text(0, 32 * 1024 - len(REPLY)))
    full, sliding = server.peaks
    assert full == num_blocks
    assert full + 5 * sliding < 6 * num_blocks / 4


@pytest.mark.parametrize("flag", ["max_seq_len", "kv_cache_tokens"])
def test_32_windows_start_in_a_quarter_of_the_memory(monkeypatch, flag):
    source = ModelSource.random(*shaped(32, 32, 1, 1, 32, [1024] * 5 + [None]), torch.float32)
    ops, settings = drive.make_backend("reference"), Settings(memory_fraction=1, **{flag: 32768})
    quarter = 32768 * source.whole.num_kv_values * 4 // 4
    weights = announce_weights(settings, source, ops)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: weights + quarter)
    announce_weights(settings, source, ops)
    assert 32768 < estimate_context_tokens(settings, source, drive.ALONE.shard, 1) < 49152

    monkeypatch.setattr(memory, "available_memory_bytes", lambda: quarter)
    ((runner, limits),) = warm_up([(settings, Decoder(source, ops))])
    assert limits.num_blocks * BLOCK_SIZE == 32768
    assert sum(layer.blocks.nbytes for layer in runner.model.cache.layers.values()) <= quarter


@pytest.mark.parametrize(("pools", "windows"), [((2000, 100), (None, 128)), ((400,), (128,))])
@pytest.mark.parametrize("num_kept", [100, 95, -3], ids=["whole reply", "stop string", "no reply"])
def test_a_long_prefill_leaves_other_conversations_their_resume_points(pools, windows, num_kept):
    server, prompts = Server(pools, windows), [text(seed, 1000 + seed) for seed in range(3)]
    for prompt in prompts:
        server.ask(prompt)
    server.ask(text(9, 10_000))
    for prompt in prompts:
        shared = (prompt + REPLY)[: len(prompt) + num_kept]
        assert server.ask([*shared, 1, 2]) == whole_blocks(min(len(shared), len(prompt) + 99))


def test_a_long_conversation_does_not_flush_an_idle_one():
    server, idle, busy = Server((2000, 80)), text(0, 500), text(1, 50)
    server.ask(idle)
    for turn in range(30):
        assert server.ask(busy) == (whole_blocks(len(busy) - 21) if turn else 0)
        busy = busy + REPLY + text(turn + 2, 20)
    assert server.ask(idle + REPLY) == whole_blocks(599)


def test_a_system_prompt_outlasts_the_rest_of_its_prefill_and_is_kept_once_shared():
    server, system = Server((2000, 120)), text(0, 640)
    server.ask(system + text(1, 4000))
    assert server.ask(system + text(2, 500)) == 640
    server.ask(text(3, 4000))
    assert server.ask(system + text(4, 500)) == 640


def test_a_fork_that_missed_for_lack_of_its_window_hits_next_time():
    server, system = Server((2000, 100)), text(0, 640)
    server.ask(system + text(1, 500))
    server.ask(text(2, 4000))
    assert server.ask(system + text(3, 500)) == 0
    server.ask(text(4, 4000))
    assert server.ask(system + text(5, 500)) == 640


def test_a_hit_needs_the_full_groups_prefix_too():
    server, prompt = Server((70, 200)), text(0, 1000)
    server.ask(prompt)
    server.ask(text(1, 380))  # evicts the end of the first prompt from the full pool
    assert server.ask(prompt) == (70 - 30) * BLOCK_SIZE


@pytest.mark.parametrize(("seed", "num_blocks"), [(0, 400), (1, 200), (2, 150), (3, 150)])
def test_a_model_whose_layers_all_slide_hits_as_often_as_one_that_keeps_every_token(
    seed, num_blocks
):
    """Conversations with two system prompts come and go, until the pool has turned over."""
    rng, systems = random.Random(seed), [text(-1, 400), text(-2, 300)]
    sliding, full = Server(num_blocks, (128,), 512), Server(num_blocks, (None,), 512)
    conversations = []
    for turn in range(40):
        conversations = [tokens for tokens in conversations if len(tokens) < 1900]
        if len(conversations) < 3 or rng.random() < 0.3:
            conversations = [[*rng.choice(systems)], *conversations[:2]]
        prompt = rng.choice(conversations)
        prompt += text(100 * seed + turn + 10, rng.randint(20, 300))
        assert sliding.ask(prompt[:]) >= full.ask(prompt[:])
        prompt += REPLY[: rng.choice([0, 100])]


def test_a_resumed_conversation_does_not_evict_its_own_system_prompt():
    server, system = Server(100, (128,)), text(0, 320)
    server.ask(first_turn := system + text(1, 400))
    server.ask(text(2, 600))
    server.ask(first_turn + REPLY + text(3, 600))
    assert server.ask(system + text(4, 20)) == 320


def test_a_nan_evicts_the_blocks_that_slid_out_too():
    server, prompt = Server(100, (32,), token_budget=512), text(0, 300)
    server.ask(prompt, token=-1)
    assert server.ask(prompt[:100]) == 0


def plan(cost, num_bytes, trained_seq_len=262144, **flags):
    settings = Settings(**flags)
    pools = CacheRequest(settings, trained_seq_len, cost, 2048).fit(num_bytes)
    return plan_capacity(settings, trained_seq_len, pools, cost.windows)


@pytest.mark.parametrize("cost", [GEMMA_4_31B, MISTRAL_7B, CacheCost((None, 128), (2**19,) * 2)])
def test_what_starts_without_freeing_starts_with_it_and_loses_nothing(cost):
    rng, unfreed = random.Random(0), CacheCost((None,), (sum(cost.block_bytes),))
    for _ in range(200):
        num_bytes = int(2 ** rng.uniform(24, 38))
        names = rng.sample(["max_seq_len", "kv_cache_tokens"], rng.randint(0, 2))
        flags = {name: int(2 ** rng.uniform(4, 17)) for name in names}
        flags["max_batch_size"] = rng.choice([None, 1, 200])
        try:
            before = plan(unfreed, num_bytes, **flags)
        except FatalError:
            continue
        after = plan(cost, num_bytes, **flags)
        assert cost.count_bytes(after.pools) <= num_bytes
        assert max(after.pools) == after.num_blocks >= before.num_blocks
        assert after.max_seq_len >= before.max_seq_len
        assert after.max_batch_size >= before.max_batch_size
        if "kv_cache_tokens" in flags:
            assert (after.num_blocks, after.max_seq_len) == (before.num_blocks, before.max_seq_len)
        one_request = min(count_window_blocks(cost.windows[-1]), count_blocks(after.max_seq_len))
        assert after.pools[-1] >= one_request
        if after.max_seq_len == before.max_seq_len:  # Only a longer context takes sliding blocks.
            batch = after.max_batch_size * count_window_blocks(cost.windows[-1])
            assert after.pools[-1] >= min(before.num_blocks, batch)


def test_windows_leave_a_small_card_its_context():
    assert plan(GEMMA_4_31B, 4 * GIB).max_seq_len >= 2 * GIB // (80 * KIB) - BLOCK_SIZE
    assert plan(GEMMA_4_31B, 4 * GIB, max_seq_len=32768).pools[1] > 100
    with pytest.raises(FatalError, match="65536 tokens does not fit: free memory allows 39"):
        plan(GEMMA_4_31B, 4 * GIB, max_seq_len=65536)


def test_the_full_pool_gets_what_the_windows_cannot_use():
    full, sliding = plan(GEMMA_4_31B, 40 * GIB, max_batch_size=4).pools
    assert 4 * count_window_blocks(1024) + count_blocks(2048) < sliding < full / 10
    assert GEMMA_4_31B.count_bytes((full, sliding)) > 39.9 * GIB


def test_a_model_whose_layers_all_slide_needs_only_a_window_for_any_context():
    limits = plan(MISTRAL_7B, GIB, trained_seq_len=32768)
    assert (limits.num_blocks * BLOCK_SIZE, limits.max_seq_len) == (8192, 32768)
    assert plan(MISTRAL_7B, GIB // 4).max_seq_len == 2048
