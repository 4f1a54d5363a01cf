"""Models on different subsets of three real ranks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.test_run_time import ADMIN, HYBRID, PROMPT, answer, churn_beside_a_stream
from tests.support import models, mtp_heads
from tests.support.servers import ENDLESS, LLAMA_SERVE, serving


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return mtp_heads.write("glm4_moe", tmp_path_factory.mktemp("headed"))[0]


@pytest.fixture(scope="module")
def server(families, tiny, headed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("subsets")
    later = {"tensor_split": "0,1,1", "load": "on_demand"}
    tables = {
        "main": {"model": str(tiny), "tensor_split": "1,1,0"},
        "code": {"model": str(families["qwen3"]), "tensor_split": "0,0,1"},
        HYBRID: {"model": str(families[HYBRID]), **later},
        "huge": {"model": str(tiny), "kv_cache_tokens": 2**31 - 1, **later},
        "drafted": later | {"model": str(tiny), "draft_model": str(tiny), "tensor_split": "0,1,2"},
        "headed": later | {"model": str(headed), "tensor_split": "1,0,2"},
    }
    top = {"admin_key": "boss", "dtype": "float32", "collective_timeout": 5, "max_restarts": 1}
    (folder / "team.json").write_text(json.dumps(top | {"models": tables}))
    with serving(LLAMA_SERVE, "--config", folder / "team.json", "--ranks", 3) as server:
        server.http.headers.update(ADMIN)
        yield server


def test_models_on_disjoint_ranks_serve_together(server, families, tiny):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda name: answer(server, name), ["main", "code"] * 2))
    expected = [models.oracle_greedy(folder, PROMPT, 12) for folder in (tiny, families["qwen3"])]
    assert replies == expected * 2


@pytest.mark.parametrize(
    ("name", "ranks", "logged"), [("main", [0, 1], "2 ranks (0, 1)"), ("code", [2], "1 rank (2)")]
)
def test_only_a_models_ranks_are_shown(server, name, ranks, logged):
    props = server.http.get("/props", params={"model": name}).json()
    assert (props["ranks"], props["rank_ids"]) == (len(ranks), ranks)
    shown = {each["name"]: each for each in server.http.get("/page/status").json()["models"]}
    assert [each["rank"] for each in shown[name]["local"]["slices"]] == ranks
    assert f"{logged}, cpu back end" in server.log
    assert server.log.count(f"for the weights of {name} ") == len(ranks)


@pytest.mark.parametrize("name", ["drafted", "headed"])
def test_a_model_drafts_on_a_subset_with_unequal_shares(server, tiny, headed, name):
    # A model's first draft depends on no measured time, and no n-gram could give this one.
    first = server.complete(model=name, prompt=[1, 9, 8], n_predict=3, logit_bias=[[5, 99]])
    assert first["timings"]["draft_n_accepted"] == 1
    folder = headed if name == "headed" else tiny
    assert answer(server, name) == models.oracle_greedy(folder, PROMPT, 12)


def test_a_failure_on_its_ranks_ends_only_the_load(server):
    response = server.http.post("/completion", json={"model": "huge", "prompt": PROMPT})
    assert (response.status_code, "rank 1 needs" in response.text) == (503, True)
    assert len(answer(server, "code")) == 12


def test_a_model_without_rank_0_comes_and_goes_beside_a_stream(server, families):
    churn_beside_a_stream(server, families, HYBRID)


def test_a_dead_rank_outside_a_model_and_a_frozen_one_inside_end_the_server(server):
    with server.stream(**ENDLESS, model="code") as events:
        next(events)
        server.ranks[1].kill()
        assert list(events)[-1]["error"]["code"] == 503
    server.wait_restarted().http.timeout = 5 + 5
    with server.stream(**ENDLESS, model="code") as events:
        next(events)
        server.ranks[2].suspend()
        assert list(events)[-1]["error"]["code"] == 503
    server.ranks[2].resume()
    assert server.wait_gone() == 1
    *_, death, silence = server.errors()
    assert death.startswith("rank 1 was killed")
    assert silence.startswith("rank 2 has died or is not answering")
    assert "Traceback" not in server.log
