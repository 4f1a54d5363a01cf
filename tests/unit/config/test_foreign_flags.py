"""llama-server's and vLLM's flags, as flags and as keys of the config file."""

import shlex

import pytest

from llama_serve.command_line import parse_flags
from llama_serve.config.llama_cpp_flags import hide_secrets
from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError

SECRET = "hf_s3cret"
QWEN_YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'


def parse(line):
    return parse_flags(shlex.split(line))


@pytest.fixture
def read(tmp_path):
    def read(toml, flags=""):
        (tmp_path / "team.toml").write_text(toml)
        return parse(f"--config {tmp_path / 'team.toml'} {flags}")

    return read


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--offline -hft t", {"offline": True, "hf_token": "t"}),
        ("--no-ui --no-slots", {"ui": False, "slots": False}),
        ("--no-webui --port 1", {"ui": False, "port": 1}),
        ("--no-ui --webui --no-slots --slots", {}),
        ("-cmoe -ncmoe 3 --n-cpu-moe 12", {"cpu_moe": True, "n_cpu_moe": 12}),
        ("--cpu_moe --cpu-moe false -ncmoe -1 -ctk", {}),
        ("-ctk q8_0 --kv_dtype auto", {}),
        ("-mm f --no-mmproj", {"mmproj": "f", "no_mmproj": True}),
        ("--no-mmproj-auto", {"no_mmproj": True}),
        ("--no-mmproj-auto --mmproj f", {"mmproj": "f"}),
        ("--no-mmproj --mmproj-auto --image-max-tokens -1 --image-min-tokens 9 --media-path p", {}),
        (
            "--no-mmproj-offload --image-max-tokens 9",
            {"mmproj_device": "cpu", "image_max_tokens": 9},
        ),
        ("--no-mmproj-offload --mmproj-offload", {}),
        ("-mmdev none", {"mmproj_device": "cpu"}),
        ("--mmproj-device CUDA1", {"mmproj_device": "cuda:1"}),
        ("-ts 1,1 --tensor-split 3/1 --port 1", {"tensor_split": "3/1", "port": 1}),
        ("--tensor_split=-1,x", {"tensor_split": "-1,x"}),
        ("-ts", {"tensor_split": ""}),
        ("--ui false", {"ui": False}),
        ("--tensor-parallel-size 2", {"tensor_parallel_size": 2, "ranks": 2}),
        ("-tp 2 -pp 3", {"tensor_parallel_size": 2, "pipeline": 3, "ranks": 6}),
        ("--typical 0.5 --top-nsigma 2", {"typical_p": 0.5, "top_n_sigma": 2}),
        ("--repeat-last-n 0 --dry-base 0.5", {"repeat_last_n": 0}),
        ("--rope-freq-base 0 --rope-freq-scale 0.0 --yarn-orig-ctx 0 --yarn-ext-factor -1", {}),
        (
            f"--rope-scaling '{QWEN_YARN}'",
            {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 32768},
        ),
    ],
)
def test_what_a_flag_sets(line, expected):
    assert parse(line) == Settings(**expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a,b", "--", "none "], ("a,b", "--", "none ")),
        ([r"\n", r"\\n", r"\x41\q"], ("\n", r"\n", r"A\q")),
        (["a", "none"], ()),
        (["a", "none", "b"], ("b",)),
    ],
)
def test_dry_sequence_breakers_add_up_as_in_llama_server(values, expected):
    words = [word for value in values for word in ("--dry-sequence-breaker", value)]
    assert parse_flags(words).dry_sequence_breakers == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--reasoning maybe", "bad --reasoning: .* on or off"),
        ("-mmu u", "download the file, and name it in --mmproj"),
        ("-mmdev Vulkan0", "bad --mmproj_device"),
        ("-mm f --models_dir .", "--mmproj belongs to one model"),
        ("-mm f --upstreams http://127.0.0.1:1", "--mmproj has no effect beside --upstreams"),
        ("-tp 2 --ranks 4", "give one of them"),
        ("--rope-scale 2 --rope-freq-scale 0.5", "give one of them"),
        ("--rope-scale 0", "bad --rope_scale"),
        ("--rope-scaling dynamic", "bad --rope_scaling: .* none, linear or yarn"),
        ("--rope-scaling '{yarn}'", "bad --rope_scaling: it is not valid JSON"),
        ("""--rope-scaling '{"mscale": 1}'""", "unknown key 'mscale'"),
        ("--xtc-probability 2", "bad --xtc_probability"),
        ("--dry-sequence-breaker", "needs a value"),
        ("--dry-sequence-breakers a,b", "bad --dry_sequence_breakers: it is not valid JSON"),
        ("""--dry-sequence-breakers '[""]'""", "bad --dry_sequence_breakers"),
    ],
)
def test_a_bad_value_is_named(line, message):
    with pytest.raises(FatalError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("word", "variables"),
    [("on", {"enable_thinking": True}), ("0", {"enable_thinking": False}), ("auto", {})],
)
def test_reasoning_sets_the_templates_variable(word, variables):
    settings = parse(f"""-rea {word} --chat-template-kwargs '{{"a": 1}}'""")
    assert settings.chat_template_kwargs == {"a": 1} | variables


def test_an_mmproj_is_one_models_and_lies_relative_to_the_file(read, tmp_path):
    toml = """
        model = "x/a"
        mmproj = "a.gguf"
        no_mmproj = true
        models.plain = {model = "x/b"}
        models.own = {model = "x/c", mmproj = "c.gguf"}
    """
    found = [(model.mmproj, model.no_mmproj) for model in read(toml).models]
    assert found == [(f"{tmp_path}/a.gguf", True), (None, True), (f"{tmp_path}/c.gguf", False)]


def test_a_table_overrides_reasoning_in_either_spelling(read):
    toml = """
        reasoning = false
        models.plain = {model = "x/a"}
        models.auto = {model = "x/a", reasoning = "auto"}
        models.by_variable = {model = "x/a", chat_template_kwargs = {enable_thinking = true}}
    """
    thinks = [model.chat_template_kwargs.get("enable_thinking") for model in read(toml).models]
    assert thinks == [False, None, True]


@pytest.mark.parametrize(
    ("line", "kv_dtype", "warning"),
    [
        ("-ctk q8_0 --cache-type-v Q8_0", "int8", None),
        ("--kv-cache-dtype auto", "auto", None),
        ("-ctk q4_0 -ctv q8_0", "int8", "int8 keys and values, in place of -ctk q4_0"),
        ("-ctk q8_0 -ctv f16", "int8", "int8 keys and values, in place of -ctv f16"),
        ("--kv_cache_dtype=fp8_e4m3", "int8", "in place of --kv-cache-dtype fp8_e4m3"),
        ("-ctk q8_0 -ctk f32", "auto", "the type of --dtype, in place of -ctk f32"),
    ],
)
def test_a_cache_type_gets_the_nearest_that_we_have(line, kv_dtype, warning, caplog):
    assert parse(line) == Settings(kv_dtype=kv_dtype)
    assert [message.endswith(warning) for message in caplog.messages] == [True] * bool(warning)


def test_variables_choose_the_cache_type_and_the_experts_place(monkeypatch, caplog):
    variables = {"CACHE_TYPE_K": "iq4_nl", "CACHE_TYPE_V": "q8_0", "CPU_MOE": "1", "N_CPU_MOE": "7"}
    for name, value in variables.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert parse("") == Settings(kv_dtype="int8", cpu_moe=True, n_cpu_moe=7)
    (message,) = caplog.messages
    assert message.endswith("int8 keys and values, in place of LLAMA_ARG_CACHE_TYPE_K's type")
    monkeypatch.setenv("LLAMA_ARG_CACHE_TYPE_V", "f16")
    assert parse("").kv_dtype == "int8"
    assert parse("-ctk f16 -ncmoe 2") == Settings(cpu_moe=True, n_cpu_moe=2)


def test_the_flags_are_config_keys_too(read):
    toml = """
        ranks = 8
        ui = false
        offline = true
        hf-token = "t"
        [models.a]
        model = "x/a"
        rope-scale = 2
        dry_sequence_breakers = [",", "\\n"]
    """
    settings = read(toml, "-tp 2")
    (model,) = settings.models
    assert (settings.ranks, settings.ui, model.offline, model.hf_token) == (2, False, True, "t")
    assert (model.rope_scale, model.dry_sequence_breakers) == (2, (",", "\n"))


@pytest.mark.parametrize("flag", ["-hft ", "--hf-token ", "--hf_token=", "--api-key "])
def test_a_secret_is_hidden_from_the_ranks_command_lines(flag):
    words = hide_secrets(f"--port 1 {flag}{SECRET} -m a".split())
    assert " ".join(words) == f"--port 1 {flag}*** -m a"


def test_an_error_does_not_quote_a_bad_token():
    with pytest.raises(FatalError, match=r"^bad --hf_token") as raised:
        parse_flags(["--hf-token", f"{SECRET}\n"])
    assert SECRET not in str(raised.value)
