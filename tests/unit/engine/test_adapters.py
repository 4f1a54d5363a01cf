"""How --lora and --model find an adapter, and which adapters are refused."""

import json
import shlex
import shutil

import pytest
from safetensors.torch import load_file, save_file

from llama_serve.command_line import parse_flags
from llama_serve.engine.startup.discover import find_model
from llama_serve.engine.startup.placement import Ranks
from llama_serve.errors import FatalError
from tests.support import models
from tests.support.adapters import Trainee
from tests.unit.engine.test_preview import has_weights, hub, publish_folder  # noqa: F401

TARGETS = ("q_proj", "down_proj")


def find(line):
    return find_model(parse_flags(shlex.split(line)), Ranks(1, 1))


def list_applied(line):
    return [(adapter.path, scale) for adapter, scale in find(line)[1].source.lora.adapters]


@pytest.fixture
def base(families):
    return families["llama2"]


@pytest.fixture
def write(base, tmp_path):
    def write(trained_on=base, **config):
        config = {"base_model_name_or_path": str(trained_on), "target_modules": TARGETS} | config
        return Trainee(trained_on).add_lora(TARGETS).save(tmp_path / "tuned", **config)

    return write


def test_the_flags_add_up_as_in_llama_server(tmp_path):
    line = """--lora a --lora 'b,"c,d"' --lora-scaled e:0.5,org/f:F16:2 --lora_scaled g -1"""
    settings = parse_flags(shlex.split(line))
    assert settings.lora == ("a", "b", "c,d")
    assert settings.lora_scaled == ("e:0.5", "org/f:F16:2", "g:-1")
    toml = (
        'model = "x/a"\nlora = "./a"\n[models.b]\nmodel = "x/b"\nlora_scaled = ["./c:2", "x/d:1"]'
    )
    (tmp_path / "team.toml").write_text(toml)
    first, second = parse_flags(["--config", str(tmp_path / "team.toml")]).models
    assert (first.lora, second.lora) == ((f"{tmp_path}/a",), ())
    assert second.lora_scaled == (f"{tmp_path}/c:2.0", "x/d:1.0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_adapter_as_the_model_brings_its_base(base, write, encoding):
    config = (adapter := write()) / "adapter_config.json"
    config.write_text(config.read_text().replace(",", ",\r\n"), encoding)
    files, _ = find(f"--model {adapter}")
    assert (files.name, files.folder) == ("tuned", base)
    flags = f"--lora-scaled {adapter}/adapter_model.safetensors:0.5,{adapter}:0"
    assert list_applied(f"--model {adapter} {flags}") == [(adapter, 1), (adapter, 0.5)]


def test_a_merged_model_beside_its_adapter_is_served_as_it_is(base, write):
    shutil.copytree(base, folder := write(), dirs_exist_ok=True)
    assert list_applied(f"--model {folder}") == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"peft_type": "IA3"}, "is a IA3 adapter"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        ({"alpha_pattern": {"[": 1}}, "cannot read .*adapter_config.json"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"base_model_name_or_path": None}, "names no base model"),
        (
            {"base_model_name_or_path": "/gone/base"},
            "is an adapter for /gone/base: .* not a folder",
        ),
    ],
)
def test_a_config_is_refused_in_one_line(write, config, message):
    with pytest.raises(FatalError, match=rf"\A.*{message}.*\Z"):
        find(f"--model {write(**config)}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"intermediate_size": 64},
            r"its .*0.mlp.down_proj.weight is \[72, 64\], and this model's",
        ),
        ({"num_hidden_layers": 4}, "it changes model.layers.3.* which this model lacks"),
        ({"num_hidden_layers": 2}, "it has nothing for model.layers.2"),
    ],
)
def test_an_adapter_for_another_base_is_named(base, write, tmp_path, changes, message):
    other = models.write_tiny("llama2", tmp_path / "other", **changes)
    with pytest.raises(
        FatalError, match=rf"tuned is an adapter for another model \({other}\): {message}"
    ):
        find(f"--model {base} --lora {write(other)}")


def test_a_gguf_adapter_must_fit_and_must_be_one(base, families, tmp_path):
    trainee = Trainee(base).add_lora(TARGETS)
    good, other = (trainee.save_gguf(tmp_path / f"{name}.gguf", name) for name in ("llama", "phi3"))
    assert list_applied(f"--model {base} --lora {good}") == [(good, 1)]
    wider = models.write_tiny("llama2", tmp_path / "wider", intermediate_size=200)
    for line, message in {
        f"--model {base} --lora {other}": "another model: its architecture is phi3",
        f"--model {wider} --lora {good}": "another model: its .*down_proj",
        f"--model {good}": "this file in --lora",
        f"--model {base} --lora {base}": "not a LoRA adapter",
        f"--model {base} --lora {tmp_path}/gone.gguf": "gone.gguf is no folder, file",
    }.items():
        with pytest.raises(FatalError, match=message):
            find(line)


def test_half_of_a_pair_is_refused(write):
    file = (adapter := write()) / "adapter_model.safetensors"
    save_file(
        {
            key: t.clone()
            for key, t in load_file(file).items()
            if "1.mlp.down_proj.lora_B" not in key
        },
        file,
    )
    with pytest.raises(FatalError, match=r"lacks the tensor lora_B of model\.layers\.1\.mlp"):
        find(f"--model {adapter}")


def test_a_transformers_worker_does_not_ignore_an_adapter(base, write, tmp_path):
    folder = shutil.copytree(base, tmp_path / "other")
    values = json.loads((folder / "config.json").read_text()) | {"hidden_act": "relu"}
    (folder / "config.json").write_text(json.dumps(values))
    assert find(f"--model {folder}")[1].kind == "causal"
    with pytest.raises(FatalError, match=r"cannot apply the adapter .*through transformers.*relu"):
        find(f"--model {folder} --lora {write()}")


@pytest.mark.parametrize("line", ["--model org/repo", "--model {base} --lora org/repo"])
def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(hub, base, write, line):  # noqa: F811
    hub.files = {path.name: path.read_bytes() for path in write().iterdir()}
    line = line.format(base=base)
    fetched = list_applied(line)
    hub.files = {}
    assert list_applied(f"{line} --offline") == fetched != []


@pytest.mark.parametrize("line", ["--model org/repo", "--model {base} --lora org/repo"])
def test_a_variant_is_refused_before_its_weights_are_fetched(hub, base, write, line):  # noqa: F811
    hub.files = {path.name: path.read_bytes() for path in write(use_dora=True).iterdir()}
    with pytest.raises(FatalError, match=r"^org/repo uses use_dora"):
        find(line.format(base=base))
    assert hub.events == ["adapter_config.json"]


def test_the_wrong_base_is_refused_before_its_weights_are_fetched(hub, base, write):  # noqa: F811
    publish_folder(hub, base, intermediate_size=64)
    with pytest.raises(FatalError, match="is an adapter for another model"):
        find(f"--model org/repo --lora {write()}")
    assert not has_weights(hub.events)
