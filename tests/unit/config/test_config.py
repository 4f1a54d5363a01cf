"""The --config file, and how it combines with flags."""

import json
import os
import tomllib

import pytest

from llama_serve.command_line import parse_flags
from llama_serve.config.file import SERVER_WIDE
from llama_serve.config.settings import FLAGS
from llama_serve.errors import FatalError

TEAM = """\
database = "sqlite:///team.db"      # turns on personal keys
top-p = 0.5
[models.chat]
model = "HuggingFaceTB/SmolLM2-360M-Instruct"
aliases = ["gpt-4o", "claude-*", "café"]
temperature = 0.1
chat_template = '''{{ messages }}
'''
[models.code]
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
role = "infill"
[models.old]
model = "gpt2"
aliases = ["gpt-4o"]
enabled = false
[models.big]
upstreams = ["http://gpu-2:8080", "http://gpu-3:8080"]
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *flags, name="team.toml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse_flags(["--config", str(tmp_path / name), *flags])

    return read


def test_each_enabled_table_is_a_model(read):
    settings = read(TEAM)
    chat, code, big = settings.models
    assert (chat.alias, chat.aliases) == ("chat", ("gpt-4o", "claude-*", "café"))
    assert (chat.temperature, code.temperature, code.top_p, code.role) == (0.1, None, 0.5, "infill")
    assert big.upstreams == ("http://gpu-2:8080", "http://gpu-3:8080")
    assert settings.local_models == (chat, code)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("is_json", [False, True])
def test_every_way_of_saving_reads_the_same(read, encoding, newline, is_json):
    text = json.dumps(tomllib.loads(TEAM), indent=2, ensure_ascii=False) if is_json else TEAM
    assert read(text.replace("\n", newline).encode(encoding)) == read(TEAM)


def test_a_flag_beats_the_top_level_and_a_table_beats_both(read):
    file = """
        temperature = 0.9
        port = 1
        api_key = "from, file"
        chat_template_file = "top.jinja"
        chat_template_kwargs = {a = 1, b = 1}
        [models.plain]
        model = "x/a"
        [models.own]
        model = "x/b"
        temperature = 0
        chat_template = "gemma"
        chat_template_kwargs = {b = 3}
    """
    settings = read(file, "--temp", "0.5", "--port", "2", "--chat-template-kwargs", '{"b": 2}')
    plain, own = settings.models
    assert (settings.port, settings.api_key) == (2, ("from", "file"))
    assert (plain.temperature, plain.chat_template_kwargs) == (0.5, {"a": 1, "b": 2})
    assert (own.temperature, own.chat_template_kwargs) == (0, {"a": 1, "b": 3})
    assert plain.chat_template_file.endswith("top.jinja")
    assert (own.chat_template, own.chat_template_file) == ("gemma", None)


def test_a_flag_beats_its_synonym_in_the_file(read):
    (model,) = read('model = "x/a"', "--ckpt_dir", "b").models
    assert (model.model, model.ckpt_dir) == (None, "b")


def test_a_model_at_the_top_level_comes_first_and_keeps_its_names_to_itself(read):
    flags = "--model x/a --alias a --aliases b --role infill --tokenizer_path t --dtype float32"
    first, second = read('[models.c]\nmodel = "x/c"', *flags.split()).models
    assert (first.model, first.alias, first.role) == ("x/a", "a", "infill")
    assert (second.model, second.alias, second.dtype) == ("x/c", "c", "float32")
    assert (second.aliases, second.role, second.tokenizer_path) == ((), None, None)


def test_a_gateway_may_have_no_model(read):
    assert read('registration_secret = "s"\n[models.a]\nenabled = false').models == ()


def test_relative_paths_lie_beside_the_file(read, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "style").touch()
    file = """
        database = "sqlite:///data/team.db"
        models.here = {model = "mine", tokenizer_path = "t.json", chat_template = "style"}
        models.missing = {model = "./typo", chat_template = "typo.jinja"}
        models.hub = {model = "org/name", tokenizer_path = "/t.json", chat_template = "chatml"}
        models.remote = {model = "mine", upstreams = "http://[::1]"}
    """
    settings = read(file)
    here, missing, hub, remote = settings.models
    assert settings.database == f"sqlite:///{tmp_path}/data/team.db"
    assert (here.model, here.tokenizer_path) == (f"{tmp_path}/mine", f"{tmp_path}/t.json")
    assert (here.chat_template, here.chat_template_file) == (None, f"{tmp_path}/style")
    assert missing.model == f"{tmp_path}/typo"
    assert missing.chat_template_file == f"{tmp_path}/typo.jinja"
    assert (hub.model, hub.tokenizer_path, hub.chat_template) == ("org/name", "/t.json", "chatml")
    assert (remote.model, remote.upstreams) == ("mine", ("http://[::1]",))


@pytest.mark.parametrize("url", ["sqlite:////var/team.db", "postgresql://me@db/team"])
def test_other_database_urls_stay_as_they_are(read, url):
    assert read(f'database = "{url}"').database == url


def test_paths_in_flags_do_not_move(read):
    settings = read("", "--database", "sqlite:///a.db", "--chat_template", "a.jinja")
    assert (settings.database, settings.chat_template_file) == ("sqlite:///a.db", "a.jinja")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("databse = 'x'", "unknown key databse; did you mean database"),
        ("[modles.a]", "unknown key modles; did you mean models"),
        ("[model.a]", "did you mean models"),
        ("config = 'other.toml'", "unknown key config"),
        ("tables = []", "unknown key tables"),
        ("[models.a]\ntemprature = 1", r"unknown key models.a.temprature; .* temperature\?"),
        ("[models.a]\nupstream = 'http://a'", r"did you mean upstreams\?"),
        ("[models.a]\nenable = false", "did you mean enabled"),
        ("[models.a]\nport = 1", "models.a.port is for the whole server"),
        ("[models.a]\nalias = 'b'", "models.a.alias.*aliases"),
        ("[models.qwen2.5]\nmodel = 'x/a'", "quote a name that has a dot"),
        ("[[models]]\nmodel = 'x/a'", r"as in \[models.chat\]"),
        ("[models]\na = 'x/a'", "models.a must be a table"),
        ("[models.a]\ntemperature = 1", "models.a needs model or upstreams"),
        ("[models.a]\nenabled = false", "no model is enabled"),
        ("[models.a]\nenabled = 'maybe'", "bad models.a.enabled"),
        ("[models.a]\nmodel = 'x/a'\ntop_p = 2", "bad models.a.top_p"),
        ("[models.a]\nmodel = 'x/a'\nrole = 'fim'", "bad models.a.role.*infill"),
        ("[models.a]\nupstreams = ['gpu-2:8080']", "bad models.a.upstreams.*http"),
        ("models.a = {upstreams = 'http://a', dtype = 'float32'}", "models.a.dtype.*upstreams"),
        ("models.a = {model = 'x/a', upstream_api_key = 'k'}", "upstream_api_key.*upstreams"),
        ("role = 'infill'\nmodels.a.model = 'x/a'", "role belongs to one model"),
        ("models.a.model = 'x/a'\nmodels.b = {model = 'x/b', aliases = 'A'}", "alias A: a and b"),
        ("top_p = 1\ntop-p = 1", "top_p is given twice"),
        ("port = 'http'", "bad port"),
        ("chat_template_kwargs.messages = 1", "messages is set by the server"),
        ("chat_template_kwargs.today = 2024-05-01", "chat_template_kwargs.*quotes"),
        ("port = \n", "not valid TOML.*line 1"),
        ('{"port": 1,\n}', "not valid JSON.*line"),
        ('{"port": 1, "port": 2}', "port is given twice"),
        ("alias = 'café'".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_fault_is_named_in_one_line_with_its_file(read, tmp_path, content, message):
    with pytest.raises(FatalError, match=message) as raised:
        read(content)
    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"{tmp_path}/team.toml: ")


def test_faults_outside_the_files_text(read, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FatalError, match="not a pipe"):
        parse_flags(["--config", str(tmp_path / "pipe")])
    with pytest.raises(FatalError, match=r"^missing\.toml: .*No such file"):
        parse_flags(["--config", "missing.toml"])
    with pytest.raises(FatalError, match="one JSON object"):
        read("[]", name="team.json")
    with pytest.raises(FatalError, match=r"^bad --port"):
        read("port = 1", "--port", "http")


def test_the_server_wide_keys_are_flags():
    assert SERVER_WIDE.issubset(FLAGS)
