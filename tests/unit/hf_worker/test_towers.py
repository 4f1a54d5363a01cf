"""Each kind of vision tower against transformers' whole model and Processor, and its loading."""

import codecs
import json
import random
import shutil
from itertools import zip_longest

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from llama_serve.config.settings import Settings
from llama_serve.errors import FatalError
from llama_serve.hf_worker.vision.loading import fast_dtype, load_tower, open_source
from llama_serve.hf_worker.vision.pixels import BadImageError
from tests.support import vision_models
from tests.support.hf_models import edit
from tests.support.vision_models import VISION_MODELS, make_image, oracle_inputs, oracle_rows

KINDS = ["idefics3", "qwen3_5", "gemma3", "gemma4"]
ODD_SIZES = [(1, 1), (2, 1), (1, 200), (199, 1), (3, 500), (301, 299)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return vision_models.VisionFolders(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda name: shutil.copytree(folders[name], tmp_path / name)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def load(folder, **settings):
    return load_tower(open_source(folder), Settings(threads=1, device="cpu", **settings))


def sizes(count, longest):
    rng = random.Random(0)
    return ODD_SIZES + [(rng.randint(2, longest), rng.randint(2, longest)) for _ in range(count)]


def processors_text(processor, image):
    """What the Processor puts in the place of the placeholder."""
    inputs = processor.image_processor([[image]], **getattr(processor, "images_kwargs", {}))
    return processor.replace_image_token(inputs, 0), inputs


def spelled(layout, row):
    return "".join(
        text + row * n for text, n in zip_longest(layout.texts, layout.runs, fillvalue=0)
    )


@pytest.mark.parametrize("name", [name for name in VISION_MODELS if "both-ways" not in name])
def test_rows_are_those_that_transformers_gives_its_text_model(folders, name):
    folder, images = folders[name], [make_image(0), make_image(1, 33, 170), make_image(2, 5, 4)]
    tower, markers = load(folder), VISION_MODELS[name].kind.image
    assert tower.markers.opening + tower.markers.placeholder + tower.markers.closing == markers
    expected = oracle_rows(folder, oracle_inputs(folder, markers * len(images), images))
    rows = torch.cat([tower.encode(image) for image in images])
    torch.testing.assert_close(rows, expected, atol=2e-4, rtol=1e-4)
    assert tower.try_out().shape[1:] == rows.shape[1:]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in [*KINDS, "smolvlm"]),
        ("idefics3", {"size": {"longest_edge": 70}}),  # no whole number of crops
        ("idefics3", {"size": {"longest_edge": 16}}),
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_5", {"size": None, "min_pixels": 600, "max_pixels": 5000}),  # as Qwen2-VL's are
    ],
)
def test_layouts_spell_the_processors_text(copy_of, name, changes):
    folder = copy_of(name)
    if changes:
        edit(folder / "preprocessor_config.json", **changes)
    tower, processor = load(folder), vision_models.load_processor(folder)
    row = getattr(processor.tokenizer, "image_token", processor.image_token)
    for size in sizes(60, 150):
        text, inputs = processors_text(processor, Image.new("RGB", size))
        layout = tower.lay_out(*size)
        if name == "qwen3_5" and text.count(row) > processor.image_processor.size.longest_edge / 64:
            continue  # transformers passes its own limit on such a strip.
        assert spelled(layout, row) == text, size
        grid = inputs.get("image_grid_thw")
        assert layout.grid == (None if grid is None else tuple(grid[0, 1:] // 2))


@pytest.mark.parametrize(
    ("name", "settings", "most"),
    [
        ("idefics3", {}, 40),
        ("idefics3", {"image_max_tokens": 30}, 28),
        ("idefics3", {"image_max_tokens": 1}, 4),
        ("idefics3", {"image_max_tokens": 999}, 40),
        ("idefics3", {"max_seq_len": 28}, 20),
        ("qwen3_5", {}, 48),
        ("qwen3_5", {"image_max_tokens": 1}, 1),
        ("qwen3_5", {"image_max_tokens": 5}, 5),
        ("qwen3_5", {"image_max_tokens": 100}, 100),
        ("qwen3_5", {"image_max_tokens": 100, "max_seq_len": 16}, 12),
        ("gemma3", {"image_max_tokens": 4}, 25),
        ("gemma4", {"image_max_tokens": 4}, 70),
        ("gemma4", {"image_max_tokens": 200, "max_seq_len": 150}, 70),
    ],
)
def test_any_size_takes_the_rows_that_were_laid_out_within_the_limit(folders, name, settings, most):
    tower, counts = load(folders[name], **settings), []
    strips = [] if name == "qwen3_5" else [(10_000, 1), (1, 10_000)]
    for size in [*sizes(3, 150), *strips, (800, 8), (200, 130), tower.largest_size]:
        counts.append(sum(tower.lay_out(*size).runs))
        assert len(tower.encode(Image.new("RGB", size, "grey"))) == counts[-1], size
    assert max(counts) == most


def test_gemma4_takes_the_largest_budget_that_is_allowed(folders):
    tower = load(folders["gemma4"], image_max_tokens=279)
    assert tower.lay_out(140, 100).runs == [140] == tower.lay_out(*tower.largest_size).runs


def test_the_default_limit_holds_a_preprocessor_that_allows_more(copy_of):
    folder = copy_of("qwen3_5")
    edit(folder / "preprocessor_config.json", size={"shortest_edge": 64, "longest_edge": 2**24})
    assert load(folder).lay_out(4000, 4000).grid == (64, 64)


def test_qwen_refuses_a_strip(folders):
    with pytest.raises(BadImageError, match="is 10000 by 1 pixels"):
        load(folders["qwen3_5"]).lay_out(10_000, 1)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def in_shards(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    edit(folder / "model.safetensors.index.json", weight_map=places)
    (folder / "model.safetensors").unlink()


def renamed(old, new):
    return lambda folder: rewrite(folder, lambda t: {k.replace(old, new): v for k, v in t.items()})


def with_text_quantized(folder):
    edit(folder / "config.json", quantization_config={"quant_method": "fp8"})
    to_fp8 = {True: torch.float8_e4m3fn, False: torch.float32}
    rewrite(folder, lambda t: {k: v.to(to_fp8["language_model" in k]) for k, v in t.items()})


def with_byte_order_marks(folder):
    for path in folder.glob("*config.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def with_code_of_its_own(folder):
    (folder / "own.py").write_text("raise SystemExit")
    config = json.loads((folder / "config.json").read_text())
    own = {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}}
    edit(folder / "config.json", vision_config=config["vision_config"] | own, **own)
    edit(folder / "preprocessor_config.json", auto_map={"AutoImageProcessor": "own.Processor"})


@pytest.mark.parametrize(
    "change",
    [
        in_shards,
        pytest.param(renamed("vision_tower.", "vision_tower.vision_model."), id="published names"),
        pytest.param(renamed("vision_tower.", "model.vision_tower."), id="the model's names"),
        with_text_quantized,
        with_byte_order_marks,
        with_code_of_its_own,
    ],
)
def test_other_forms_of_a_folder_load_and_are_not_needed_afterwards(folders, copy_of, change):
    change(folder := copy_of("gemma3"))
    tower = load(folder)
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert tower.encode(make_image(0)).equal(load(folders["gemma3"]).encode(make_image(0)))


@pytest.mark.parametrize(
    ("replacement", "complaint"),
    [
        (None, "lacks the vision tower's tensor visual.merger.norm.bias"),
        (torch.zeros(31), r"visual.merger.norm.bias has the shape \[31\], .* implies \[32\]"),
        (torch.zeros(32, dtype=torch.uint8), "visual.merger.norm.bias is U8"),
    ],
)
def test_a_bad_tensor_is_named(copy_of, replacement, complaint):
    folder, change = copy_of("qwen3_5"), {"model.visual.merger.norm.bias": replacement}
    rewrite(folder, lambda tensors: {k: v for k, v in (tensors | change).items() if v is not None})
    with pytest.raises(FatalError, match=complaint):
        load(folder)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3"])
def test_the_try_out_meets_a_fault_in_the_preprocessors_config(copy_of, name):
    edit((folder := copy_of(name)) / "preprocessor_config.json", image_mean=[0.5, 0.5])
    with pytest.raises(ValueError, match="mean must have 3 elements"):
        load(folder).try_out()


def test_a_family_without_a_pil_preprocessor_is_refused(copy_of):
    edit((folder := copy_of("gemma4")) / "config.json", model_type="gemma4_unified")
    with pytest.raises(FatalError, match="'gemma4_unified' is not supported"):
        load(folder)


@pytest.mark.parametrize("name", KINDS)
def test_bfloat16_gives_what_transformers_does_in_it(folders, name):
    folder, image = folders[name], make_image(0)
    model = type(vision_models.oracle_model(folder)).from_pretrained(folder, dtype=torch.bfloat16)
    inputs = oracle_inputs(folder, VISION_MODELS[name].kind.image, [image])
    pixels = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
    expected = model.get_image_features(**pixels).pooler_output[0]
    rows = load(folder, dtype="bfloat16").encode(image)
    assert rows.dtype == torch.bfloat16
    assert (rows - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_auto_takes_bfloat16_only_on_a_cpu_that_has_it(folders, copy_of, monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    rewrite(folder := copy_of("idefics3"), lambda t: {k: v.bfloat16() for k, v in t.items()})
    assert load(folder).try_out().dtype == (torch.bfloat16 if has_bfloat16 else torch.float32)
    assert load(folders["idefics3"]).try_out().dtype == torch.float32  # as it is stored


def test_a_dtype_that_the_cpu_emulates_gets_a_warning(folders, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    for dtype in ("auto", "float32", "bfloat16"):
        load(folders["idefics3"], dtype=dtype)
        assert ("may slow the vision tower" in caplog.text) == (dtype == "bfloat16")


def test_auto_keeps_gemma_out_of_float16_on_an_old_gpu(folders, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    overflows = [load(folders[name]).overflows_float16 for name in KINDS]
    dtypes = [fast_dtype(torch.device("cuda"), each) for each in overflows]
    assert dtypes == [torch.float16, torch.float16, torch.float32, torch.float32]
