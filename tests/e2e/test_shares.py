"""A server with unequal shares, beside what `llama-serve plan` says of the same flags."""

import re

import pytest

from llama_serve import plan
from tests.support import models
from tests.support.servers import LLAMA_SERVE, serving


def test_a_start_holds_what_the_plan_says_and_gives_transformers_tokens(families, capsys):
    hybrid = families["qwen3_5_text"]
    flags = ["--model", str(hybrid), "--ranks", "3", "-ts", "1/0/3", "-c", "8192"]
    assert plan.main(flags) == 0
    printed = capsys.readouterr().out
    with serving(LLAMA_SERVE, *flags) as server:
        assert printed.strip().splitlines()[-1].strip() in server.log  # the limits
        (model,) = server.http.get("/page/status").json()["models"]
        reply = server.complete(prompt=[5, 6, 7], n_predict=6, ignore_eos=True)
    assert reply["tokens"] == models.oracle_greedy(hybrid, [5, 6, 7], 6)
    # A start reports its weights and caches: a row's total, less its working memory.
    rows = re.findall(r"(?m)^ +(\d) .* ([\d.]+) MiB +([\d.]+) MiB$", printed)
    totals = {rank: float(total) - float(working) for rank, working, total in rows}
    slices = model["local"]["slices"]
    assert [each["rank"] for each in slices] == [*map(int, totals)] == [0, 2]
    assert 2 * slices[0]["weight_bytes"] < slices[1]["weight_bytes"]
    for each in slices:
        held = (each["weight_bytes"] + each["kv_bytes"]) / 2**20
        assert totals[str(each["rank"])] == pytest.approx(held, rel=0.01)
