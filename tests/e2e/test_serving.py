"""A real model on two ranks, as its users meet it."""

import json
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from llama_serve.host import usable_cores
from tests.support import models
from tests.support.servers import (
    ENDLESS,
    LLAMA_SERVE,
    Server,
    free_port,
    listening,
    serving,
    torchrun,
)
from tests.support.waiting import wait_until
from tests.unit.weights.fairscale_llama import PROMPT

QUESTION = "What is the capital of France?"


def test_continue_and_the_openai_client_stream_transformers_answer(server, smollm):
    with server.stream(prompt=f"[INST] {QUESTION} [/INST]", stream=True, temperature=0) as events:
        *pieces, final = events
    text = "".join(piece["content"] for piece in pieces)
    assert "Paris" in text
    assert (final["prompt_format"], final["stop_type"]) == ("llama2", "eos")
    prompt = server.http.post("/tokenize", json={"content": final["prompt"]}).json()["tokens"]
    tokens = [token for piece in pieces for token in piece["tokens"]]
    assert tokens == models.oracle_greedy(smollm, prompt, len(tokens))

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    *chunks, last = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": QUESTION}],
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), len(tokens))
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_it_says_503_until_ready_and_then_what_it_runs_on(server):
    assert 503 in server.statuses
    assert set(server.statuses[:-1]) <= {None, 503}
    props = server.http.get("/props").json()
    assert (props["backend"], props["ranks"], props["dtype"]) == ("cpu", 2, "float32")
    assert server.log.index("rank 1 needs 256.") < server.log.index("serving")


def test_only_the_facade_listens_on_the_port(server):
    holders = [each for each in server.family if ("127.0.0.1", server.port) in listening(each)]
    assert holders == [server.api_server]


def test_torchs_own_ports_are_on_loopback(server):
    assert all(map(listening, [server.process, *server.ranks]))  # the store, and gloo
    assert {each.ip for each in listening(server.process, *server.family)} == {"127.0.0.1"}


def test_each_rank_takes_its_half_of_the_weights_and_of_the_cores(smollm, tiny):
    """On servers of its own, since the shared one holds other tests' KV. They run side by side."""
    flags, half = ["--ranks", 2, "--dtype", "float32"], max(usable_cores() // 2, 1)
    with (
        serving(LLAMA_SERVE, "--model", tiny, *flags, "--threads", half + 1) as weightless,
        serving(LLAMA_SERVE, "--model", smollm, *flags) as real,
    ):
        for server in (weightless, real):
            assert (
                server.complete(prompt=[5], n_predict=2, ignore_eos=True)["tokens_predicted"] == 2
            )
        fp32_bytes = 2 * (smollm / "model.safetensors").stat().st_size
        for rank, baseline in zip(real.ranks, weightless.ranks, strict=True):
            assert 0.45 < (rank.memory_info().rss - baseline.memory_info().rss) / fp32_bytes < 0.6
        assert weightless.ranks[1].num_threads() == real.ranks[1].num_threads() + 1


def test_a_seed_gives_the_same_text_alone_and_in_traffic(server):
    def reply(seed):
        return server.complete(prompt="Once upon", n_predict=12, temperature=1.5, seed=seed)

    alone = reply(5)["content"]
    with ThreadPoolExecutor(6) as pool:
        texts = [result["content"] for result in pool.map(reply, [-1, -1, 5, -1, -1, 6])]
    assert [text == alone for text in texts] == [False, False, True, False, False, False]


def test_the_prefix_cache_changes_no_answer(server):
    def ask(prompt, **fields):
        reply = server.complete(prompt=prompt, n_predict=3, **fields)
        return reply["tokens"], reply["timings"]["cache_n"]

    a, b = [*range(1000, 1048)], [*range(2000, 2048)]
    warm = [ask(a), ask(a), ask(a[:32])]
    with server.stream(**ENDLESS | {"prompt": b}) as events:
        next(events)
    warm.append(ask(b))
    cold = {tuple(prompt): ask(prompt, cache_prompt=False)[0] for prompt in (a, a[:32], b)}
    expected = [(a, 0), (a, 32), (a[:32], 16), (b, 32)]
    assert warm == [(cold[tuple(prompt)], num_cached) for prompt, num_cached in expected]


@pytest.mark.parametrize(
    "fields", [{"prompt": [49_152]}, {"prompt": [1], "logit_bias": {"49152": 1}}, {"prompt": []}]
)
def test_a_bad_request_harms_no_other(server, fields):
    with server.stream(**ENDLESS, n_predict=6) as events:
        assert server.http.post("/completion", json=fields).status_code == 400
        assert list(events)[-1]["tokens_predicted"] == 6


@pytest.mark.parametrize("stream", [False, True])
def test_dropped_clients_free_every_rank(server, stream):
    """Three decode, one is in a prompt that would take many seconds, and one is queued."""
    clients = []
    for prompt in ([7], [8], [9], [10] * 8000, [11]):
        body = json.dumps(ENDLESS | {"prompt": prompt, "stream": stream}).encode()
        clients.append(socket.create_connection(("127.0.0.1", server.port)))
        clients[-1].sendall(b"POST /completion HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body))
        clients[-1].sendall(body)
        time.sleep(0.1)
    assert min(sorted(server.cpu_shares(1))[-2:]) > 0.2
    assert server.http.get("/health", timeout=1).status_code == 200
    for client in reversed(clients):
        client.close()
    wait_until(lambda: max(server.cpu_shares(0.5)) < 0.1, timeout_s=5)


@pytest.mark.parametrize(
    ("num_ranks", "stop"), [(1, "SIGTERM"), (2, "SIGINT"), (3, "SIGTERM"), (4, "SIGKILL")]
)
def test_metas_command_line_gives_fairscales_tokens_and_no_rank_outlives_it(meta, num_ranks, stop):
    folder = meta / "llama2"
    flags = f"--ckpt_dir {folder}/ --tokenizer_path {folder}/tokenizer.model"
    flags += " --max_seq_len 512 --max_batch_size 4"
    command = torchrun(num_ranks, "--nnodes=1", forks=num_ranks != 2)
    with serving(command, *flags.split()) as server:
        reply = server.complete(prompt=PROMPT, n_predict=16)
        assert reply["tokens"] == torch.load(folder / "expected.pt")["greedy"]
        full = server.complete(prompt=[5] * 500, ignore_eos=True)
        assert (full["tokens_predicted"], full["stop_type"]) == (12, "limit")
        refusal = server.http.post("/completion", json={"prompt": [5] * 600, "stream": True})
        error = refusal.json()["error"]
        assert (refusal.status_code, error["n_prompt_tokens"], error["n_ctx"]) == (400, 600, 512)
        server.process.send_signal(signal.Signals[stop])
        server.wait_gone(10)
        assert server.errors() == []


def test_two_machines_talk_over_gloo_and_a_step_may_outgrow_a_packet(tiny):
    options = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    first, second = (torchrun(1, *options, f"--node_rank={node}") for node in (0, 1))
    flags = ["--model", tiny, "--max_batch_size", 1024, "--max_seq_len", 2048]
    with Server(second, *flags) as other, serving(first, *flags) as server:
        prompt = [5 + i % 600 for i in range(1500)]
        reply = server.complete(prompt=prompt, n_predict=8)
        assert reply["tokens"] == models.oracle_greedy(tiny, prompt, 8)
        assert "through gloo" in server.log
        assert other.health() is None


def test_llama_servers_flags_pass_torchrun_and_give_a_seed_and_a_template(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% broken")
    flags = "-s 3 --temp 2 -a mine -n 9 --log-verbose --chat-template chatml"
    with serving(torchrun(1), "-m", folder, *flags.split()) as server:
        replies = [server.complete(prompt=[5], temperature=None, seed=s) for s in (None, 3, 4)]
        body = {"messages": [{"role": "user", "content": "Hi"}]}
        prompt = server.http.post("/apply-template", json=body).json()["prompt"]
    assert prompt.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert replies[0]["tokens"] == replies[1]["tokens"] != replies[2]["tokens"]
    assert (replies[0]["model"], replies[0]["tokens_predicted"]) == ("mine", 9)


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "a"', "logit_bias": [["a", False]]},
        {"grammar": 'root ::= "a" root'},
        {"json_schema": {"$ref": "#"}},
    ],
)
def test_a_grammar_with_no_way_out_is_the_callers_fault(server, fields):
    body = {"prompt": "Hi", "n_predict": 4} | fields
    assert server.http.post("/completion", json=body).status_code == 400
