"""One real server with a model of each kind, through the clients that people use."""

import base64
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import ollama
import openai
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from llama_serve.weights.locate import locate
from tests.support import gguf_encoders, hf_models
from tests.support.hf_models import FLAN, MINILM, RERANKER, TEXTS, greedy
from tests.support.servers import LLAMA_SERVE, is_alive, serving
from tests.support.waiting import wait_until

LONG = "A sentence that goes on and on. " * 100
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", LONG, ""]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return hf_models.write(folder, "AutoModelForCausalLM", "gpt2", "gpt2", **hf_models.GPT2_IDS)


@pytest.fixture(scope="module")
def qwen3_reranker(tmp_path_factory):
    return gguf_encoders.write_qwen3_reranker(tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(scope="module")
def server(gpt2, qwen3_reranker, tmp_path_factory):
    sources = {"embed": MINILM, "rank": RERANKER, "flan": FLAN, "gpt2": str(gpt2)}
    sources["gguf"] = str(qwen3_reranker[0].path)
    for source in sources.values():
        locate(source)  # A download would show its progress in the log.
    config = tmp_path_factory.mktemp("config") / "team.json"
    models = {name: {"model": source} for name, source in sources.items()}
    config.write_text(json.dumps({"threads": 1, "models": models}))
    with serving(LLAMA_SERVE, "--config", config) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM, device="cpu")


def post(server, route, status=200, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == status, response.text
    return response.json()


def error_of(reply):
    return reply["error"] if isinstance(reply["error"], str) else reply["error"]["message"]


def assert_same(found, expected):
    found, expected = np.array(found), expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
    assert (found * expected).sum(axis=1).min() >= 0.9999


def metric(server, name, model):
    lines = server.http.get("/metrics").text.splitlines()
    (line,) = (x for x in lines if x.startswith(f"llamacpp:{name}{{") and f'"{model}"' in x)
    return float(line.split()[-1])


def test_the_log_has_our_lines_only(server):
    assert server.log.count("runs through transformers, unsplit: cpu, float32") == 5
    assert all(line.startswith("llama-serve: ") for line in server.log.splitlines())


def test_openais_embeddings(server, client, minilm):
    before = metric(server, "prompt_tokens_total", "embed")
    reply = client.embeddings.create(model="text-embedding-3-small", input=TEXTS)
    vectors, ids = [item.embedding for item in reply.data], minilm.tokenizer(TEXTS)["input_ids"]
    assert_same(vectors, minilm.encode(TEXTS))
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    num_counted = metric(server, "prompt_tokens_total", "embed") - before
    assert (
        reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids)) == num_counted
    )

    (plain,) = post(server, "/v1/embeddings", input=TEXTS[0])["data"]
    (packed,) = post(server, "/v1/embeddings", input=ids[0], encoding_format="base64")["data"]
    assert (
        np.frombuffer(base64.b64decode(packed["embedding"]), "<f4").tolist() == plain["embedding"]
    )
    short = client.embeddings.create(model="embed", input=ids[:2], dimensions=32)
    assert_same([item.embedding for item in short.data], minilm.encode(TEXTS[:2])[:, :32])


def test_requests_at_once_each_get_their_own_vectors(server, minilm):
    batches = [[f"{k} and {'word ' * (i * 7 % 40)}{i}" for i in range(6)] for k in range(8)]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda batch: post(server, "/v1/embeddings", input=batch), batches)
        found = [item["embedding"] for reply in replies for item in reply["data"]]
    assert_same(found, minilm.encode([text for batch in batches for text in batch]))


def test_llama_servers_embeddings(server, minilm):
    for route in "/embedding", "/embeddings", "/v1/embeddings":
        reply = post(server, route, content=TEXTS[:2])
        assert [item["index"] for item in reply] == [0, 1]
        assert_same([row for item in reply for row in item["embedding"]], minilm.encode(TEXTS[:2]))
    for norm, size in (1, lambda v: abs(v).sum()), (0, lambda v: abs(v).max() / 32760):
        (item,) = post(server, "/embedding", content=[7592, 2088], embd_normalize=norm)
        assert size(np.array(item["embedding"])) == pytest.approx(1)


def test_ollamas_embeddings(server, minilm):
    client = ollama.Client(server.url, trust_env=False)
    reply = client.embed("embed", ["a fox", LONG])
    assert_same(reply.embeddings, minilm.encode(["a fox", LONG]))
    assert reply.prompt_eval_count == 4 + 256
    assert_same([client.embeddings("embed", "a fox").embedding], minilm.encode(["a fox"]))
    assert len(client.embed("embed", "a fox", dimensions=8).embeddings[0]) == 8
    assert client.embed("embed", "").embeddings == []
    with pytest.raises(ollama.ResponseError) as caught:
        client.embed("embed", LONG, truncate=False)
    assert caught.value.status_code == 400
    assert "the input length exceeds the context length" in caught.value.error


def test_a_long_text_is_cut_and_the_reply_and_the_log_say_so(server, client, minilm):
    texts = [LONG, "word " * 254, "word " * 255]
    reply = client.embeddings.with_raw_response.create(model="embed", input=texts)
    assert_same([item.embedding for item in reply.parse().data], minilm.encode(texts))
    assert reply.headers["X-Truncated-Inputs"] == "2"
    for text, count in (LONG, "1"), ("short", None):
        body = {"content": text, "input": text, "prompt": text, "query": "a", "documents": [text]}
        for route in "/embedding", "/api/embed", "/api/embeddings", "/rerank":
            assert server.http.post(route, json=body).headers.get("X-Truncated-Inputs") == count
    wait_until(lambda: "llama-serve: rank reads at most 512 tokens" in server.log, 20)
    assert server.log.count("llama-serve: embed reads at most 256 tokens") == 1

    error = post(server, "/v1/embeddings", 400, input=["a", LONG], truncate=False)["error"]
    assert (error["n_ctx"], error["n_prompt_tokens"]) == (256, len(minilm.tokenizer.encode(LONG)))
    assert "input[1]" in error["message"]


def test_truncate_prompt_tokens_shortens_the_input(server, minilm):
    reply = post(server, "/v1/embeddings", input="one two three four", truncate_prompt_tokens=4)
    assert reply["usage"]["prompt_tokens"] == 4
    assert_same([reply["data"][0]["embedding"]], minilm.encode(["one two"]))
    whole = post(server, "/rerank", query="a", documents=["one two"])
    cut = post(server, "/rerank", query="a", documents=["one two three"], truncate_prompt_tokens=6)
    assert (cut["results"], cut["usage"]["total_tokens"]) == (whole["results"], 6)


def test_langchains_request_to_ollama_has_null_options_and_the_whole_corpus(server, minilm):
    texts, options = [""] * 2048 + ["a fox"], dict.fromkeys(("mirostat", "num_ctx", "stop"))
    reply = post(server, "/api/embed", model="embed", input=texts, options=options)
    assert_same(reply["embeddings"][2047:], minilm.encode(texts[2047:]))


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/embeddings", {}, '"input" or "content"'),
        ("/v1/embeddings", {"input": []}, "from 1 to 21845"),
        ("/api/embed", {"input": [""] * 21_846}, "from 1 to 21845"),
        ("/rerank", {"query": "a", "documents": [""] * 2049}, "<= 2048"),
        ("/v1/embeddings", {"input": [[]]}, "input[0]: it is empty"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "other"}, "prompt_name"),
        ("/embedding", {"content": [5, 30_522]}, "this model's own"),
        ("/embedding", {"content": [5, "a"]}, "in a list"),
        ("/embedding", {"content": [5] * 257, "truncate": True}, "maximum context length"),
        ("/rerank", {"query": "a"}, '"documents" or "texts"'),
        ("/rerank", {"query": "a", "documents": [1]}, "documents[0]"),
        ("/rerank", {"query": "a", "documents": [LONG], "truncate": False}, "is 512 tokens"),
        ("/v1/completions", {"model": "flan", "prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ],
)
def test_bad_requests(server, route, body, message):
    assert message in error_of(post(server, route, 400, **body))


@torch.inference_mode()
def test_rerank_scores_are_transformers_logits(server):
    folder = locate(RERANKER).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([QUERY] * 4, DOCUMENTS, padding=True, truncation=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = model(**inputs).logits[:, 0]
    order = logits.argsort(descending=True).tolist()
    scores = [pytest.approx(logit, abs=1e-3) for logit in logits.tolist()]
    expected = [{"index": i, "relevance_score": scores[i]} for i in order]
    for route in "/rerank", "/v1/rerank", "/reranking", "/v1/reranking":
        reply = post(server, route, query=QUERY, documents=DOCUMENTS)
        assert reply["results"] == reply["data"] == expected
        assert reply["usage"]["total_tokens"] == inputs["attention_mask"].sum()

    documents = [{"text": text} for text in DOCUMENTS[:2]]
    best = post(server, "/rerank", query=QUERY, documents=documents, top_n=1, return_documents=True)
    assert best["results"] == [expected[0] | {"document": documents[1]}]
    tei = post(server, "/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=False, return_text=True)
    chances = [pytest.approx(chance, rel=1e-3) for chance in logits.sigmoid().tolist()]
    assert tei == [{"index": i, "score": chances[i], "text": DOCUMENTS[i]} for i in order]


def test_a_reranker_in_gguf_gives_the_chance_of_yes(server, qwen3_reranker):
    original, judge = qwen3_reranker
    original.path.unlink()
    odds = judge(gguf_encoders.TEMPLATE.format(query="a fox", document=TEXTS[0]))
    for options, expected in ({}, odds.sigmoid()), ({"raw_scores": True}, odds):
        reply = post(server, "/rerank", model="gguf", query="a fox", documents=TEXTS[:1], **options)
        assert reply["results"][0]["relevance_score"] == pytest.approx(float(expected), abs=1e-4)
    assert post(server, "/api/show", model="gguf")["details"]["format"] == "gguf"


def test_flan_t5_on_the_text_routes(server, client):
    folder = locate(FLAN).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    prompt = "Translate English to German:  The house is\nwonderful. "
    ids = tokenizer.encode(prompt)
    tokens = greedy(model, ids, 40)
    text, asked = tokenizer.decode(tokens, skip_special_tokens=True), {"model": "flan"}
    assert len(text.split()) > 2

    reply = server.complete(prompt=prompt, **asked)
    assert (reply["content"], reply["tokens"], reply["stop_type"]) == (text, tokens, "eos")
    assert server.complete(prompt=ids, **asked)["content"] == text
    messages = [{"role": "user", "content": prompt}]
    chat = client.chat.completions.create(messages=messages, temperature=0, **asked)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (text, len(ids))
    stop = text.split()[2]
    chunks = client.completions.create(
        prompt=prompt, temperature=0, stream=True, stop=stop, **asked
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]
    generate = ollama.Client(server.url, trust_env=False).generate
    assert generate("flan", prompt, options={"temperature": 0}).response == text
    # The reply does not share the prompt's 512 tokens.
    reply = server.complete(prompt=[8] * 510, n_predict=4, ignore_eos=True, **asked)
    assert reply["tokens_predicted"] == 4


def test_gpt2_on_the_text_routes(server, client, gpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    tokens = greedy(model, tokenizer.encode(TEXTS[2]), 8)
    asked = {"model": "gpt2", "temperature": 0, "max_tokens": 8}
    chunks = client.completions.create(prompt=TEXTS[2], stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == tokenizer.decode(tokens)

    messages = [{"role": "user", "content": "Hi"}]
    rendered = post(server, "/apply-template", model="gpt2", messages=messages)["prompt"]
    assert rendered == "User: Hi\n\nAssistant:"
    grammar = {"grammar": 'root ::= "yes" | "no"'}
    chat = client.chat.completions.create(messages=messages, extra_body=grammar, **asked)
    assert chat.choices[0].message.content in ("yes", "no")


def test_work_ends_when_its_client_leaves_and_then_nothing_runs(server):
    with server.stream(model="flan", prompt="a", ignore_eos=True, stream=True, n=16) as events:
        next(events)
        assert metric(server, "requests_processing", "flan") > 0
    before = metric(server, "prompt_tokens_total", "embed")
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/embedding", json={"content": [[5] * 256] * 2048}, timeout=0.5)
    wait_until(lambda: is_idle(server), 20)
    assert metric(server, "prompt_tokens_total", "embed") - before < 256 * 2048
    assert metric(server, "tokens_predicted_total", "flan") < 16 * 512


def is_idle(server):
    sides = server.api_server.children()
    before = [sum(side.cpu_times()[:2]) for side in sides]
    time.sleep(0.5)
    return before == [sum(side.cpu_times()[:2]) for side in sides]


def test_one_death_harms_no_other_model_and_the_next_request_starts_it_again(server):
    def vector():
        return post(server, "/v1/embeddings", model="embed", input=QUERY)["data"]

    before, body = vector(), {"query": QUERY, "documents": [LONG] * 20}
    embed, *others = sorted(server.api_server.children(), key=lambda side: side.create_time())
    assert sum("llama_serve.hf_worker" in other.cmdline() for other in others) == 4
    with ThreadPoolExecutor(2) as pool:
        ranked = pool.submit(post, server, "/rerank", model="rank", **body)
        doomed = pool.submit(post, server, "/v1/embeddings", 503, model="embed", input=[LONG] * 900)
        wait_until(lambda: metric(server, "requests_processing", "embed"), 30)
        embed.send_signal(signal.SIGKILL)
        cause = "the process that runs embed was killed by SIGKILL; was memory short?"
        assert error_of(doomed.result()) == cause
        assert len(ranked.result()["results"]) == 20
    assert vector() == before
    assert all(map(is_alive, others))
    assert server.errors() == [f"{cause}; the next request for embed starts it again"]


def test_an_unload_ends_the_workers_process(server):
    """The last test, as it takes a model away."""
    before = server.api_server.children()
    post(server, "/models/unload", model="flan", wait=True)
    assert sum(not is_alive(process) for process in before) == 1
    assert "unloaded" in error_of(post(server, "/completion", 503, model="flan", prompt="Hi"))
