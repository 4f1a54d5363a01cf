"""The tokenizers library can panic, and a panic passes every handler of Exception."""

import json
from contextlib import contextmanager

from llama_serve.ipc.messages import Failed
from tests.support import text_folders
from tests.support.scripted_server import END, Server
from tests.support.waiting import wait_until


@contextmanager
def server_with(folder, changes, **settings):
    parts = json.loads((text_folders.smollm_folder() / "tokenizer.json").read_text())
    text_folders.write_folder(folder, {"tokenizer.json": parts | changes})
    server = Server(tokenizer_path=str(folder / "tokenizer.json"), **settings)
    server.script = [END]
    try:
        yield server
    finally:
        log = server.read_log()
    assert "panicked" in log
    assert "Traceback" not in log


def test_a_text_that_the_tokenizer_fails_on_is_refused_and_releases_its_admission(tmp_path):
    backtracks = {"Regex": "(a|aa)+b$"}
    split = {"type": "Split", "pattern": backtracks, "behavior": "Isolated", "invert": False}
    one_at_a_time = {"max_queue": 0, "max_batch_size": 1}
    with server_with(tmp_path, {"pre_tokenizer": split}, **one_at_a_time) as server:
        response = server.start().post("/completion", prompt="a" * 60 + "bc")
        assert response.status_code == 400
        assert "the tokenizer failed: Onig" in response.json()["error"]["message"]
        wait_until(lambda: server.post("/completion").status_code == 200)


def test_a_file_that_the_tokenizer_fails_on_is_named(tmp_path):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": None}
    with server_with(tmp_path, {"normalizer": normalizer}) as server:
        answer = server.load()
    assert isinstance(answer, Failed)
    assert "tokenizer.json: the tokenizer failed: Precompiled" in answer.reason
