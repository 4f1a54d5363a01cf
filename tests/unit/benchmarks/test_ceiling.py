"""The ceiling benchmark's accounting, on a clock that the test holds."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import BenchmarkError, ceiling_server
from benchmarks.ceiling import Stream, StreamStats
from llama_serve.backends.base import DRAW


def test_the_stand_in_runs_steps_in_turn_and_banks_no_idle_time(monkeypatch):
    clock = SimpleNamespace(now_s=1.0)
    clock.perf_counter = lambda: clock.now_s
    clock.sleep = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    monkeypatch.setattr(ceiling_server, "time", clock)
    device = ceiling_server.StandIn(vocab_size=32)
    layers = device.capture(None, max_tokens=1)

    def submit(token, delay_s=0):
        layers()
        clock.sleep(delay_s)
        return device.download(torch.tensor([token]))

    first = submit(7)
    clock.sleep(0.003)
    second = submit(8)  # queued behind the first
    assert not first.is_done()
    assert (first.wait().tolist(), clock.now_s) == ([7], pytest.approx(1.008))
    assert (first.is_done(), second.is_done()) == (True, False)
    clock.sleep(0.1)
    assert (second.wait().tolist(), clock.now_s) == ([8], pytest.approx(1.108))
    assert second.done_at == pytest.approx(1.016)
    submit(9, delay_s=0.006).wait()  # The layers hide the delay,
    assert clock.now_s == pytest.approx(1.116)
    submit(9, delay_s=0.01).wait()  # unless it outlasts them.
    assert clock.now_s == pytest.approx(1.127)


def test_the_stand_in_draws_every_allowed_token_alike_and_forgets_the_mask():
    device, draws = ceiling_server.StandIn(vocab_size=96), np.zeros(3, DRAW)
    logits = device.linear(torch.empty(3, 0), None)
    masks = torch.tensor([[0b101, 0, 1 - 2**31], [0, 0, 0]], dtype=torch.int32)
    for key, token in enumerate([0, 2, 64, 95] * 2):
        draws["key"] = key
        device.mask_logits(logits, torch.tensor([1, 2]), masks)
        assert device.sample(logits, draws, None).tolist() == [17 + key, token, -1]
    assert device.sample(logits, draws, None).tolist() == [24] * 3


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
