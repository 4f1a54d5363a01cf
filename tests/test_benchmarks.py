"""The benchmark's arithmetic and its guards against flattering figures. Nothing here is timed."""

import json
from dataclasses import replace

import pytest

from benchmarks import BenchmarkError
from benchmarks.assets import Model
from benchmarks.client import Reply, parse_stream
from benchmarks.limits import multiply_adds_per_token
from benchmarks.race import best, is_outrun
from benchmarks.servers import Ours, Peer
from benchmarks.workloads import WORKLOADS

MODEL = Model(
    id="model",
    vocab_size=50_000,
    num_weights=1100,
    num_head_weights=100,
    query_width=0,
    kv_bytes_per_token=8,
)
TEAM = WORKLOADS["team"]
REPLY = Reply(sent_s=0, first_s=2, last_s=4, num_first_tokens=1, num_tokens=32, num_cached_tokens=0)


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n"


def test_decoding_is_timed_from_the_first_event_however_many_tokens_it_carries():
    lines = [
        (1.0, b": ping\n"),
        (5.0, event(tokens_predicted=4, stop=False)),
        (5.0, b"\n"),
        (7.0, event(tokens_predicted=64, stop=True, timings={"cache_n": 0})),
    ]
    assert WORKLOADS["solo"].score([parse_stream(0.0, lines)]) == 30
    with pytest.raises(BenchmarkError, match="broke off"):
        parse_stream(0.0, lines[:-1])


def test_prefill_and_batch_scores():
    assert WORKLOADS["prefill"].score([REPLY]) == 1024 / 2
    assert TEAM.score([REPLY, replace(REPLY, sent_s=1, last_s=8)]) == 64 / 8


def test_a_seed_gives_both_servers_the_same_requests_and_each_repetition_its_own():
    requests = TEAM.requests(MODEL, "0")
    assert requests == TEAM.requests(MODEL, "0")
    assert len({tuple(request.prompt[:768]) for request in requests}) == 1
    assert len({tuple(request.prompt[768:]) for request in requests}) == 8
    assert requests[0].prompt[:2] != TEAM.requests(MODEL, "1")[0].prompt[:2]


@pytest.mark.parametrize("cached", [(768, 768), (0, 799)])
def test_only_a_prefix_computed_in_the_same_run_may_be_cached(cached):
    TEAM.check([REPLY, replace(REPLY, num_cached_tokens=768)])
    with pytest.raises(BenchmarkError, match="not cold"):
        TEAM.check([replace(REPLY, num_cached_tokens=count) for count in cached])


def test_a_short_reply_is_refused():
    with pytest.raises(BenchmarkError, match="asked for 32"):
        TEAM.check([REPLY, replace(REPLY, num_tokens=31)])


def test_a_shared_prefix_counts_once_towards_the_limit():
    total = (768 + 8 * 63) * 1000 + 8 * 32 * 100
    assert multiply_adds_per_token(TEAM, MODEL) == total / (8 * 32)


def test_the_peers_flags_compete_only_with_each_other():
    ours = Ours("model", 1, 2)
    fast, close, slow = (Peer("model", 2, 256, flags) for flags in ("fast", "close", "slow"))
    scores = {ours: [500.0], fast: [100.0, 90.0, 101.0], close: [60.0, 120.0], slow: [50.0]}
    assert [server for server in scores if is_outrun(server, scores)] == [slow]
    assert best([slow, close, fast], scores).server == fast
