"""Records what this checkout offers, for every later commit to be tested against.

usage: python -m tests.released.record NAME

Run it once on a release, after adding what is new to samples.py, and commit recorded/NAME. It
refuses to overwrite a recording: when a test fails, it is the server that must change.
"""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.released import samples, servers, shapes
from tests.released.command_line import flag_tables, settings_of, settings_of_file, shell
from tests.released.recordings import RECORDED, copy_database, json_lines, limits_of
from tests.support.waiting import PATIENCE_S

OTHER_NAMES, IGNORED_FLAGS, SERVER_WIDE_KEYS = flag_tables()
HELPS = ["check", "keys add", "keys set", "keys revoke", "keys list", "usage", "dialogs"]


def changes(settings):
    """The settings that differ from the defaults."""
    defaults = settings_of([]) | {"config": settings["config"], "models": settings.get("models")}
    return {name: value for name, value in settings.items() if value != defaults.get(name)}


def as_word(value):
    if isinstance(value, list):
        return ",".join(value)
    return value if isinstance(value, str) else json.dumps(value)


def with_needs(name, value):
    return {name: value} | {each: samples.VALUES[each][0] for each in samples.NEEDS.get(name, [])}


def record_flags():
    defaults = {name: value for name, value in settings_of([]).items() if name != "models"}
    assert set(defaults) == {*samples.VALUES, "config"}, "samples.VALUES lacks a flag"
    lines = [line.split() for line in samples.LLAMA_CPP_LINES]
    for name, values in samples.VALUES.items():
        for value in values:
            pairs = with_needs(name, value).items()
            lines.append([word for key, each in pairs for word in (f"--{key}", as_word(each))])
        pairs = with_needs(name, values[0]).items()
        lines.append([f"--{key.replace('_', '-')}={as_word(each)}" for key, each in pairs])
        if values[0] is True:  # A switch needs no value.
            lines.append([lines[-1][0].removesuffix("=true"), *lines[-1][1:]])
    lines += [[flag, as_word(samples.VALUES[ours][0])] for flag, ours in OTHER_NAMES.items()]
    # A flag that is ignored is taken with a value or without one.
    lines += [words for flag in sorted(IGNORED_FLAGS) for words in ([flag], [flag, "8"])]
    cases = [{"words": words, "gives": changes(settings_of(words))} for words in lines]
    return {"defaults": defaults, "cases": cases}


def as_toml(values):
    def spell(value):
        return f"{{ {as_toml(value)} }}" if isinstance(value, dict) else json.dumps(value)

    return "\n".join(f"{key} = {spell(value)}" for key, value in values.items())


def record_config(folder):
    files = []
    for name, values in samples.VALUES.items():
        top = with_needs(name, values[0])
        dashed = {key.replace("_", "-"): value for key, value in top.items()}
        files += [("top.toml", as_toml(top)), ("top.json", json.dumps(dashed))]
        if name not in {*SERVER_WIDE_KEYS, "alias"}:
            source = "upstreams" if name.startswith("upstream") else "model"
            table = top if name == "ckpt_dir" else {source: samples.VALUES[source][0]} | top
            files.append(("table.toml", f"[models.chat]\n{as_toml(table)}"))
    tables = {
        "inherits": {"model": "org/a", "enabled": True},
        "overrides": {"model": "org/b", "seed": 2},
        "off": {"model": "org/c", "enabled": False},
    }
    files.append(("tables.json", json.dumps({"seed": 1, "models": tables})))

    cases = []
    for name, text in files:
        settings = settings_of_file(folder, name, text)
        models = {"models": [*map(changes, settings["models"])]} if "models" in text else {}
        cases.append({"file": name, "text": text, "gives": changes(settings) | models})
    return cases


def record_commands(folder, run):
    helps = {words: run(folder, [*words.split(), "--help"]).stdout for words in HELPS}
    (folder / "team.toml").write_text('database = "sqlite:///llama_serve.db"')
    for line in samples.WRITING_COMMANDS:
        assert run(folder, line.split(), "from-stdin").status == 0, line
    return {
        "help": {words: sorted(shapes.of_help(text)) for words, text in helps.items()},
        "check": samples.CHECK_FLAGS,
        "writing": samples.WRITING_COMMANDS,
        "keys_written": limits_of(run(folder, ["keys", "list", "--json"]).stdout),
        "variables": samples.VARIABLES,
    }


def other_spellings(route):
    """The route with or without /v1, and under a prefix with slashes to spare."""
    method, path = route.split(" ")
    toggled = path.removeprefix("/v1") if path.startswith("/v1/") else f"/v1{path}"
    path, mark, query = path.partition("?")
    return [f"{method} {toggled}", f"{method} /any/prefix/{path}/{mark}{query}"]


def record_http(folder, run):
    with (
        servers.peer() as peer,
        servers.team(folder, peer, run) as team,
        servers.lone(folder, peer) as lone,
    ):
        team.wait_ready(), lone.wait_ready()
        replies, seen = {}, set()
        for name, request in samples.requests():
            assert name not in replies, name
            facts = servers.replay(team, peer, request)
            # The first request for each route is tried under the route's other spellings too.
            spellings = [] if request["route"] in seen else other_spellings(request["route"])
            seen.add(request["route"])
            also = [
                route
                for route in spellings
                if not shapes.missing(facts, servers.replay(team, peer, request | {"route": route}))
            ]
            replies[name] = {"request": request, "also": also, "reply": sorted(facts)}
        heartbeat = sorted(shapes.of_json(peer.heartbeats.get(timeout=PATIENCE_S)))
        metrics = {"team": sorted(servers.metrics(team)), "lone": sorted(servers.metrics(lone))}
    return {"replies": replies, "metrics": metrics, "heartbeat": heartbeat}


def record_database(folder, run, target):
    """Use a server as a team would, stop it, and keep its database's files as they then lie."""

    def keys(line, stdin=""):
        result = run(folder, ["keys", *line.split(), "--config", "team.toml"], stdin)
        assert result.status == 0, result
        return result.stdout.strip()

    def ask(key, path="/completion", body=None):
        return servers.send(team, f"POST {path}", body or {"prompt": "Hi"}, key).status_code

    with servers.peer() as peer, servers.team(folder, peer, run) as team:
        team.wait_ready()
        ann, old_bob = keys("add ann --quota 5B"), keys("add bob --quota 2M --max_requests 2")
        imported = keys("add Zoë --key imported-key --max_requests unlimited")
        used_up, reset = keys("add used-up --quota 4"), keys("add reset --key -", "piped-key")
        for path, (body_for, _) in samples.WRITERS.items():
            assert ask(ann, path, body_for("Hi") | {"stream": True}) == 200
        for key, path, body in [
            (ann, "/v1/embeddings", {"input": "a"}),
            (old_bob, "/rerank", samples.RANKING),
            (imported, "/completion", {"prompt": 'é 🦙 \0 \u2028 "?', "n": 2}),
            *((key, "/infill", samples.GAP) for key in (used_up, reset, servers.API_KEY)),
        ]:
            assert ask(key, path, body) == 200
        keys("set reset --reset --quota 1k")
        keys("revoke bob")
        new_bob = keys("add bob")
        assert ask(new_bob) == 200
        team.process.send_signal(signal.SIGTERM)
        assert team.wait_gone() == 0
    for path in (folder / "team.db", folder / "team.db-wal"):
        if path.exists():
            shutil.copyfile(path, target / path.name)

    copy_database(target.name, folder / "copy.db")
    printed = {
        line: json_lines(run(folder, [*line.split(), "--database", "copy.db"]).stdout)
        for line in samples.READING_COMMANDS
    }
    # These keys open nothing but the recorded database. Each has the status that it must get.
    secrets = [
        ("ann", ann, 200),
        ("bob", old_bob, 401),
        ("bob", new_bob, 200),
        ("Zoë", imported, 200),
        ("used-up", used_up, 402),
        ("reset", reset, 200),
    ]
    fields = ("name", "secret", "status")
    return {"keys": [dict(zip(fields, row, strict=True)) for row in secrets], "printed": printed}


def dump(value, depth):
    """JSON that is indented only `depth` levels deep, which keeps each case on one line."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, list):
        items, (opener, closer) = [dump(item, depth - 1) for item in value], "[]"
    else:
        items = [f"{json.dumps(key)}: {dump(item, depth - 1)}" for key, item in value.items()]
        opener, closer = "{}"
    return opener + ("\n" + ",\n".join(items)).replace("\n", "\n ") + "\n" + closer


def main(name):
    target = RECORDED / name
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, shell() as run:

        def folder():
            return Path(tempfile.mkdtemp(dir=scratch))

        recordings = {
            "flags": record_flags(),
            "config": record_config(folder()),
            "commands": record_commands(folder(), run),
            **record_http(folder(), run),
            "database": record_database(folder(), run, target),
        }
    for file, value in recordings.items():
        depth = {"config": 1, "database": 3}.get(file, 2)
        (target / f"{file}.json").write_text(dump(value, depth) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
