"""One real server on two ranks, with a model of each newer family."""

import json

import pytest

from tests.models.on_ranks import PROMPTS
from tests.support import hf_models, models, mtp_heads, tiny_gguf
from tests.support.servers import LLAMA_SERVE, serving

ON_RANKS = ["granite", "phi4-mini", "gemma4_text-e2b", "glm4_moe_lite", "mistral3", "phi3.gguf"]


@pytest.fixture(scope="module")
def folders(families, tmp_path_factory):
    """Each model's path, and the folder that transformers computes it from."""
    file = tiny_gguf.write("phi3", models.VARIANTS["phi3"].gguf, tmp_path_factory.mktemp("gguf"))
    found = {name: (families[name], families[name]) for name in ON_RANKS[:-1]}
    kept = tmp_path_factory.mktemp("kept")
    hf_models.write(kept, "AutoModelForCausalLM", "granite", "t5")
    drafting, _ = mtp_heads.write("qwen3_5_text", tmp_path_factory.mktemp("mtp"))
    mtp_heads.edit_tensors(drafting, mtp_heads.make_bigrams)
    found["mtp"] = drafting, drafting
    return found | {"phi3.gguf": (file, file.with_name("dense")), "kept": (kept, kept)}


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    tables = {name: {"model": str(path)} for name, (path, _) in folders.items()}
    tables["kept"] |= {"max_seq_len": 128, "kv_cache_tokens": 64}  # The ranks would refuse these.
    config = tmp_path_factory.mktemp("config") / "team.json"
    config.write_text(json.dumps({"dtype": "float32", "max_seq_len": 64, "models": tables}))
    with serving(LLAMA_SERVE, "--config", config, "--ranks", 2) as server:
        yield server


@pytest.mark.parametrize("name", [*ON_RANKS, "kept"])
def test_the_reply_is_transformers(server, folders, name):
    prompt = PROMPTS[1]  # Phi-4-mini's reply grows past its short context.
    reply = server.complete(model=name, prompt=prompt, n_predict=6)
    assert reply["tokens"] == models.oracle_greedy(folders[name][1], prompt, 6)


def test_an_mtp_head_drafts_by_default(server, folders):
    reply = server.complete(model="mtp", prompt=PROMPTS[1], n_predict=8)
    assert reply["tokens"] == models.oracle_greedy(folders["mtp"][1], PROMPTS[1], 8)
    assert reply["timings"]["draft_n_accepted"] == reply["timings"]["draft_n"] > 0


def test_only_flags_that_the_ranks_refuse_keep_a_model_on_transformers(server):
    def count_ranks(name):
        return server.http.get("/props", params={"model": name}).json()["ranks"]

    assert [count_ranks(name) for name in [*ON_RANKS, "kept"]] == [2] * len(ON_RANKS) + [1]
    assert "kept runs through transformers, unsplit: a context of 128 tokens" in server.log
