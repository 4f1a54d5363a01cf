"""`llama-serve keys`, `usage` and `dialogs`."""

import json
import os
import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from llama_serve.errors import FatalError
from tests.http.accounts.team import Person, run
from tests.support.servers import INSTALLED


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(*flags):
    rows = json.loads(run("keys", "list", "--json", *flags))
    return [(r["name"], r["quota"], r["max_requests"], bool(r["revoked_at"])) for r in rows]


def test_add_prints_the_key_alone_and_imports_no_torch():
    done = subprocess.run(
        [*INSTALLED, "keys", "add", "ann", "--quota", "1000", "--key", "-"],
        input=b"\xef\xbb\xbfan old key\r\n",
        capture_output=True,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert (done.returncode, done.stdout) == (0, b"an old key\n")
    assert b"--database llama_serve.db" in done.stderr
    assert b"sqlalchemy" in done.stderr
    assert not re.search(rb"\| +torch\n", done.stderr)
    assert listed() == [("ann", 1000, 64, False)]


def test_a_keys_life(empty):
    flags = ["--database", empty]
    first = run("keys", "add", "Zoë K", "--quota", "4.35B", *flags)
    assert re.fullmatch(r"sk-[0-9a-f]{48}\n", first)
    run("keys", "set", "Zoë K", "--max-requests", "unlimited", *flags)
    assert listed(*flags) == [("Zoë K", 4_350_000_000, None, False)]
    with pytest.raises(FatalError, match="has a key already"):
        run("keys", "add", "Zoë K", *flags)
    with pytest.raises(FatalError, match="already belongs to Zoë K"):
        run("keys", "add", "bob", "--key", first, *flags)

    run("keys", "revoke", "Zoë K", *flags)
    with pytest.raises(FatalError, match="was revoked"):
        run("keys", "add", "Zoë K", "--key", first, *flags)
    assert run("keys", "add", "Zoë K", *flags) != first
    run("keys", "set", "Zoë K", "--quota", "1,500", *flags)
    assert listed(*flags) == [("Zoë K", 4_350_000_000, None, True), ("Zoë K", 1500, 64, False)]
    head, old, new = run("keys", "list", *flags).splitlines()
    assert head.index("max_requests") == old.index("unlimited") == new.index("64")


def test_each_limit_is_set_listed_and_removed(empty):
    ann = Person(empty)
    plain = ann.listed()
    limits = {  # by flag: a value, what the table shows, and the word that removes it
        "--renews": ("month", "month", "never"),
        "--requests-per-minute": ("60", "60", "unlimited"),
        "--tokens_per_minute": ("5B", "5000000000", "unlimited"),
        "--weight": ("0.50", "0.5", "1"),
        "--expires": ("2999-01-31T09:00+01:00", "2999-01-31T08:00Z", "never"),
        "--models": ("chat, Qwen/*", "chat,Qwen/*", "all"),
        "--access": ("metrics", "metrics", "models"),
    }
    given = [f"{flag}={values[0]}" for flag, values in limits.items()]
    ann.run("keys", "set", *given)
    Person(empty, *given)
    head, *rows = map(str.split, run("keys", "list", "--database", empty).splitlines())
    for row in rows:
        shown = [cell for name, cell in zip(head, row, strict=True) if name != "renews_at"]
        assert shown[6:] == [values[1] for values in limits.values()]
    assert ann.listed()["models"] == ["chat", "Qwen/*"]
    ann.run("keys", "set", *(f"{flag}={values[2]}" for flag, values in limits.items()))
    assert ann.listed() == plain


@pytest.mark.parametrize(("given", "hours"), [("12h", 12), ("30d", 720)])
def test_an_expiry_may_count_from_now(given, hours):
    before = datetime.now(UTC)
    expires_at = Person("team.db", "--expires", given).listed()["expires_at"]
    assert (
        before <= datetime.fromisoformat(expires_at) - timedelta(hours=hours) <= datetime.now(UTC)
    )


@pytest.mark.parametrize("database", ["sqlite:///team.db", "team.db"])
def test_a_config_file_names_the_database_beside_it(tmp_path, database):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/team.toml").write_text(f'database = "{database}"\n[models.a]\nmodel = "b/c"')
    run("keys", "add", "ann", "--config", "etc/team.toml")
    assert listed("--database", "etc/team.db") == [("ann", None, 64, False)]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("keys", "required: ACTION"),
        ("keys add", "required: NAME"),
        ("keys add bob --quota -5", "neither unlimited nor a whole number"),
        ("keys add bob --quota 1,5", "neither unlimited nor a whole number"),
        ("keys add bob --quota 1.000", "neither unlimited nor a whole number"),
        ("keys add bob --quota 999999999999B", "neither unlimited nor a whole number"),
        ("keys add bob --max_requests 0", "from 1 to"),
        ("keys add bob --weight 0", "not a number from 0.001 to 1000"),
        ("keys add bob --weight nan", "not a number from"),
        ("keys add bob --weight heavy", "not a number from"),
        ("keys add bob --expires soon", "not a time.*30d or never"),
        ("keys add bob --expires 2020-01-31", "has passed"),
        ("keys add bob --models chat,", "neither all nor names"),
        ("keys add bob --requests_per_minute 0", "from 1 to"),
        ("keys add bob --renews week", "not day, month or never"),
        ("keys add bob --access admin", "invalid choice"),
        ("usage --by week", "one or more of day, key, model"),
        ("keys add bob --key=", "bad --key"),
        ("keys add b\x07b", "printable"),
        ("keys add bob --database no/folder/team.db", "cannot make the database"),
        ("keys add bob --database sqlite://team.db", "three slashes"),
        ("keys add bob --database sqlite://", "outlast"),
        ("keys add bob --config empty.toml", "names no database"),
        ("keys add bob postgres://me:secret@db/x", r"postgres://me:\*\*\*@db/x"),
        ("keys set ann", "nothing to set"),
        ("keys set bob --reset", "no active key is named 'bob'"),
        ("keys revoke bob", "no active key is named 'bob'"),
        ("keys list --database typo.db", "there is no database typo.db"),
        ("usage bob", "no key is named 'bob'"),
        ("dialogs --since yesterday", "not a time"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, command, complaint):
    (tmp_path / "empty.toml").touch()
    run("keys", "add", "ann")
    with pytest.raises(FatalError, match=complaint):
        run(*command.split())
    assert listed() == [("ann", None, 64, False)]
    assert [path.name for path in tmp_path.glob("*.db")] == ["llama_serve.db"]
