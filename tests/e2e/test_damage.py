"""A server whose checkpoint holds a NaN, and which has found its kernels half written."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from llama_serve.backends.cpu.build import build
from tests.support import models
from tests.support.damage import POISON, with_nan_embedding
from tests.support.servers import LLAMA_SERVE, serving

BACKENDS = ["reference", "cpu"]  # tests/unit/engine/test_nan.py has cuda too.
# It takes the library from the real cache, since compiling takes longer than all these tests.
COMPILER = """#!/bin/sh
case "$*" in
*-shared*) for output; do :; done; cp '{library}' "$output" ;;
*) exec {compiler} "$@" ;;
esac
"""


@pytest.fixture(scope="module")
def damaged(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("damaged")
    with_nan_embedding(tiny, root / "model")
    tables = (f"[models.{name}]\nmodel = 'model'\nbackend = '{name}'\n" for name in BACKENDS)
    (root / "team.toml").write_text("".join(tables))

    script = COMPILER.format(library=build(torch.float32), compiler=os.getenv("CXX") or "c++")
    (root / "c++").write_text(script)
    (root / "c++").chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(root / "c++"))
        patch.setenv("XDG_CACHE_HOME", str(root))
        library, env = build(torch.float32), dict(os.environ)
    os.truncate(library, library.stat().st_size // 2)

    with serving(LLAMA_SERVE, "--config", root / "team.toml", "--ranks", 2, env=env) as server:
        yield server
        server.signal_all(signal.SIGKILL)
        server.wait_gone()  # which leaves no file behind either


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_one_rank_builds_the_kernels_again(damaged):
    assert damaged.log.count("compiling the CPU kernels") == 1
    assert damaged.http.get("/props?model=cpu").json()["backend"] == "cpu"


@pytest.mark.parametrize("model", BACKENDS)
def test_nan_logits_fail_their_request_and_harm_no_other(damaged, tiny, model):
    def post(prompt, route="/completion", **fields):
        body = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 4} | fields
        return damaged.http.post(route, json=body | {"return_tokens": True, "ignore_eos": True})

    stem = [*range(5, 37)]  # two pages, which the others would share
    prompts = [[*stem, POISON], *([*stem, token] for token in (7, 8, 9))]
    with ThreadPoolExecutor() as pool:
        failed, *others = pool.map(post, prompts)
    assert failed.status_code == 500
    assert "not finite" in failed.json()["error"]["message"]
    for prompt, reply in zip(prompts[1:], others, strict=True):
        assert reply.json()["tokens"] == models.oracle_greedy(tiny, prompt, 4)

    stem = [*range(105, 137)]
    scored = {"route": "/v1/completions", "echo": True, "logprobs": 2}
    assert post([*stem, POISON], **scored, max_tokens=0).status_code == 500
    for fields in (scored, {"n_probs": 2, "temperature": 1}):
        lines = post([*stem, POISON], **fields, stream=True).text.split("\n\n")
        *_, last = [strict(line.removeprefix("data: ")) for line in lines if line]
        assert "not finite" in last["error"]["message"]
    replies = [post([*stem, 7]).json() for _ in range(2)]
    assert [reply["timings"]["cache_n"] for reply in replies] == [0, 32]
    assert replies[0]["tokens"] == replies[1]["tokens"] == models.oracle_greedy(tiny, [*stem, 7], 4)
