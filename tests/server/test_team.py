"""A team's whole server from one file: two decoders, an embedding model, an upstream and keys."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests import models
from tests.api import harness as scripted
from tests.server.harness import LLAMA_SERVE, serving
from tests.side import tiny

TEAM = """\ufeffdatabase = "sqlite:///team.db"
dtype = "float32"
temperature = 0
max_seq_len = 128
[models.chat]
model = "chat"
aliases = ["gpt-4o", "claude-*"]
[models.code]
model = "code"
role = "infill"
[models.embed]
model = "embed"
[models.old]
model = "gone"
enabled = false
[models.big]
upstreams = ["{upstream}"]
"""
PROMPT = [5, 60, 7, 80]


@pytest.fixture
def upstream():
    server = scripted.Server()
    server.script = [*scripted.smollm_tokenizer().encode("From afar").ids, scripted.END]
    try:
        yield server.start()
    finally:
        server.stop()


def test_one_endpoint_serves_every_model(families, upstream, tmp_path):
    chat, code, config = families["llama2"], families["qwen3"], tmp_path / "team.toml"
    (tmp_path / "chat").symlink_to(chat)
    (tmp_path / "code").symlink_to(code)
    embed = tiny.write(tmp_path / "embed", "AutoModel", "bert", "bert")
    config.write_text(TEAM.format(upstream=upstream.url), newline="\r\n")
    add_key = [*LLAMA_SERVE, "keys", "add", "ann", "--database", f"sqlite:///{tmp_path}/team.db"]
    key = subprocess.check_output(add_key, text=True).strip()

    with serving(LLAMA_SERVE, "--config", config, "--ranks", 2) as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["Authorization"] = f"Bearer {key}"
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)
        assert [model.id for model in client.models.list()] == ["chat", "code", "embed", "big"]
        tags = server.http.get("/api/tags").json()["models"]
        assert [entry["size"] > 0 for entry in tags] == [True, True, True, False]
        shown = server.http.post("/api/show", json={"name": "embed"}).json()
        assert shown["capabilities"] == ["embedding"]
        assert server.http.get("/props?model=embed").json()["model_alias"] == "embed"

        def tokens(name):
            return server.complete(model=name, prompt=PROMPT, n_predict=8)["tokens"]

        expected = [models.oracle_greedy(folder, PROMPT, 8) for folder in (chat, code)]
        assert expected[0] != expected[1]
        with ThreadPoolExecutor() as pool:
            assert [*pool.map(tokens, ["claude-4", "fim", "gpt-4o", "code"])] == 2 * expected

        (item,) = client.embeddings.create(model="text-embedding-3-small", input="A fox").data
        vector = SentenceTransformer(str(embed)).encode("A fox", normalize_embeddings=True)
        assert np.dot(item.embedding, vector) > 0.9999

        reply = client.chat.completions.create(model="big", messages=scripted.MESSAGES)
        assert reply.choices[0].message.content == "From afar"
        with pytest.raises(openai.NotFoundError, match="chat, big, code"):
            client.chat.completions.create(model="old", messages=scripted.MESSAGES)
        with pytest.raises(openai.BadRequestError, match="embedding"):
            client.chat.completions.create(model="embed", messages=scripted.MESSAGES)

        server.process.terminate()
        assert (server.wait_gone(), server.errors()) == (0, [])
