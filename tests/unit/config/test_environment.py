"""llama-server's environment variables, and key files."""

import re

import pytest
from msgspec.structs import replace

from llama_serve.command_line import parse_flags
from llama_serve.config.llama_cpp_env import FLAGS
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError

SECRET = "s3cret"


@pytest.fixture
def read(monkeypatch, tmp_path, caplog):
    """Gives the settings. Every variable must be named in the log, once, and no key may be."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "llama_serve")

    def read(flags="", config=None, **variables):
        if config is not None:
            (tmp_path / "team.toml").write_text(config)
            flags += " --config team.toml"
        caplog.clear()
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            settings = parse_flags(flags.split())
        named = [word.rstrip(":") for word in caplog.text.split() if word.startswith("LLAMA_")]
        assert sorted(named) == sorted(variables)
        assert SECRET not in caplog.text
        return settings

    return read


AS_FLAGS = [  # the variable's name after LLAMA_ARG_, its value, and our own flags for the same
    ("MODEL", "a=b.gguf", "--model a=b.gguf"),
    ("HF_REPO", "a/b:Q8_0", "--model a/b:Q8_0"),
    ("ALIAS", "-coder", "--alias=-coder"),
    *(("EMBEDDINGS", yes, "--role embedding") for yes in ("1", "true", "on", "enabled")),
    *(("EMBEDDINGS", no, "") for no in ("0", "false", "off", "disabled")),
    ("RERANKING", "1", "--role rerank"),
    ("POOLING", "rank", "--role rerank"),
    ("POOLING", "mean", "--pooling mean"),
    ("CHAT_TEMPLATE", "chatml", "--chat_template chatml"),
    ("CHAT_TEMPLATE_FILE", "a.jinja", "--chat_template_file a.jinja"),
    ("CHAT_TEMPLATE_KWARGS", '{"a": 1}', '--chat_template_kwargs {"a":1}'),
    ("THREADS", "3", "--threads 3"),
    ("THREADS", "-1", ""),
    ("CTX_SIZE", "512", "--max_seq_len 512"),
    ("CTX_SIZE", "0", ""),
    ("N_PARALLEL", "2", "--max_batch_size 2"),
    ("THINK_BUDGET", "0", "--reasoning_budget 0"),
    ("N_PREDICT", "9", "--max_gen_len 9"),
    ("DRAFT_MAX", "4", "--draft_tokens 4"),
    ("SPEC_DRAFT_N_MAX", "5", "--draft_tokens 5"),
    ("MODEL_DRAFT", "c.gguf", "--model_draft c.gguf"),
    ("SPEC_DRAFT_MODEL", "d.gguf", "--model_draft d.gguf"),
    ("SPEC_DRAFT_HF_REPO", "a/b", "--model_draft a/b"),
    ("SPEC_TYPE", "none", "--draft_tokens 0"),
    ("TEMPERATURE", "0", "--temperature 0"),
    ("TOP_K", "7", "--top_k 7"),
    ("TOP_P", "0.5", "--top_p 0.5"),
    ("MIN_P", "0.1", "--min_p 0.1"),
    ("REPEAT_PENALTY", "1.1", "--repeat_penalty 1.1"),
    ("PRESENCE_PENALTY", "-1", "--presence_penalty -1"),
    ("FREQUENCY_PENALTY", "1", "--frequency_penalty 1"),
    ("MODELS_DIR", ".", "--models_dir ."),
    ("MODELS_MAX", "1", "--models_max 1"),
    ("HOST", "::1", "--host ::1"),
    ("PORT", "8012", "--port 8012"),
    ("CORS_ORIGINS", "http://a,http://b", "--cors_origins http://a,http://b"),
    ("REASONING", "off", "--reasoning off"),
    ("OFFLINE", "1", "--offline"),
    ("OFFLINE", "off", ""),
    ("UI", "false", "--no-ui"),
    ("UI", "enabled", ""),
    ("CACHE_TYPE_K", "q8_0", "--kv_dtype int8"),
    ("CACHE_TYPE_V", "q8_0", "--kv_dtype int8"),
    ("TENSOR_SPLIT", "3/1", "--tensor_split 3/1"),
    ("CPU_MOE", "1", "--cpu_moe"),
    ("N_CPU_MOE", "3", "--n_cpu_moe 3"),
    ("MMPROJ_AUTO", "0", "--no_mmproj"),
    ("NO_MMPROJ_AUTO", "", "--no_mmproj"),
    ("NO_MMPROJ", "1", "--no_mmproj"),
    ("MMPROJ_OFFLOAD", "off", "--mmproj_device cpu"),
    ("NO_MMPROJ_OFFLOAD", "", "--mmproj_device cpu"),
    ("IMAGE_MAX_TOKENS", "256", "--image_max_tokens 256"),
    ("NO_UI", "", "--no-ui"),
    ("ENDPOINT_SLOTS", "0", "--no-slots"),
    ("NO_ENDPOINT_SLOTS", "0", "--no-slots"),
]
AS_ROPE_FLAGS = [
    ("ROPE_SCALING_TYPE", "yarn", "--rope_scaling yarn"),
    ("ROPE_SCALE", "4", "--rope_scale 4"),
    ("ROPE_FREQ_BASE", "1e6", "--rope_freq_base 1e6"),
    ("ROPE_FREQ_SCALE", "0.5", "--rope_freq_scale 0.5"),
    ("YARN_ORIG_CTX", "64", "--yarn_orig_ctx 64"),
    ("YARN_EXT_FACTOR", "0", "--yarn_ext_factor 0"),
    ("YARN_ATTN_FACTOR", "2", "--yarn_attn_factor 2"),
    ("YARN_BETA_FAST", "8", "--yarn_beta_fast 8"),
    ("YARN_BETA_SLOW", "2", "--yarn_beta_slow 2"),
]


@pytest.mark.parametrize(("name", "value", "flags"), AS_FLAGS)
def test_a_variable_means_what_its_flag_means(read, caplog, name, value, flags):
    assert read(flags) == read(**{f"LLAMA_ARG_{name}": value})
    assert caplog.messages == [f"using llama-server's variables: LLAMA_ARG_{name}"]


@pytest.mark.parametrize(("name", "value", "flags"), AS_ROPE_FLAGS)
def test_a_rope_variable_means_its_flag_but_does_not_insist(read, name, value, flags):
    variable, insisting = {f"LLAMA_ARG_{name}": value}, read(flags)
    assert not insisting.rope_is_optional
    assert read(**variable) == replace(insisting, rope_is_optional=True)
    assert read(flags, **variable) == insisting


def test_a_variable_names_an_mmproj_but_does_not_insist(read, caplog):
    assert read(LLAMA_ARG_MMPROJ="a") == Settings(mmproj="a", mmproj_is_optional=True)
    assert read("-mm b", LLAMA_ARG_MMPROJ="a") == Settings(mmproj="b")
    assert read("--no-mmproj", LLAMA_ARG_MMPROJ="a").no_mmproj
    assert read(LLAMA_ARG_MMPROJ_URL="a") == Settings()
    assert "download the file" in caplog.text


def test_variables_combine_as_in_llama_server(read):
    others = {"LLAMA_ARG_HF_FILE", "LLAMA_CHAT_TEMPLATE_KWARGS"}
    others |= {"LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL"}
    assert FLAGS.keys() - {f"LLAMA_ARG_{name}" for name, *_ in AS_FLAGS + AS_ROPE_FLAGS} == others
    assert read(LLAMA_CHAT_TEMPLATE_KWARGS='{"a": 1}') == Settings(chat_template_kwargs={"a": 1})
    assert read(
        LLAMA_ARG_MODEL="c.gguf",
        LLAMA_ARG_HF_REPO="a/b",
        LLAMA_ARG_HF_FILE="c.gguf",
        LLAMA_ARG_EMBEDDINGS="1",
        LLAMA_ARG_RERANKING="1",
        LLAMA_ARG_CHAT_TEMPLATE="chatml",
        LLAMA_ARG_CHAT_TEMPLATE_FILE="a.jinja",
    ) == Settings(model="a/b:c.gguf", role="rerank", chat_template_file="a.jinja")


def test_a_left_over_folder_of_models_changes_no_server_that_names_one(read):
    assert read("--model mine", LLAMA_ARG_MODELS_DIR=".") == Settings(model="mine")
    assert read(LLAMA_ARG_MODELS_DIR="missing") == Settings()


def test_flags_and_the_config_file_override_variables(read, caplog):
    settings = read(
        "--ckpt_dir mine --port 1",
        config='host = "127.0.0.2"',
        LLAMA_ARG_MODEL="theirs",
        LLAMA_ARG_HOST="0.0.0.0",
        LLAMA_ARG_PORT="2",
        LLAMA_ARG_TOP_K="3",
    )
    assert (settings.model, settings.ckpt_dir) == (None, "mine")
    assert (settings.host, settings.port, settings.top_k) == ("127.0.0.2", 1, 3)
    assert caplog.messages[1].endswith("override: LLAMA_ARG_MODEL LLAMA_ARG_HOST LLAMA_ARG_PORT")


def test_variables_add_no_model_to_a_config_files_and_rename_no_upstreams(read):
    variables = {"LLAMA_ARG_MODEL": "x/b", "LLAMA_ARG_ALIAS": "a", "LLAMA_ARG_TOP_K": "3"}
    (model,) = read(config='models.a.model = "x/a"', **variables).models
    assert (model.model, model.top_k) == ("x/a", 3)
    assert read("--upstreams http://a", **variables).model is None


@pytest.mark.parametrize(
    ("name", "value", "logged"),
    [
        ("LLAMA_ARG_N_GPU_LAYERS", "99", "no effect"),
        ("LLAMA_ARG_NO_WEBUI", "", "no effect"),
        ("LLAMA_OFFLINE", "1", "no effect"),
        ("LLAMA_LOG_FILE", SECRET, "no effect"),
        ("LLAMA_ARG_NO_HOST", "1", "no effect"),
        ("LLAMA_ARG_CONNECT_CODE", SECRET, "no effect"),
        ("LLAMA_ARG_MODEL", "", "no effect"),
        ("LLAMA_ARG_PORT", "tcp://db:80", "WARNING: ignoring LLAMA_ARG_PORT: bad --port"),
        ("LLAMA_ARG_EMBEDDINGS", "yes", "must be one of on, enabled"),
        ("LLAMA_ARG_UI", "yes", "must be one of on, enabled"),
        ("LLAMA_ARG_ROPE_FREQ_BASE", "0", "no effect"),
        ("LLAMA_ARG_HF_FILE", "a.gguf", "needs the name"),
        ("LLAMA_ARG_CHAT_TEMPLATE_KWARGS", "{", "not valid JSON"),
        ("LLAMA_ARG_HOST", "/run/llama.sock", "WARNING: ignoring LLAMA_ARG_HOST"),
        ("LLAMA_ARG_HOST", "127.0.0.1,::1", "one address"),
        ("LLAMA_ARG_SSL_KEY_FILE", SECRET, "WARNING: ignoring LLAMA_ARG_SSL_KEY_FILE: .* no TLS"),
        ("LLAMA_API_KEY", "", "WARNING: ignoring LLAMA_API_KEY: it holds no key"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_named_and_stops_nothing(
    read, caplog, name, value, logged
):
    assert read(**{name: value}) == Settings()
    assert re.search(logged, caplog.text)


@pytest.mark.parametrize(
    ("value", "keys"),
    [
        (SECRET, (SECRET,)),
        (f"a, {SECRET},\r\n", ("a", SECRET)),
        ('"a,b",c', ("a,b", "c")),
        ("[a]", ("[a]",)),
        (" ", (" ",)),
    ],
)
@pytest.mark.parametrize("name", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY"])
def test_keys_in_a_variable_are_a_row_of_csv(read, name, value, keys):
    assert read(**{name: value}).api_key == keys


def test_keys_add_up_and_nothing_turns_those_of_the_environment_off(read, tmp_path):
    (tmp_path / "one").write_text("a")
    (tmp_path / "two").write_text("b")
    variables = {"LLAMA_API_KEY": SECRET, "LLAMA_ARG_API_KEY_FILE": "two"}
    assert read("--api-key c --api-key-file one", **variables).api_key == ("c", "a", SECRET, "b")
    assert read(config="api_key = []", **variables).api_key == (SECRET, "b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "keys").write_text("# ann\na,1 \n\n  # bob\nb#2", encoding, newline=newline)
    (tmp_path / "team.toml").write_text('api_key_file = "keys"')
    assert parse_flags(["--config", str(tmp_path / "team.toml")]).api_key == ("a,1", "b#2")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "no key"), (b"# a\n", "no key"), (b"caf\xe9\n", "UTF-8")],
)
def test_a_bad_key_file_never_leaves_the_server_open(read, tmp_path, content, message):
    if content is not None:
        (tmp_path / SECRET).write_bytes(content)
    with pytest.raises(FatalError, match=f"^bad --api_key_file: .*{message}"):
        read(f"--api_key a --api_key_file {SECRET}")
    with pytest.raises(FatalError, match=f"^bad LLAMA_ARG_API_KEY_FILE: .*{message}") as raised:
        read(LLAMA_ARG_API_KEY_FILE=SECRET)
    assert SECRET not in str(raised.value)
    assert read("--api_key a", LLAMA_ARG_API_KEY_FILE=SECRET).api_key == ("a",)
