"""llama-serve ps, cancel, load, unload and reload. Every call names a server of the test's own."""

import json
import socket
import subprocess
import sys

import pytest

from llama_serve import manage
from llama_serve.errors import FatalError
from llama_serve.manage import client
from llama_serve.manage.arguments import KEY_VARIABLE, URL_VARIABLE
from tests.http.admin.office import ADMIN, USER
from tests.http.gateway.servers import Foreign


@pytest.fixture(scope="module")
def shared_mock():
    with Foreign() as mock:
        yield mock


@pytest.fixture
def mock(shared_mock, monkeypatch):
    monkeypatch.setenv(URL_VARIABLE, shared_mock.url)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    shared_mock.reset()
    shared_mock.answer = lambda call: call.reply({"success": True, "changes": []})
    return shared_mock


@pytest.fixture
def run(mock, capsys):
    def run(*arguments):
        assert manage.main([*map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


def test_ps_and_cancel_on_a_server(office, run):
    place = "--port", office.port, "--admin_key", ADMIN.key
    with office.waiting(USER, model="smol", prompt=[5, 6], stream=False) as (connection, _):
        (listed,) = json.loads(run("ps", "--json", *place))
        row = dict(zip(*map(str.split, run("ps", *place).splitlines()), strict=True))
        wanted = {"id": listed["id"], "key": "api_key#2", "state": "queued", "prompt": "2"}
        assert wanted.items() <= row.items()
        with pytest.raises(FatalError, match=r"admin key \(401\); give --admin_key"):
            run("cancel", row["id"], "--url", office.url)
        assert run("cancel", row["id"], *place) == f"cancelled {row['id']}\n"
        assert connection.getresponse().status == 410
    with pytest.raises(FatalError, match=r"No request under way has this id \(404\)"):
        run("cancel", "0" * 12, *place)


@pytest.mark.parametrize(
    ("words", "path", "body", "printed"),
    [
        ("load a/b", "/models/load", {"model": "a/b"}, "loaded a/b"),
        ("unload a", "/models/unload", {"model": "a", "force": False}, "unloaded a"),
        ("unload a --force", "/models/unload", {"model": "a", "force": True}, "unloaded a"),
        ("reload", "/admin/reload", {}, "nothing has changed"),
    ],
)
def test_slow_work_is_awaited_with_no_timeout(mock, run, monkeypatch, words, path, body, printed):
    timeouts, receive = [], client.http.client.HTTPConnection.getresponse

    def spy(connection):
        timeouts.append(connection.sock.gettimeout())
        return receive(connection)

    monkeypatch.setattr(client.http.client.HTTPConnection, "getresponse", spy)
    assert run(*words.split()) == f"{printed}\n"
    assert [(call.path, call.body) for call in mock.calls] == [(path, body | {"wait": True})]
    assert timeouts == [None]


def test_a_flag_wins_over_the_config_which_wins_over_the_environment(
    mock, run, monkeypatch, tmp_path
):
    config = tmp_path / "team.toml"
    config.write_text(f'host = "0.0.0.0"\nport = {mock.server_port}\nadmin_key = ["file", "b"]')
    monkeypatch.setenv(URL_VARIABLE, f"{mock.url}/variable/")
    monkeypatch.setenv(KEY_VARIABLE, "variable")
    run("reload")
    run("reload", "--config", config)
    run("reload", "--config", config, "--url", f"{mock.url}/flag", "--admin-key", "flag")
    assert [(call.path, call.headers["Authorization"]) for call in mock.calls] == [
        ("/variable/admin/reload", "Bearer variable"),
        ("/admin/reload", "Bearer file"),
        ("/flag/admin/reload", "Bearer flag"),
    ]
    assert mock.calls[1].headers["Host"] == f"127.0.0.1:{mock.server_port}"


def test_the_servers_text_cannot_drive_the_terminal(mock, run):
    mock.answer = lambda call: call.reply({"changes": ["a\x1b[2J\n", "b"]})
    assert run("reload") == "a\\x1b[2J\\n\nb\n"
    mock.probe = lambda call: call.reply({"requests": [{"id": "\x9b\u202e"}]})
    assert run("ps").isascii() and run("ps", "--json").isascii()


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (lambda call: call.reply({"error": {"message": "no\nroom"}}, 500), r"no\\nroom \(500\)$"),
        (lambda call: call.reply(b"<html>", 502), "answered 502, but not as llama-serve does"),
        (lambda call: call.reply([]), "answered 200, but not as llama-serve does"),
        (lambda call: call.reply({}, 307, Location="/elsewhere"), "answered 307"),
        (lambda call: call.die(), "did not answer"),
    ],
)
def test_a_bad_answer_is_one_line(mock, run, answer, problem):
    mock.answer = answer
    with pytest.raises(FatalError, match=problem):
        run("load", "a")
    assert len(mock.calls) == 1


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["load"], "required: MODEL"),
        (["ps", "--api_key=secret"], "unknown flag --api_key;"),
        (["cancel", "../secret"], "bad ID"),
        (["ps", "--port", 0], "give the server's --port"),
        (["ps", "--url", "http://", "--port", 0], "either --url"),
        (["ps", "--url", "http://a:secret@"], "bad server address"),
        (["ps", "--admin_key", "secret\nline"], "bad admin key"),
        (["ps", "--config", "missing.toml"], "missing.toml"),
    ],
)
def test_bad_arguments(run, arguments, problem):
    with pytest.raises(FatalError, match=problem) as caught:
        run(*arguments)
    assert "secret" not in str(caught.value)


def test_the_command_says_when_no_server_listens_and_imports_no_torch():
    with socket.socket() as bound:  # It never listens.
        bound.bind(("127.0.0.1", 0))
        words = f"-X importtime -m llama_serve ps --port {bound.getsockname()[1]}".split()
        result = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    *imports, last = result.stderr.splitlines()
    assert last.startswith("llama-serve: error: cannot reach http://127.0.0.1:")
    assert all(line.startswith("import time:") and not line.endswith(" torch") for line in imports)
    assert result.returncode == 1
