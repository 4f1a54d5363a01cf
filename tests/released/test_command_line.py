"""Every flag, config key and command of a release still means what it meant, and the commands
read the release's database whole. record.py made the recordings; never edit one to pass a test."""

import json
import re

import pytest

from tests.released import shapes
from tests.released.command_line import settings_of, settings_of_file, shell
from tests.released.recordings import RELEASES, copy_database, json_lines, limits_of, load
from tests.support.models import ROOT

pytestmark = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture(scope="module")
def run():
    with shell() as run:
        yield run


def broken(cases, read):
    """The cases that are now refused or give other settings, each with what happened."""
    found = []
    for case in cases:
        try:
            outcome = shapes.cut_to(case["gives"], read(case))
        except Exception as error:
            outcome = error
        if outcome != case["gives"]:
            found.append((case, outcome))
    return found


def test_the_defaults_are_the_same(release):
    recorded = load(release, "flags")["defaults"]
    assert shapes.cut_to(recorded, settings_of([])) == recorded


def test_each_flag_is_taken_and_sets_the_same(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Some values count as paths if such a file exists.
    assert broken(load(release, "flags")["cases"], lambda case: settings_of(case["words"])) == []


def test_each_config_key_is_taken_and_sets_the_same(release, tmp_path):
    def read(case):
        return settings_of_file(tmp_path, case["file"], case["text"])

    assert broken(load(release, "config"), read) == []


def test_help_and_version_answer(release, run, tmp_path):
    for flag in ("-h", "--help"):
        assert run(tmp_path, [flag]).stdout.startswith("usage: llama-serve")
    assert re.match(r"llama-serve \d", run(tmp_path, ["--version"]).stdout)


def test_each_subcommand_has_its_flags(release, run, tmp_path):
    for words, flags in load(release, "commands")["help"].items():
        status, text = run(tmp_path, [*words.split(), "--help"])
        assert (status, set(flags) - shapes.of_help(text)) == (0, set()), words


def test_check_takes_each_value(release, run, tmp_path):
    """Values are checked from left to right, so a final --help spares the minutes of a real run."""
    for words in load(release, "commands")["check"]:
        assert run(tmp_path, ["check", *words, "--help"]).status == 0, words


def test_the_keys_commands_set_the_same_limits(release, run, tmp_path):
    recorded = load(release, "commands")
    (tmp_path / "team.toml").write_text('database = "sqlite:///llama_serve.db"')
    for line in recorded["writing"]:
        status, printed = run(tmp_path, line.split(), "from-stdin")
        assert status == 0, line
        if line.startswith("keys add"):
            assert re.fullmatch(r"\S+\n", printed), "scripts take all that is printed for the key"
    listed = run(tmp_path, ["keys", "list", "--json"]).stdout
    assert limits_of(listed) == recorded["keys_written"]


def test_the_old_database_reads_back_whole(release, run, tmp_path):
    copy_database(release, tmp_path / "old.db")
    for line, recorded in load(release, "database")["printed"].items():
        status, printed = run(tmp_path, [*line.split(), "--database", "old.db"])
        assert status == 0, line
        assert shapes.cut_to(recorded, json_lines(printed)) == recorded, line


def test_an_old_key_can_be_changed_and_revoked(release, run, tmp_path):
    copy_database(release, tmp_path / "old.db")
    for line in ("set ann --quota 7 --reset", "revoke ann", "add ann", "list --json"):
        status, printed = run(tmp_path, ["keys", *line.split(), "--database", "old.db"])
        assert status == 0, line
    anns = [key for key in json.loads(printed) if key["name"] == "ann"]
    found = {(key["quota"], key["used"], bool(key["revoked_at"])) for key in anns}
    assert found == {(7, 0, True), (None, 0, False)}


def test_the_manual_still_names_each_variable(release):
    """Most are read by libraries. test_http.py tries those that choose the model and compiler."""
    manual = " ".join(path.read_text() for path in ROOT.glob("docs/**/*.md"))
    assert set(load(release, "commands")["variables"]) - set(re.findall(r"\w+", manual)) == set()
