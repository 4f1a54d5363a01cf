"""The benchmark's arithmetic and its guards against flattering figures. Nothing here is timed."""

import json
import math
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import BenchmarkError, client, race
from benchmarks.assets import Model
from benchmarks.chart import draw_chart
from benchmarks.client import Reply, parse_stream
from benchmarks.drafts import median_interval
from benchmarks.limits import Limits, multiply_adds_per_token
from benchmarks.perplexity import perplexity
from benchmarks.report import render
from benchmarks.results import Limit, Race, Results, Run, Side
from benchmarks.workloads import WORKLOADS, Edit

MODEL = Model(
    vocab_size=50_000,
    weight_bytes=616,
    num_weights=1100,
    num_head_weights=100,
    query_width=0,
    kv_bytes_per_token=8,
)
TEAM = WORKLOADS["team"]
REPLY = Reply(sent_s=0, first_s=2, last_s=4, num_first_tokens=1, num_tokens=32, num_cached_tokens=0)


def side(*scores):
    return Side("flags", [Run(score, 1.0, num_tokens=64, num_accepted=0) for score in scores])


def solo(ours, rival, file="135M bf16"):
    return Race("solo", "", file, side(ours), side(rival), 1.3, Limit("bandwidth", 200), 0.85)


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


def test_deep_keeps_its_prefix_between_runs_and_nothing_else():
    deep = WORKLOADS["deep"]
    (warm_up,), (run,) = deep.warm_up(MODEL), deep.requests(MODEL, "0")
    assert len(run.prompt) == 2048
    assert run.prompt[:2032] == warm_up.prompt[:2032]
    assert run.prompt[2032] != warm_up.prompt[2032]
    deep.check([replace(REPLY, num_tokens=64, num_cached_tokens=2032)])
    with pytest.raises(BenchmarkError, match="not cold"):
        deep.check([replace(REPLY, num_tokens=64, num_cached_tokens=2047)])


def test_workloads_on_one_server_do_not_warm_each_others_prompts():
    names = ["solo", "deep", "prefill", "crowd", "team"]
    assert len({WORKLOADS[name].requests(MODEL, "0")[0].prompt[0] for name in names}) == len(names)


def test_an_edit_must_return_the_file():
    edit = WORKLOADS["edit"]
    lines = Edit.EDITED.splitlines(keepends=True)
    assert len(lines) == 60
    assert Edit.EDITED != Edit.SOURCE
    reply = replace(REPLY, num_tokens=edit.num_reply_tokens)
    edit.check([replace(reply, text="".join(lines[1:]))])
    with pytest.raises(BenchmarkError, match="like the file"):
        edit.check([replace(reply, text="".join(lines[:30] * 2))])


def test_a_run_that_speculation_helped_does_not_count(monkeypatch):
    lucky = replace(REPLY, last_s=1, num_accepted=1)
    replies = iter([lucky, REPLY] + [lucky] * race.MAX_TRIES)
    monkeypatch.setattr(client, "complete_all", lambda port, requests: [next(replies)])
    assert race.timed_run(0, TEAM, MODEL, "0").score == 32 / 4
    with pytest.raises(BenchmarkError, match="speculation helped"):
        race.timed_run(0, TEAM, MODEL, "0")


def test_only_clearly_beaten_flags_drop_out():
    scores = {"slow": [50], "close": [60, 120], "fast": [100, 90, 101]}
    runs = {flags: side(*values).runs for flags, values in scores.items()}
    assert race.contenders(list(runs), runs) == ["fast", "close"]
    assert race.contenders(["slow", "fast"], runs) == ["fast"]


def test_each_type_is_held_to_its_own_limit():
    limits = Limits(read_bytes_per_s=5000, fp32=1, bf16=2, int8=4, int4=8)
    assert limits.limit(WORKLOADS["solo"], MODEL, "Q4_0").score == 5000 / (616 + 48 * 8)
    scores = [limits.limit(TEAM, MODEL, type).score for type in ("bf16", "Q8_0", "Q4_K_M")]
    assert [score * multiply_adds_per_token(TEAM, MODEL) for score in scores] == pytest.approx(
        [2, 4, 8]
    )


@pytest.mark.parametrize(
    ("ours", "rival", "verdict"),
    [(130, 100, "met"), (129, 100, "missed"), (170, 160, "met by share"), (169, 160, "missed")],
)
def test_a_target_is_met_by_the_ratio_or_by_the_share(ours, rival, verdict):
    assert solo(ours, rival).verdict == verdict


def test_the_interval_of_a_median_is_that_of_the_sign_test():
    assert median_interval(range(1, 19)) == (5, 14)
    assert median_interval([3, 1, 2]) == (1, 3)


def test_perplexity_scores_what_the_second_half_of_each_chunk_predicts(monkeypatch):
    def post(port, path, body):
        scores = [None] + [-token / 1000 for token in body["prompt"][1:]]
        return {"choices": [{"logprobs": {"token_logprobs": scores}}]}

    monkeypatch.setattr(client, "post", post)
    scored = [*range(257, 512), *range(769, 1024)]
    assert perplexity(0, list(range(1024))) == pytest.approx(math.exp(sum(scored) / 510_000))


def test_a_rerun_replaces_only_its_own_row_in_the_table_and_the_chart(tmp_path):
    path, chart = tmp_path / "results.json", tmp_path / "race.svg"
    first = Results("Some machine")
    first.add(solo(300, 100, "135M Q4_0"))
    first.add(solo(110, 100))
    first.save(path)
    results = Results.load(path)
    results.add(solo(150, 100))
    results.add(replace(solo(70, 20, "1B-A400M Q8_0"), workload="moe_solo"))
    rows = [line.split(" | ") for line in render(results) if line.startswith("| solo")]
    assert [(row[1], row[4]) for row in rows] == [("135M bf16", "1.50x"), ("135M Q4_0", "3.00x")]
    draw_chart(results, chart)
    text = "".join(ElementTree.parse(chart).getroot().itertext())
    assert all(part in text for part in ("150 (1.5×)", "300 (3.0×)", "Some machine"))
    assert "MoE 1B-A400M Q8_0" in text
    assert "70 (3.5×)" in text


def test_a_foreign_results_file_is_refused(tmp_path):
    (path := tmp_path / "results.json").write_text("[]")
    with pytest.raises(BenchmarkError, match="cannot read results"):
        Results.load(path)
