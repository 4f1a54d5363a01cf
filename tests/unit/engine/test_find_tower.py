"""Which models get a vision tower, from which file, and when it is left out."""

import re
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llama_serve import plan
from llama_serve.api.core import model_loader
from llama_serve.api.core.model_loader import ModelLoader, describe_unloaded
from llama_serve.command_line import parse_flags
from llama_serve.engine.startup import memory, placement, tower_memory
from llama_serve.engine.startup.discover import find_decoders, locate_and_log
from llama_serve.engine.startup.footprint import Footprint
from llama_serve.engine.startup.placement import Ranks
from llama_serve.errors import FatalError, LoadError
from llama_serve.files.gguf_names import pick_mmproj, pick_own_mmproj
from llama_serve.ipc.messages import Failed, Load, Loaded, Ready, TowerFiles
from llama_serve.layers.source import ModelSource
from llama_serve.models import qwen3
from tests.support import drive, real_shapes, tiny_gguf
from tests.support.text_folders import write_folder
from tests.support.vision_models import write_vision_model
from tests.unit.engine.test_preview import hub  # noqa: F401

GIB = 2**30
WIDTH = tiny_gguf.WIDE["hidden_size"]
ONE = Ranks(1, 1)


@pytest.fixture(autouse=True)
def _roomy_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name in ("available_memory_bytes", "total_memory_bytes"):
        monkeypatch.setattr(tower_memory, name, lambda: 64 * GIB)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model("gemma3", tmp_path_factory.mktemp("towers") / "gemma3")


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_gguf.write_tiny("gemma3_text", tmp_path_factory.mktemp("gemma"), ["Q8_0"])


def write_mmproj(path, projector="gemma3", width=WIDTH, has_vision=True, tensor="v.post_ln.weight"):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(has_vision)
    writer.add_clip_projector_type(projector)
    writer.add_vision_projection_dim(width)
    writer.add_tensor(tensor, np.ones((256, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tower_of(line):
    return locate_and_log(parse_flags(shlex.split(line)), ONE)[0].tower


def test_a_folder_is_its_own_tower_unless_flags_or_missing_tensors_say_otherwise(
    folder, tmp_path, caplog
):
    assert tower_of(f"-m {folder}") == TowerFiles(str(folder))
    assert tower_of(f"-m {folder} --no-mmproj") is None
    weights = shutil.copytree(folder, tmp_path / "tuned") / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items() if "language" in k}, weights)
    assert tower_of(f"-m {weights.parent}") is None
    unprocessed = shutil.ignore_patterns("*processor_config.json")
    assert tower_of(f"-m {shutil.copytree(folder, tmp_path / 'bare', ignore=unprocessed)}") is None
    assert not caplog.messages
    assert tower_of(f"-m {folder} --device cuda:1") is None  # It is not on the ranks.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"has_vision": False}, "has no vision tower"),
        ({"projector": "pixtral"}, "the projector type 'pixtral'; supported: .*gemma3"),
        ({"projector": "gemma4v"}, "another model: its projector type is gemma4v"),
        ({"width": 48}, f"another model: its embeddings are 48 wide, and this model's {WIDTH}"),
        ({"projector": "qwen3vl_merger", "tensor": "v.deepstack.5.fc1.weight"}, "deepstack"),
    ],
)
def test_an_unsuitable_mmproj_stops_the_start_only_if_a_flag_names_it(
    gemma, tmp_path, monkeypatch, caplog, options, message
):
    model = shutil.copy(gemma, tmp_path)
    path = write_mmproj(tmp_path / "mmproj.gguf", **options)
    with pytest.raises(FatalError, match=f"^bad --mmproj: {path} .*{message}"):
        tower_of(f"-m {model} -mm {path}")
    assert tower_of(f"-m {model}") is None
    monkeypatch.setenv("LLAMA_ARG_MMPROJ", str(path))
    assert tower_of(f"-m {gemma}") is None
    assert caplog.text.count(f"model serves text alone: {path}") == 2


def test_files_in_the_wrong_place_are_explained(gemma, folder, tmp_path):
    path, cut = write_mmproj(tmp_path / "mmproj.gguf"), tmp_path / "cut.gguf"
    cut.write_bytes(path.read_bytes()[:-1000])
    for line, message in {
        f"-m {gemma} -mm {tmp_path}/none.gguf": "none.gguf is missing",
        f"-m {gemma} -mm {cut}": "cut.gguf is truncated",
        f"-m {gemma} -mm {gemma}": "not an mmproj file: its architecture is 'gemma3'",
        f"-m {folder} -mm {path} --device cuda:1": "runs through transformers .*--device cuda:1",
        f"-m {path}": "name it in --mmproj, and its model in --model",
    }.items():
        with pytest.raises(FatalError, match=message):
            tower_of(line)


def test_a_model_that_is_not_loaded_yet_is_listed_as_its_load_will_find_it(folder, gemma, tmp_path):
    for name, projector in [("seeing", "gemma3"), ("unsupported", "pixtral")]:
        (tmp_path / name).mkdir()
        shutil.copy(gemma, tmp_path / name)
        write_mmproj(tmp_path / name / "mmproj-F16.gguf", projector)
    seeing = [folder, tmp_path / "seeing", f"{gemma} -mm {tmp_path}/seeing/mmproj-F16.gguf"]
    for model in [*seeing, gemma, tmp_path / "unsupported", f"{folder} --no-mmproj"]:
        listed = describe_unloaded(parse_flags(shlex.split(f"-m {model}")))
        assert listed.sees_images == bool(tower_of(f"-m {model}")) == (model in seeing)


def test_a_local_mmproj_is_found_beside_its_model_or_named(gemma, tmp_path):
    (tmp_path / "one").mkdir()
    shutil.copy(gemma, tmp_path / "one")
    path = write_mmproj(tmp_path / "one" / "mmproj-F16.gguf")
    (listed,) = parse_flags(["--models_dir", str(tmp_path)]).models
    assert locate_and_log(listed, ONE)[0].tower == TowerFiles(str(path))
    assert tower_of(f"-m {gemma}") is None
    assert tower_of(f"-m {gemma} -mm {path}") == TowerFiles(str(path), is_required=True)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a-4b-UD-Q4_K_XL a-4b-Q8_0 mmproj-F32 mmproj-F16", "mmproj-F16"),
        ("a-4b-q4_0 mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("a-4b.i1-Q4_K_M b-4b.Q8_0 a-4b.mmproj-f16 b-4b.mmproj-Q8_0", "a-4b.mmproj-f16"),
        ("a-4b-Q8_0 a-4b-tuned-Q8_0 mmproj-a-4b-f16", "mmproj-a-4b-f16"),
        ("a-4b-Q8_0 b-4b-Q8_0 mmproj-F16", None),
        ("a-4b-Q8_0 mmproj-b-4b-F16", None),
        ("Qwen3.5-27B-Q8_0 mmproj-Qwen3.6-27B-F16", None),
    ],
)
def test_names_pair_a_local_model_only_with_its_own_mmproj(names, expected):
    files = [Path("/models", f"{name}.gguf") for name in names.split()]
    found = pick_own_mmproj(files, files[0])
    assert (found and found.stem) == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("m-Q4_K_M", "mmproj-Q8_0"),
        ("m-F16", "mmproj-BF16"),
        ("F32/m-F32-00001-of-00002", "mmproj-F32"),
        ("own/m-Q4_0", "own/mmproj-F32"),
    ],
)
def test_a_repositorys_mmproj_is_the_nearest_in_folder_and_then_in_bits(model, expected):
    names = "mmproj-F32 mmproj-F16 mmproj-BF16 mmproj-Q8_0 own/mmproj-F32 other/mmproj-Q4_0"
    files = [Path(f"{name}.gguf") for name in names.split()]
    assert pick_mmproj(files, Path(f"{model}.gguf")) == Path(f"{expected}.gguf")


def publish(hub, model, mmproj):  # noqa: F811
    hub.files = {"sub/m-Q8_0.gguf": model.read_bytes(), "mmproj-F16.gguf": mmproj.read_bytes()}


def test_a_repositorys_mmproj_is_fetched_once(hub, gemma, tmp_path, caplog):  # noqa: F811
    publish(hub, gemma, write_mmproj(tmp_path / "mmproj.gguf"))
    assert tower_of("-hf org/repo:Q8_0 --no-mmproj") is None  # as an earlier release left the cache
    assert tower_of("-hf org/repo:Q8_0 --offline") is None
    assert hub.events == ["sub/m-Q8_0.gguf"] and not caplog.messages

    tower = tower_of("-hf org/repo:Q8_0")
    assert Path(tower.path).read_bytes() == hub.files["mmproj-F16.gguf"] and not tower.is_required
    hub.logins.clear()
    assert tower_of("-hf org/repo:Q8_0") == tower_of("-hf org/repo --offline") == tower
    assert not hub.logins


def test_an_mmproj_that_is_of_no_use_is_not_fetched(hub, gemma, tmp_path, caplog):  # noqa: F811
    publish(hub, gemma, write_mmproj(tmp_path / "mmproj.gguf", "pixtral"))
    assert tower_of("-hf org/repo:Q8_0") is None
    assert "text alone: org/repo/mmproj-F16.gguf has the projector type" in caplog.text

    hub.files["l-F16.gguf"] = tiny_gguf.write_tiny("llama2", tmp_path / "l", ["F16"]).read_bytes()
    tower_of("-hf org/repo:F16 --no-mmproj")
    hub.logins.clear()
    assert tower_of("-hf org/repo:F16") is None
    assert hub.events == ["sub/m-Q8_0.gguf", "l-F16.gguf"] and not hub.logins


def test_a_failed_download_is_a_warning(hub, gemma, tmp_path, monkeypatch, caplog):  # noqa: F811
    def fail(*_, **__):
        raise OSError("No space left on device")

    publish(hub, gemma, write_mmproj(tmp_path / "mmproj.gguf"))
    tower_of("-hf org/repo:Q8_0 --no-mmproj")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    assert tower_of("-hf org/repo:Q8_0") is None
    assert "serves text alone" in caplog.text and "No space left" in caplog.text


def test_a_download_by_name_has_the_processors_files(hub, folder):  # noqa: F811
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files |= {"onnx/model.onnx": b"", "onnx/config.json": b"{}"}
    fetched = {path.name for path in Path(tower_of("-hf org/repo").path).iterdir()}
    assert fetched == {path.name for path in folder.iterdir()}


def test_an_adapter_for_the_tower_is_not_applied_silently(folder, tmp_path, caplog):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": "no pattern"}
    write_folder(tmp_path, {"adapter_config.json": config})
    text = "base_model.model.model.language_model.layers.0.mlp.down_proj"
    tensors = {f"{text}.lora_A.weight": (2, 150), f"{text}.lora_B.weight": (72, 2)}
    for extra in ({}, {"base_model.model.model.vision_tower.fc1.lora_A.weight": (2, 32)}):
        shapes = tensors | extra
        save_file(
            {k: torch.ones(v) for k, v in shapes.items()}, tmp_path / "adapter_model.safetensors"
        )
        assert tower_of(f"-m {folder} --lora {tmp_path}")
        assert ("are not applied" in caplog.text) == bool(extra)


def towers_at_start(line):
    """Whether each model gets a tower."""
    sent = []
    pipe = SimpleNamespace(send=sent.append, receive=Loaded)
    find_decoders(parse_flags(shlex.split(line)), drive.ALONE, pipe)
    return [bool(load.tower) for load in sent]


@pytest.fixture
def card(monkeypatch):
    """A GPU of 8 GiB, of which `free` is free."""
    card = SimpleNamespace(total_memory=8 * GIB, free=8 * GIB, major=9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(
        memory, "read_gpu_memory", lambda _: memory.GpuMemory(card.total_memory, card.free, 0)
    )
    return card


def tokens_in(num_bytes, folder):
    """The context whose cache takes this much, by the estimate that places models."""
    settings = parse_flags(["-m", str(folder), "--kv_cache_tokens", "16"])
    source = locate_and_log(settings, ONE)[1].source
    part = Footprint.of(settings, source, drive.ALONE.shard, torch.float32, 1, is_gpu=False)

    def count_bytes(tokens):
        return sum(part.count_context_bytes(settings, tokens))

    return int(num_bytes / (count_bytes(2**21) - count_bytes(2**20)) * 2**20)


def test_the_context_of_the_flags_goes_before_a_tower_on_a_gpu(card, folder, tmp_path, caplog):
    """A step and the tower's worker take 3.4 GiB, so the caches of all models may have 4.6."""
    small, large = (f"--kv_cache_tokens {tokens_in(n * GIB, folder)}" for n in (3, 5))
    assert towers_at_start(f"-m {folder} {small}") == [True]
    assert towers_at_start(f"-m {folder} {large}") == [False]
    assert "gemma3 serves text alone: cuda:0 is about 0.3" in caplog.text
    assert towers_at_start(f"-m {folder} {large} --no-mmproj-offload") == [True]

    config = tmp_path / "two.toml"
    config.write_text(f'models.a.model = "{folder}"\nmodels.b.model = "{folder}"')
    assert towers_at_start(f"--config {config} {small}") == [False, False]

    card.free = 5 * GIB  # What holds the rest stays at the start, but may be unloaded later.
    assert towers_at_start(f"-m {folder} {small}") == [False]
    assert tower_of(f"-m {folder} {small} --load on_demand")
    assert not tower_of(f"-m {folder} {large} --load on_demand")


@pytest.mark.parametrize(("split", "has_tower"), [("0,1", True), ("1,0", False)])
def test_a_tower_competes_only_with_the_first_cards_share(
    card, folder, monkeypatch, capsys, split, has_tower
):
    flags = ["-m", str(folder), "-ts", split, "-c", str(tokens_in(5 * GIB, folder))]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(placement, "choose_device", mock.Mock())
    assert bool(locate_and_log(parse_flags(flags), Ranks(2, 2), [])[0].tower) == has_tower
    assert plan.main(["--cards", "8,8", *flags]) == 0
    note = "its vision tower takes 1.6 GiB of the first GPU" if has_tower else "text alone: cuda:0"
    assert note in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--draft_model", "-md"])
def test_a_draft_model_goes_before_a_tower(card, folder, tmp_path, capsys, flag):
    """Beside the tower, the card has 4.6 GiB. The context takes 3, and the draft model 2.5."""
    values = real_shapes.QWEN3_14B | {"num_hidden_layers": 1, "vocab_size": 96_000}
    draft = ModelSource.random(qwen3.FAMILY, qwen3.Config(**values), torch.bfloat16)
    line = f"-m {folder} --kv_cache_tokens {tokens_in(3 * GIB, folder)}"
    assert towers_at_start(line) == [True]
    with mock.patch("llama_serve.engine.startup.draft.open_model", return_value=draft):
        assert towers_at_start(f"{line} {flag} {folder}") == [False]
    assert towers_at_start(f"{line} {flag} {folder}") == [True]  # Both fit.

    bare = real_shapes.write_config(tmp_path / "draft", "qwen3", values)
    assert plan.main(f"--cards 8.8 {line} {flag} {bare}".split()) == 0
    printed = capsys.readouterr().out
    assert "text alone" in printed
    assert "its draft model takes" in printed


def test_the_plans_cache_is_smaller_beside_a_tower_on_the_gpu(folder, capsys):
    def count_tokens(flags):
        assert plan.main(f"--cards 6 -m {folder} -c 500000 -np 1024 {flags}".split()) == 0
        return int(re.search(r"KV cache of (\d+)", capsys.readouterr().out)[1])

    alone = count_tokens("--no-mmproj")
    assert count_tokens("") < 0.8 * alone
    assert count_tokens("--mmproj_device cpu") == alone


def test_a_small_host_leaves_out_a_tower_unless_it_is_asked_for(gemma, tmp_path, monkeypatch):
    model, path = shutil.copy(gemma, tmp_path), write_mmproj(tmp_path / "mmproj.gguf")
    assert towers_at_start(f"-m {model}") == [True]
    monkeypatch.setattr(tower_memory, "available_memory_bytes", lambda: GIB)
    assert towers_at_start(f"-m {model}") == [False]
    assert towers_at_start(f"-m {model} -mm {path}") == [True]


@pytest.mark.parametrize(
    ("is_required", "can_evict", "starts"), [(0, 0, True), (1, 0, False), (0, 1, False)]
)
def test_a_later_model_gives_up_its_tower_as_a_last_resort(
    folder, monkeypatch, is_required, can_evict, starts
):
    running = []

    def start_tower(load, *_):
        running.extend([load.tower] if load.tower else [])
        return load.tower and SimpleNamespace(close=running.clear)

    def ask(order):
        return Failed("no room", lacks_room=True) if running else mock.Mock(Ready)

    monkeypatch.setattr(model_loader, "start_tower", start_tower)
    monkeypatch.setattr(ModelLoader, "make_decoder", lambda *given: ("loaded", given[4]))
    load = Load("m", str(folder), tower=TowerFiles(str(folder), is_required))
    found = model_loader.Found(load, parse_flags([]), mock.Mock())
    loader = ModelLoader(SimpleNamespace(ask=ask), 0, print)
    with nullcontext() if starts else pytest.raises(LoadError, match="no room"):
        assert loader.load(found, False, can_evict, bool) == ("loaded", None)
    assert not running
