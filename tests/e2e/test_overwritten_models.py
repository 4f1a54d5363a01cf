"""Every model's files are overwritten, and then truncated, under a running server."""

import json
import os
import shutil
from pathlib import Path

from tests.support import hf_models, tiny_gguf
from tests.support.servers import LLAMA_SERVE, serving


def test_no_answer_changes(tiny, tmp_path):
    root = tmp_path / "models"
    shutil.copytree(tiny, root / "safetensors")
    gguf = tiny_gguf.write_tiny("qwen2", root / "gguf")
    hf_models.write(root / "gpt2", "AutoModelForCausalLM", "gpt2", "gpt2", **hf_models.GPT2_IDS)
    hf_models.write(root / "bert", "AutoModel", "bert", "bert")
    generators = {
        "safetensors": {"model": str(root / "safetensors"), "backend": "reference"},
        "gguf": {"model": str(gguf), "backend": "cpu"},
        "gpt2": {"model": str(root / "gpt2")},
    }
    config = tmp_path / "team.json"
    config.write_text(json.dumps({"models": generators | {"bert": {"model": str(root / "bert")}}}))

    with serving(LLAMA_SERVE, "--config", config, "--ranks", 2, "--threads", 1) as server:

        def answers():
            fields = {"prompt": "Hi", "n_predict": 4, "n_probs": 2, "cache_prompt": False}
            replies = [server.complete(model=name, **fields) for name in generators]
            vectors = server.http.post("/v1/embeddings", json={"input": "Hi"}).json()["data"]
            return [reply["completion_probabilities"] for reply in replies], vectors

        before, files = answers(), list(filter(Path.is_file, root.rglob("*")))
        for path in files:
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        assert answers() == before
        for path in files:
            os.truncate(path, 0)
        assert answers() == before
        # A model's first grammar makes a rank and a checker process ask for the vocabulary.
        for name in generators:
            reply = server.complete(model=name, prompt="Hi", grammar='root ::= "a"', n_predict=4)
            assert reply["content"] == "a"
