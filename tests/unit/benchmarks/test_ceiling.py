"""The ceiling benchmark's accounting, on a clock that the test holds."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import BenchmarkError, ceiling_server
from benchmarks.ceiling import Stream, StreamStats


def test_the_stand_in_runs_steps_in_turn_and_banks_no_idle_time(monkeypatch):
    clock = SimpleNamespace(now_s=1.0)
    clock.perf_counter = lambda: clock.now_s
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr(ceiling_server, "time", clock)
    device = ceiling_server.StandIn(vocab_size=32)

    first = device.download(torch.tensor([7]))
    clock.sleep(0.003)
    second = device.download(torch.tensor([8]))  # queued behind the first
    assert not first.is_done()
    assert (first.wait().tolist(), clock.now_s) == ([7], pytest.approx(1.008))
    assert (first.is_done(), second.is_done()) == (True, False)
    clock.sleep(0.1)
    assert (second.wait().tolist(), clock.now_s) == ([8], pytest.approx(1.108))
    assert second.done_at == pytest.approx(1.016)
    device.download(torch.tensor([9])).wait()
    assert clock.now_s == pytest.approx(1.116)


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def test_an_event_counts_when_its_last_byte_has_come():
    token, last = event(content="data: {}"), event(timings={"predicted_n": 4})
    stream = Stream([b"HTTP/1.1 200 OK\r\n\r\n" + token, token[:-1], token[-1:] + token, last])
    stream.arrivals_s = [1.01, 1.02, 1.04, 1.064]
    stats = StreamStats.of(1.0, [stream, stream])
    assert stats.gaps_s == pytest.approx([0, 0, 0.024, 0.024, 0.03, 0.03])
    assert (stats.tokens_per_s, stats.share) == pytest.approx((125, 0.5))
    assert stats.p99_gap_s == pytest.approx(0.03)


def test_a_stream_that_breaks_off_gives_no_figure():
    with pytest.raises(BenchmarkError, match="broke off"):
        StreamStats.of(0, [Stream([event(content="a"), event(error="no")], [1, 2])])
