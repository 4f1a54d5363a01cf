"""Which MTP heads are loaded. A model starts whatever is wrong with its head."""

import logging
import shutil
from dataclasses import replace

import gguf
import pytest
import torch

from llama_serve import plan
from llama_serve.config.settings import Settings
from llama_serve.engine.startup import loading, memory, warmup
from llama_serve.engine.startup.discover import FoundModel
from llama_serve.engine.startup.footprint import read_cost
from llama_serve.engine.startup.forecast import Machine, forecast
from llama_serve.engine.startup.mtp import _open_head, add_mtp_heads
from llama_serve.errors import FatalError
from llama_serve.layers.decoder import Decoder
from llama_serve.models.registry import open_model
from llama_serve.plan.headers import make_candidate, open_headers
from tests.models.failing_heads import FAULTS, warm_up_with_faults
from tests.support import drive, forks, mtp_heads


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return mtp_heads.write("qwen3_5_text", tmp_path_factory.mktemp("mtp"))


def start(path, **flags):
    """Return the model as it is before the warm-up, and its capacity."""
    settings, source = Settings(**flags), open_model(path)
    model = Decoder(source, drive.make_backend("reference"))
    cold = loading.ColdModel("tiny", settings, model, 0, None, None, "", 1)
    found = FoundModel("tiny", path, settings, source)
    (cold,) = add_mtp_heads([found], [cold], memory.NO_NEIGHBOURS)
    return cold, warmup.plan_capacities([(settings, model)], memory.NO_NEIGHBOURS)[0]


def test_a_heads_weights_and_kv_are_counted_unless_a_flag_turns_it_off(paths):
    whole, small = start(paths[0])[0], start(paths[0], quantize="int8")[0]
    tensors = mtp_heads.load_file(paths[0] / "model.safetensors")
    matrices = (t for key, t in tensors.items() if key.startswith("mtp.") and t.ndim == 2)
    assert whole.weight_bytes == sum(t.nbytes for t in matrices) > 1.5 * small.weight_bytes
    for flags in ({"no_mtp": True}, {"draft_tokens": 0}):
        plain, _ = start(paths[0], **flags)
        assert (plain.model.mtp, plain.weight_bytes) == (None, 0)
    (one_layer,) = plain.model.cache.block_bytes()
    assert whole.model.cache.block_bytes() == (2 * one_layer + 4 * mtp_heads.WIDTH,)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda t: [t.pop(key) for key in [*t] if "mtp" in key], "its files have none"),
        (lambda t: t.pop("mtp.norm.weight"), "lacks the tensor model.mtp.norm.weight"),
        (lambda t: t.update({"mtp.fc.weight": torch.ones(3, 3)}), "has shape [3, 3]"),
        (lambda t: t.update({"mtp.norm.weight": torch.ones(96).long()}), "is I64"),
    ],
)
def test_a_missing_or_damaged_head_is_left_out(paths, tmp_path, caplog, edit, reason):
    mtp_heads.edit_tensors(folder := shutil.copytree(paths[0], tmp_path / "model"), edit)
    with caplog.at_level(logging.INFO):
        assert start(folder)[0].model.mtp is None
    assert reason in caplog.text


@pytest.mark.parametrize("flags", [{"max_seq_len": 16_384}, {}])
def test_a_head_gives_way_to_the_context(paths, monkeypatch, caplog, flags):
    """The model's KV for its whole context takes 8 MiB, and the head's would take as much again."""
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 12 * 2**20)
    flags = flags | {"memory_fraction": 1.0, "max_batch_size": 1}
    cold, capacity = start(paths[0], **flags)
    assert cold.model.mtp is None
    assert capacity == start(paths[0], no_mtp=True, **flags)[1]
    assert "without its MTP head: it does not fit in memory" in caplog.text
    assert start(paths[0], **flags | {"max_seq_len": 1024})[0].model.mtp


@pytest.mark.parametrize(
    ("free_mib", "flags", "has_head"),
    [
        (64, {}, True),
        (64, {"quantize": "int8"}, True),
        (64, {"no_mtp": True}, False),
        (12, {}, False),
    ],
)
def test_the_plan_counts_a_head_as_a_start_does(paths, monkeypatch, free_mib, flags, has_head):
    monkeypatch.setattr("llama_serve.engine.startup.forecast.PROCESS_BYTES", 0)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: free_mib * 2**20)
    flags = flags | {"memory_fraction": 1.0, "max_batch_size": 1, "backend": "reference"}
    cold, capacity = start(paths[0], **flags)
    settings = Settings(model=str(paths[0]), **flags)
    model = make_candidate(settings, open_headers(settings, 1))
    sized, bare = (
        forecast([each], Machine(1, free_mib * 2**20))[0]
        for each in (model, replace(model, head=None))
    )
    assert bool(cold.model.mtp) == has_head
    assert sized.parts[0].weights - bare.parts[0].weights == cold.weight_bytes
    assert sized.parts[0].cost == read_cost(cold.model.cache)
    assert sized.context == capacity.max_seq_len


def test_the_plan_counts_a_head_from_a_config_alone(paths, tmp_path, capsys):
    shutil.copy(paths[0] / "config.json", tmp_path)
    printed = []
    for path in (paths[0], tmp_path):
        assert plan.main(f"--cards 8,8 -ts 3,1 --quantize int8 -m {path}".split()) == 0
        printed.append(capsys.readouterr().out.partition(" on GPUs")[2])
    assert "with its MTP head" in printed[0] == printed[1]


@pytest.mark.parametrize(("num_ranks", "shares"), [(1, [1]), (3, [1, 1, 0])])
def test_a_head_that_fails_to_warm_up_is_dropped_on_all_ranks(paths, num_ranks, shares):
    arguments = paths[0], shares
    if num_ranks > 1:
        sound, *failed = forks.on_ranks(num_ranks, warm_up_with_faults, arguments)
    else:
        sound, *failed = warm_up_with_faults(arguments)
    assert (sound.heads, sound.warnings) == (shares, [])
    for outcome, fault in zip(failed, FAULTS, strict=True):
        (warning,) = outcome.warnings
        assert "without an MTP head" in warning
        assert fault in warning
        assert outcome.heads == [0] * num_ranks
        assert outcome.reply == sound.reply


def test_a_head_is_refused_to_a_pipeline(paths):
    found = FoundModel("tiny", paths[0], Settings(), open_model(paths[0]))
    with pytest.raises(FatalError, match="does not run with --pipeline"):
        _open_head(found, replace(drive.ALONE, num_stages=2))


def copy_gguf(source, target, is_kept, **changes):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "qwen35")
    for key, field in reader.fields.items():
        if key.startswith("qwen35."):
            value = changes.get(key.removeprefix("qwen35."), field.contents())
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        if is_kept(tensor.name):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_head_is_found_in_a_gguf_file_beside_its_own_model(paths, tmp_path, caplog):
    model, head = tmp_path / "Tiny-9B-Q4_K_M.gguf", tmp_path / "mtp-Other-4B-Q8_0.gguf"
    copy_gguf(paths[1], model, lambda n: "blk.2." not in n, block_count=2, nextn_predict_layers=0)
    copy_gguf(paths[1], head, lambda name: "blk.2." in name)
    assert start(model)[0].model.mtp is None
    assert start(model, model_draft=str(head))[0].model.mtp
    head = head.rename(tmp_path / "mtp-Tiny-9B-Q8_0.gguf")
    apart, inside = start(model)[0], start(paths[1])[0]
    assert apart.weight_bytes == inside.weight_bytes > 0
    assert torch.equal(apart.model.mtp.norm.weight, inside.model.mtp.norm.weight)
    head.write_bytes(head.read_bytes()[:-100])
    assert start(model)[0].model.mtp is None
    assert head.name in caplog.text
