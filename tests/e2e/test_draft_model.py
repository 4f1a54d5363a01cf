"""Draft models in a real server on two ranks, where models load and unload."""

import json

import pytest

from tests.support import models
from tests.support.servers import LLAMA_SERVE, serving

PROMPT = [1, *range(300, 330)]


@pytest.fixture(scope="module")
def server(tiny, smollm, tmp_path_factory):
    tables = {
        "drafted": {"draft_model": str(tiny)},
        "later": {"draft_model": str(tiny), "load": "on_demand"},
        "refused": {"draft_model": str(smollm), "load": "on_demand"},
        "dropped": {"model_draft": "missing.gguf"},
    }
    config = tmp_path_factory.mktemp("config") / "config.json"
    config.write_text(
        json.dumps({"models": {n: t | {"model": str(tiny)} for n, t in tables.items()}})
    )
    with serving(LLAMA_SERVE, "--config", config, "--ranks", 2, "--dtype", "float32") as server:
        yield server


@pytest.mark.parametrize("name", ["drafted", "later", "later"])
def test_a_drafted_reply_is_that_of_transformers(server, tiny, name):
    # A model's first draft depends on no measured time, and no n-gram could give this one.
    first = server.complete(model=name, prompt=PROMPT[:9], n_predict=3, logit_bias=[[5, 99]])
    assert first["timings"]["draft_n_accepted"] == 1
    reply = server.complete(model=name, prompt=PROMPT, n_predict=24, ignore_eos=True)
    assert reply["tokens"] == models.oracle_greedy(tiny, tuple(PROMPT), 24)
    if name == "later":
        assert server.http.post("/models/unload", json={"model": name}).status_code == 200


def test_another_vocabulary_fails_only_its_own_load(server):
    response = server.http.post("/completion", json={"model": "refused", "prompt": PROMPT})
    assert "another vocabulary" in response.text + server.log
    assert response.status_code >= 400
    assert server.complete(model="dropped", prompt=PROMPT, n_predict=2)["tokens"]


def test_an_unusable_md_is_dropped(server):
    assert "ignoring the draft model missing.gguf: missing.gguf is missing" in server.log
    assert server.complete(model="dropped", prompt=PROMPT, n_predict=2)["tokens"]
