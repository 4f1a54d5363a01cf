"""A team's whole server from one file: two decoders, two encoders, an upstream and keys."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests.http.accounts.team import run
from tests.support import hf_models, models
from tests.support import scripted_server as scripted
from tests.support.servers import LLAMA_SERVE, serving
from tests.support.waiting import wait_until

TEAM = """\ufeffdatabase = "sqlite:///team.db"
dtype = "float32"
temperature = 0
max_seq_len = 128
shutdown_timeout = 600
[models.chat]
model = "chat"
aliases = ["gpt-4o", "claude-*"]
[models.code]
model = "code"
role = "infill"
[models.embed]
model = "embed"
[models.rank]
model = "rank"
[models.old]
model = "gone"
enabled = false
[models.big]
upstreams = ["{upstream}"]
"""
NAMES = ["chat", "code", "embed", "rank", "big"]
RERANKER = "AutoModelForSequenceClassification"
PROMPT = [5, 60, 7, 80]


@pytest.fixture
def upstream():
    server = scripted.Server()
    server.script = [*scripted.smollm_tokenizer().encode("From afar").ids, scripted.END]
    try:
        yield server.start()
    finally:
        server.stop()


def stop_while_busy(server, upstream):
    """A request for each sort of model is held up until every process has had its SIGTERM."""

    def count_jobs():
        gauges = server.http.get("/v1/metrics").json()["models"].values()
        return sum(each.get("running", 0) + each.get("queued", 0) for each in gauges)

    script, upstream.script = upstream.script, None
    upstream.next_job()  # an earlier request's
    held = [server.ranks[1], *server.api_server.children()]
    for process in held:
        process.suspend()
    with ThreadPoolExecutor() as pool:
        stream = {"prompt": PROMPT, "n_predict": 8, "stream": True}
        local, remote, side = (
            pool.submit(server.http.post, "/completion", json=stream | {"model": "chat"}),
            pool.submit(server.http.post, "/completion", json=stream | {"model": "big"}),
            pool.submit(server.http.post, "/v1/embeddings", json={"input": "A fox"}),
        )
        upstream.emit(job := upstream.next_job(), script[:1])
        wait_until(lambda: count_jobs() == 2, 20)
        server.signal_all(signal.SIGTERM)
        wait_until(lambda: server.health() == 503, 10)
        assert server.http.post("/completion", json=stream).status_code == 503
        for process in held:
            process.resume()
        local.result(), side.result()
        upstream.emit(job, script[1:], "stop")
    assert (server.wait_gone(), server.errors()) == (0, [])
    return local.result(), remote.result(), side.result()


def test_one_endpoint_serves_every_model_and_lets_each_finish(families, upstream, tmp_path):
    chat, code, config = families["llama2"], families["qwen3"], tmp_path / "team.toml"
    (tmp_path / "chat").symlink_to(chat)
    (tmp_path / "code").symlink_to(code)
    embed = hf_models.write(tmp_path / "embed", "AutoModel", "bert", "bert")
    hf_models.write(tmp_path / "rank", RERANKER, "bert", "bert", num_labels=1)
    config.write_text(TEAM.format(upstream=upstream.url), newline="\r\n")
    add_key = [*LLAMA_SERVE, "keys", "add", "ann", "--database", f"sqlite:///{tmp_path}/team.db"]
    key = subprocess.check_output(add_key, text=True).strip()

    with serving(LLAMA_SERVE, "--config", config, "--ranks", 2) as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["Authorization"] = f"Bearer {key}"
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)
        assert [model.id for model in client.models.list()] == NAMES
        tags = server.http.get("/api/tags").json()["models"]
        assert [entry["size"] > 0 for entry in tags] == [name != "big" for name in NAMES]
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
        oracle = SentenceTransformer(str(embed))
        assert np.dot(item.embedding, oracle.encode("A fox", normalize_embeddings=True)) > 0.9999

        def post(route, **body):
            return server.http.post(route, json=body).json()

        ids = oracle.tokenizer("A fox")["input_ids"]
        assert post("/tokenize", model="embed", content="A fox", add_special=True)["tokens"] == ids
        assert post("/tokenize", model="embed", content="A fox", with_pieces=True)["tokens"] == [
            {"id": id_, "piece": oracle.tokenizer.decode(id_)} for id_ in ids[1:-1]
        ]
        text = post("/detokenize", model="embed", tokens=ids)["content"]
        assert text == oracle.tokenizer.decode(ids)
        assert post("/tokenize", model="embed", content=[5])["error"]["code"] == 400

        assert post("/embedding", content="A fox")[0]["embedding"]
        assert post("/api/embed", input="A fox")["prompt_eval_count"] == len(ids)
        assert post("/api/embeddings", prompt="A fox")["embedding"]
        ranked = post("/rerank", query="A fox", documents=["A dog", "A den"])["usage"]

        reply = client.chat.completions.create(model="big", messages=scripted.MESSAGES)
        assert reply.choices[0].message.content == "From afar"
        with pytest.raises(openai.NotFoundError, match="chat, big, code"):
            client.chat.completions.create(model="old", messages=scripted.MESSAGES)
        with pytest.raises(openai.BadRequestError, match="embedding"):
            client.chat.completions.create(model="embed", messages=scripted.MESSAGES)

        run("keys", "set", "ann", "--quota", 1, "--config", config)
        assert post("/v1/embeddings", input="A fox")["error"]["code"] == 402
        assert post("/rerank", query="A fox", documents=["A dog"])["error"]["code"] == 402

        bob = run("keys", "add", "bob", "--config", config).strip()
        server.http.headers["Authorization"] = f"Bearer {bob}"
        local, remote, side = stop_while_busy(server, upstream)
        assert [t for each in scripted.events(local.content) for t in each["tokens"]] == expected[0]
        assert scripted.text_of(remote) == "From afar"
        assert np.dot(side.json()["data"][0]["embedding"], item.embedding) > 0.9999

    usage = json.loads(run("usage", "bob", "--json", "--config", config))
    assert {row["model"]: row["total_tokens"] for row in usage} == {
        "chat": len(PROMPT) + len(expected[0]),
        "embed": len(ids),
        "big": len(PROMPT) + reply.usage.completion_tokens,
    }
    usage = json.loads(run("usage", "ann", "--json", "--config", config))
    assert {row["model"]: row["total_tokens"] for row in usage} == {
        "chat": 2 * (len(PROMPT) + len(expected[0])),
        "code": 2 * (len(PROMPT) + len(expected[1])),
        "embed": 4 * len(ids),
        "rank": ranked["total_tokens"],
        "big": reply.usage.total_tokens,
    }
