"""Models come and go on real ranks, and the config is read again, beside running streams."""

import json
import os
import pty
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llama_serve.host import available_memory_bytes
from tests.support import models
from tests.support.servers import INSTALLED, LLAMA_SERVE, Server, serving
from tests.support.waiting import wait_until

PROMPT = [5, 6, 7, 8, 9]
HYBRID = "qwen3_next"
ADMIN = {"Authorization": "Bearer boss"}


def write_config(path, tiny, api_key="one", **tables):
    top = {"api_key": api_key, "admin_key": "boss", "models_dir": "more", "dtype": "float32"}
    path.write_text(json.dumps(top | {"models": {"main": {"model": str(tiny)}} | tables}))


@pytest.fixture(scope="module")
def config(families, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (more := folder / "more").mkdir()
    for name in (HYBRID, "qwen3"):
        shutil.copytree(families[name], more / name)
    os.truncate(more / "qwen3/model.safetensors", 1000)
    write_config(folder / "team.json", tiny)
    return folder / "team.json"


@pytest.fixture(scope="module")
def server(config):
    with serving(LLAMA_SERVE, "--config", config, "--ranks", 2, "--max_restarts", 1) as server:
        server.http.headers.update(ADMIN)
        yield server


def answer(server, name, count=12):
    return server.complete(model=name, prompt=PROMPT, n_predict=count, ignore_eos=True)["tokens"]


def states(server):
    return {
        each["id"]: each["status"]["value"] for each in server.http.get("/models").json()["data"]
    }


def command(server, *words):
    words = [*INSTALLED, *words, "--url", server.url, "--admin_key", "boss"]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def churn_beside_a_stream(server, families, name):
    """Load a model for a request and unload it, while another model answers without a pause."""
    expected, is_over, replies = answer(server, "main", 200), False, []

    def keep_asking():
        while not is_over:
            replies.append(answer(server, "main", 200))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            for _ in range(2):
                assert answer(server, name) == models.oracle_greedy(families[name], PROMPT, 12)
                body = {"model": name, "wait": True}
                server.http.post("/models/unload", json=body).raise_for_status()
        finally:
            is_over = True
        asking.result()
    assert replies == [expected] * max(len(replies), 1)


def test_a_model_of_the_folder_comes_and_goes_beside_a_stream(server, families):
    assert states(server) == {"main": "loaded", "qwen3": "unloaded", HYBRID: "unloaded"}
    churn_beside_a_stream(server, families, HYBRID)


def test_a_damaged_model_fails_alone(server):
    before = answer(server, "main")
    result = command(server, "load", "qwen3")
    assert (result.returncode, "model.safetensors" in result.stderr) == (1, True)
    assert answer(server, "main") == before


def test_models_evict_each_other_for_memory_but_not_in_vain(server, config, tiny):
    """A KV cache on the host takes memory only as it fills, but counts in full."""
    limits = server.http.get("/page/status").json()["models"][0]["local"]
    token_bytes = sum(each["kv_bytes"] for each in limits["slices"]) / limits["kv_cache_tokens"]
    most = int(0.55 * available_memory_bytes() / token_bytes)
    tables = {
        name: {"model": str(tiny), "load": "on_demand", "kv_cache_tokens": size}
        for name, size in {"big": most, "large": most, "greedy": 2**31 - 1}.items()
    }
    write_config(config, tiny, **tables)
    assert command(server, "reload").stdout == "".join(f"model {n} is added\n" for n in tables)
    assert command(server, "load", "big").returncode == 0
    assert answer(server, "large") == answer(server, "main")
    assert "unloading big: large needs the room" in server.log
    response = server.http.post("/completion", json={"model": "greedy", "prompt": PROMPT})
    assert (response.status_code, "rank 0 needs" in response.text) == (503, True)
    assert [command(server, "unload", name).returncode for name in ("large", "big")] == [0, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"api_key": "two", "admin_key": "boss", "models": {"main": {"model', "not valid JSON"),
        ('{"api_key": "two", "models": {"main": {"model": "./missing"}}}', "is not a folder"),
        ('{"admin_key": "boss", "models_dir": "more"}', "turn authentication off"),
        ('{"api_key": "two", "models_dir": "less"}', "--models_dir"),
        (
            '{"api_key": "two", "model": "./more/qwen3_next", "chat_template": "{% if %}"}',
            "template",
        ),
        (
            '{"api_key": "two", "models_dir": "more", "chat_template_file": "typo.jinja"}',
            "typo.jinja is missing",
        ),
        ("{}", "holds no settings"),
    ],
)
def test_a_bad_file_changes_nothing(server, config, text, cause):
    before = states(server)
    config.write_text(text)
    response = server.http.post("/admin/reload")
    assert (response.status_code, cause in response.text) == (400, True), response.text
    assert server.http.get("/models", headers={"Authorization": "Bearer one"}).status_code == 200
    assert states(server) == before


def test_a_hangup_reloads_and_a_restart_keeps_what_was_accepted(server, config, tiny, families):
    def check():
        for key, status in (("one", 401), ("second-key", 200)):
            headers = {"Authorization": f"Bearer {key}"}
            assert server.http.get("/models", headers=headers).status_code == status
        assert answer(server, "main") == models.oracle_greedy(families["qwen3"], PROMPT, 12)[:4]
        assert answer(server, "old") == before
        assert [name for name in states(server) if name != "unfit"] == [
            "main",
            "old",
            "qwen3",
            HYBRID,
        ]

    before, main = answer(server, "main"), {"model": str(families["qwen3"]), "max_gen_len": 4}
    write_config(config, tiny, "second-key", main=main, old={"model": str(tiny)})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_queue": 7}))
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "old" in states(server))
    check()
    for line in (
        "api_key has changed",
        "max_queue has changed, which takes effect only at a restart",
        "model main has changed in model, max_gen_len",
        "model old is added",
        "model greedy is removed",
    ):
        assert f"reload: {line}\n" in server.log
    assert "second-key" not in server.log

    num_loads = server.log.count("loading main")
    main["temperature"] = 0.5
    unfit = {"model": str(tiny), "kv_cache_tokens": 2**31 - 1}  # It must not end the restart.
    write_config(config, tiny, "second-key", main=main, old={"model": str(tiny)}, unfit=unfit)
    changes = server.http.post("/admin/reload").json()["changes"]
    assert changes == ["model main has changed in temperature", "model unfit is added"]
    params = server.http.get("/props?model=main").json()["default_generation_settings"]["params"]
    assert (params["temperature"], server.log.count("loading main")) == (0.5, num_loads)

    config.write_text("")
    server.ranks[1].kill()
    server.wait_restarted()
    check()
    wait_until(lambda: server.http.get("/models/unfit").json()["status"].get("failed"))
    assert "Traceback" not in server.log


def test_models_come_and_go_on_pipeline_stages_and_a_stop_need_not_wait_for_one(
    tmp_path, tiny, families
):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/qwen3").symlink_to(families["qwen3"])
    os.mkfifo(template := tmp_path / "chat.jinja")
    stuck = {"model": str(tiny), "load": "on_demand", "chat_template_file": str(template)}
    write_config(tmp_path / "team.json", tiny, stuck=stuck)
    flags = ["--config", tmp_path / "team.json", "--ranks", 2, "--pipeline", 2]
    with serving(LLAMA_SERVE, *flags) as server:
        server.http.headers.update(ADMIN)
        churn_beside_a_stream(server, families, "qwen3")
        server.http.post("/models/load", json={"model": "stuck"}).raise_for_status()
        template.write_text("{{ messages[0].content }}")  # Only the API server gets it.
        wait_until(lambda: "loading stuck" in server.log)
        assert len(answer(server, "main")) == 12
        server.process.terminate()
        assert (server.wait_gone(), "Traceback" in server.log) == (0, False)


def test_a_server_whose_terminal_has_gone_stops(tmp_path, monkeypatch):
    ours, terminal = pty.openpty()
    start = psutil.Popen
    monkeypatch.setattr(psutil, "Popen", lambda *a, **kw: start(*a, **kw | {"stdin": terminal}))
    with Server(LLAMA_SERVE, "--models_dir", tmp_path) as server:
        server.wait_ready().process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reload: nothing has changed" in server.log)
        os.close(ours)
        os.close(terminal)
        server.process.send_signal(signal.SIGHUP)
        assert server.wait_gone() == 0
