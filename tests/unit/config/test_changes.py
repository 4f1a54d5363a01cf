"""--models_dir, what a reload may change, and the settings that a restart finds."""

import os
from pathlib import Path

import pytest

from llama_serve.command_line import parse_flags
from llama_serve.config import changes, snapshot
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError

FILES = """
    b-Q4_0.gguf mmproj-F16.gguf notes.txt .hidden.gguf Big-00001-of-00002.gguf
    Big-00002-of-00002.gguf one/one-Q8_0.gguf one/mmproj-F16.gguf two/x-Q8_0.gguf two/x-Q4_0.gguf
    plain/config.json plain/model.safetensors pictures/cat.png taken.gguf half.gguf.part
"""


def test_a_folder_gives_a_model_on_demand_for_each_that_it_holds(tmp_path, caplog):
    for name in [*FILES.split(), os.fsdecode(b"caf\xe9.gguf")]:
        (path := tmp_path / "more" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    config = 'models_dir = "more"\ntop_k = 3\n[models.Taken]\nmodel = "a/b"\naliases = ["gpt-*"]'
    (tmp_path / "team.toml").write_text(config)
    first, *listed = parse_flags(["--config", str(tmp_path / "team.toml")]).models
    assert (first.model, first.load) == ("a/b", "at_start")
    assert {m.alias: str(Path(m.model).relative_to(tmp_path / "more")) for m in listed} == {
        "b-Q4_0": "b-Q4_0.gguf",
        "Big": "Big-00001-of-00002.gguf",
        "one": "one/one-Q8_0.gguf",
        "plain": "plain",
        "x-Q4_0": "two/x-Q4_0.gguf",
        "x-Q8_0": "two/x-Q8_0.gguf",
    }
    assert {(m.load, m.top_k, m.aliases) for m in listed} == {("on_demand", 3, ())}
    assert "skipping 'caf" in caplog.text


def test_an_empty_folder_does_not_bring_the_default_model(tmp_path):
    assert parse_flags(["--models-dir", str(tmp_path)]).models == ()


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# api_key = 'secret'\n", "{}"])
def test_an_empty_config_file_gets_a_warning(tmp_path, caplog, text):
    (tmp_path / "team.toml").write_text(text)
    parse_flags(["--config", str(tmp_path / "team.toml")])
    assert "team.toml holds no settings" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "is_refused"),
    [
        ({"api_key": ("a",)}, {}, True),
        ({"api_key": ("a",)}, {"database": "team.db"}, True),  # That would need a restart.
        ({"api_key": ("a",)}, {"admin_key": ("a",)}, True),
        ({"admin_key": ("a",)}, {}, True),
        ({"metrics_key": ("a",)}, {}, True),
        ({"api_key": ("a",)}, {"api_key": ("b",)}, False),
        ({"api_key": ("a",), "database": "team.db"}, {}, False),
        ({"api_key": ("a",), "admin_key": ("b",)}, {"api_key": ("a",)}, False),
    ],
)
def test_a_reload_opens_nothing(old, new, is_refused):
    if is_refused:
        with pytest.raises(FatalError, match="takes a restart"):
            changes.with_fixed_settings(Settings(**new), Settings(**old))
    else:
        assert changes.with_fixed_settings(Settings(**new), Settings(**old)).needs_key


def test_a_restart_finds_the_last_snapshot_that_was_written_whole(tmp_path, monkeypatch):
    monkeypatch.setenv(snapshot.VARIABLE, str(path := tmp_path / "snapshots"))
    first, second, third = (Settings(api_key=(key,)) for key in "abc")
    path.write_bytes(whole := snapshot.take(first))
    snapshot.save(second)
    written = path.read_bytes()
    assert snapshot.restore(written) == second
    for size in range(len(whole), len(written), 5):
        assert snapshot.restore(written[:size]) == first
    path.write_bytes(written[:-1])
    snapshot.save(third)
    snapshot.save(third)
    assert (snapshot.restore(path.read_bytes()), path.stat().st_size) == (third, len(written))


@pytest.mark.parametrize("flag", ["--api_key", "--metrics_key"])
def test_an_admin_key_among_the_other_keys_gets_a_warning(flag, caplog):
    parse_flags(["--admin_key", "a,b", flag, "b,c"])
    assert "among the other keys" in caplog.text
