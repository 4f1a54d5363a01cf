"""What docs/operations.md promises: about web pages, the log, and files and URLs in requests."""

import errno
import json
import os
import socket
import threading

import pytest

from llama_serve.api.app import ApiServer
from llama_serve.config.settings import Settings
from tests.http.accounts.team import ROUTES, Person
from tests.support.scripted_server import END, MESSAGES, Server, smollm_tokenizer
from tests.support.waiting import PATIENCE_S

FOREIGN = "https://chat.example"
SECRET = "swordfish"


def simple_post(server, **headers):
    """As any page may send it, with no preflight."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["Content-Type"] = "text/plain"
    return server.http.post("/completion", content='{"prompt": "Hi"}', headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": FOREIGN},
        {"Origin": "null"},
        {"Origin": "null", "Sec-Fetch-Site": "cross-site"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"},
        {"Origin": "http://tauri.localhost.example"},
        {"Origin": "ipfs://page"},
    ],
    ids=str,
)
def test_a_foreign_page_cannot_drive_the_server(server, headers):
    response = simple_post(server, **headers)
    assert response.status_code == 403
    assert "--cors_origins" in response.json()["error"]["message"]
    preflight = server.http.options("/completion", headers=headers)
    assert not any("Access-Control-Allow-Origin" in each.headers for each in (response, preflight))
    assert server.jobs.empty()


def test_our_own_page_can_call_the_server_even_behind_a_proxy(server):
    for headers in [
        {"Origin": server.url},
        {"Origin": "https://localhost:8443", "Host": "localhost:8443"},
        {"Origin": "http://llm.example", "X-Forwarded-Host": "llm.example, inner"},
        {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},
    ]:
        assert simple_post(server, **headers).status_code == 200


def test_editors_and_extensions_can_call_the_server(server):
    for origin in ("vscode-webview://1a2b", "app://obsidian.md", "file://", "tauri://localhost"):
        response = simple_post(server, Origin=origin, Sec_Fetch_Site="cross-site")
        assert response.status_code == 200
        assert response.headers["Access-Control-Allow-Origin"] == origin
    response = simple_post(server, Origin="chrome-extension://abc", Sec_Fetch_Site="none")
    assert response.status_code == 200
    assert "Access-Control-Allow-Origin" not in response.headers


def test_a_name_that_was_pointed_at_us_is_refused(server):
    for host in ("chat.example:8080", "localhost.example", "127.0.0.1.example"):
        response = simple_post(
            server, Host=host, Origin=f"http://{host}", X_Forwarded_Host="localhost"
        )
        assert response.status_code == 403
        assert "--allowed_hosts" in response.json()["error"]["message"]
        assert server.http.get("/props", headers={"Host": host}).status_code == 403
        assert server.http.get("/health", headers={"Host": host}).status_code == 200
    assert server.jobs.empty()
    ours = ("LocalHost.:80", "[::1]:8080", "10.1.2.3", "host.docker.internal:8080", "mac.local")
    for host in (*ours, socket.gethostname()):
        assert simple_post(server, Host=host).status_code == 200


@pytest.mark.parametrize(
    ("settings", "headers", "is_let_in"),
    [
        ({"host": "localhost"}, {"Host": "llm.example"}, False),
        ({"host": "0.0.0.0"}, {"Host": "llm.example"}, True),
        ({"api_key": ("one",)}, {"Host": "llm.example"}, True),
        ({"api_key": ("one",)}, {"Origin": FOREIGN}, False),
        ({"advertise_url": "http://llm.example:81"}, {"Host": "llm.example:81"}, True),
        ({"allowed_hosts": ("LLM.example:443",)}, {"Host": "llm.example"}, True),
        ({"allowed_hosts": ("*",)}, {"Host": "llm.example"}, True),
        ({"allowed_hosts": ("a.example",), "host": "0.0.0.0"}, {"Host": "llm.example"}, False),
        ({"cors_origins": ("*",)}, {"Origin": "null"}, True),
        ({"cors_origins": ("http://localhost:*",)}, {"Origin": "http://localhost:3000"}, True),
        ({"cors_origins": ("http://[::1]:3000",)}, {"Origin": "http://[::1]:3000"}, True),
        ({"cors_origins": ("https://*.example",)}, {"Origin": "https://a.example.test"}, False),
    ],
    ids=str,
)
def test_flags_widen_and_narrow_the_allowed_hosts_and_origins(settings, headers, is_let_in):
    api = ApiServer(Settings(quiet=True, **settings))
    api.is_loading = False
    response = api.app.test_client().get("/api/version", headers=headers | {"X-Api-Key": "one"})
    assert response.status_code == (200 if is_let_in else 403)


def test_a_traceback_shows_frames_and_types_but_no_messages(caplog):
    api = ApiServer(Settings(quiet=True))
    api.is_loading = False

    @api.app.get("/bug")
    def bug():
        try:
            raise OSError(errno.ENOSPC, SECRET, SECRET)
        except OSError as error:
            raise KeyError(SECRET) from error

    response = api.app.test_client().get("/bug")
    assert response.status_code == 500
    assert all(part in caplog.text for part in ("in bug", "KeyError", "No space left"))
    assert SECRET not in caplog.text + response.text


def test_neither_keys_nor_prompts_reach_the_log(tmp_path):
    database = f"sqlite:///{tmp_path}/team.db"
    ann = Person(database)
    keys = {"api_key": (f"{SECRET}-1",), "registration_secret": f"{SECRET}-2"}
    server = Server(quiet=False, database=database, model="smol", role="infill", **keys)
    try:
        server.script = [*smollm_tokenizer().encode(SECRET).ids, END]
        server.start()
        for route, fields in ROUTES.items():
            good = json.loads(json.dumps(fields).replace("Hi", SECRET)) | {"model": SECRET}
            bad = good | dict.fromkeys(("temperature", "options", "grammar"), SECRET)
            for key, body in [(ann.key, good), (f"{SECRET}-1", bad), (SECRET, good)]:
                server.http.post(f"{route}?key={key}", json=body, headers={"X-Api-Key": key})
        server.http.post("/completion", content=f'{{"prompt": {SECRET}', headers=ann.headers)
        server.http.post("/gateway/register", headers={"Authorization": f"Bearer {SECRET}"})
        server.http.get(f"/{ann.key}/nothing", headers={"Origin": f"https://{SECRET}.example"})
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as client:
            client.sendall(
                f"GET http://[{SECRET}]/ HTTP/1.1\r\nX-Api-Key: {ann.key}\r\n\r\n".encode()
            )
            assert b" 400 " in client.recv(100)
    finally:
        log = server.read_log()
    assert all(f"{status} POST /api/chat" in log for status in (200, 400, 401))
    assert SECRET not in log
    assert ann.key not in log


def requests_that_name(place):
    def said(part):
        return {"messages": [{"role": "user", "content": [part]}], "max_tokens": 9}

    schema, source = {"$ref": place}, {"type": "url", "url": place}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    include = f"{{% include {place!r} %}}"
    for body in [
        said({"type": "image_url", "image_url": {"url": place}}),
        said({"type": "text", "text": include}),
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [tool], "tool_choice": "required"},
        {"chat_template": include},
        {"chat_template": place, "chat_template_kwargs": {"chat_template": include}},
        {"model": place},
    ]:
        yield "/v1/chat/completions", {"messages": MESSAGES} | body
    for body in [
        {"json_schema": schema},
        {"json_schema": {"$schema": place, "$id": place, "$ref": "#/x"}},
        {"grammar": f"%llguidance {{}}\n%import {place}\nstart: %json {json.dumps(schema)}"},
        {"lora": [{"id": 0, "path": place}], "path_prompt_cache": place},
    ]:
        yield "/completion", {"prompt": "Hi"} | body
    for kind in ("image", "document"):
        yield "/v1/messages", said({"type": kind, "source": source})
    for part in (
        {"type": "input_image", "image_url": place},
        {"type": "input_file", "file_url": place},
    ):
        yield "/v1/responses", {"input": [{"role": "user", "content": [part]}]}
    yield "/v1/responses", {"input": "Hi", "tools": [{"type": "mcp", "server_url": place}]}
    yield "/api/generate", {"prompt": "Hi", "template": include}
    yield "/api/generate", {"prompt": "Hi", "images": [place], "format": schema}
    for route in ("/api/pull", "/api/push", "/api/create", "/api/show"):
        yield route, {"model": place, "from": place, "modelfile": f"FROM {place}"}
    for action in ("save", "restore"):
        yield f"/slots/0?action={action}", {"filename": place}
    yield "/gateway/register", {"models": [{"name": "theirs"}], "port": 1, "url": place}


def test_no_request_can_name_a_file_or_url_for_us_to_open(new_server, tmp_path):
    server = new_server(model="smol", registration_secret="sesame").start()
    file, fifo, tokenizer = tmp_path / "file", tmp_path / "fifo", smollm_tokenizer()
    file.write_text(json.dumps({"const": SECRET}))
    os.mkfifo(fifo)
    # It returns once anyone opens the other end, even native code.
    trap = threading.Thread(target=lambda: fifo.open("w").close(), daemon=True)
    trap.start()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for place in (url, str(file), file.as_uri(), str(fifo), fifo.as_uri()):
            for route, body in requests_that_name(place):
                response = server.http.post(route, json=body)
                assert response.status_code != 500, response.text
                assert SECRET not in response.text
        for path in (f"/page/{file}", f"/page{'/%2e%2e' * 20}{file}"):
            assert SECRET not in server.http.get(path).text
        while not server.jobs.empty():
            job = server.next_job()
            assert SECRET not in tokenizer.decode(job.prompt) + str(job.grammar)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert trap.is_alive()
    assert json.loads(file.read_text()) == {"const": SECRET}
    fifo.read_text()
    trap.join(PATIENCE_S)
    assert not trap.is_alive()
