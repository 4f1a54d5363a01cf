import logging
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from llama_serve.config.settings import Settings
from llama_serve.engine.startup.backend import choose_dtype
from llama_serve.engine.startup.fit import announce_weights
from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import read_header
from llama_serve.models.registry import open_model
from llama_serve.quant.format import STORED_DTYPES, Quantized
from llama_serve.quant.ggml import can_decode, decode, find_format
from llama_serve.quant.ggml_blocks import UNPACKERS
from llama_serve.weights.locate import locate
from tests.models.on_ranks import TEXT
from tests.support import drive, forks, models
from tests.support.tiny_gguf import OTHERS, WIDE, Type, open_quantized, write, write_tiny
from tests.unit.weights import on_ranks

# tests/models/test_contract.py has every family. These are wide enough for K-quants.
NAMES = ["llama2", "code-llama", "llama3.2", "mistral", "qwen2", "qwen3", "I-quants"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    others = write_tiny("llama2", root / "others", OTHERS)
    return {name: write_tiny(name, root / name) for name in NAMES[:-1]} | {"I-quants": others}


@pytest.fixture(scope="module")
def paths(files):
    return [files["mistral"].with_name("dense"), *files.values()]


@pytest.fixture(scope="module")
def alone(paths):
    return on_ranks.compute(paths)


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{} ranks".format)
def results(request, paths, alone):
    if request.param == 1:
        return alone
    return forks.on_ranks(request.param, on_ranks.compute_together, paths)


def assert_like_transformers(logits, file):
    expected = models.oracle_logits(file.with_name("dense"), tuple(TEXT))
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_mixture_of_every_type_gives_transformers_logits(results, files, name):
    for backend in drive.BACKENDS:
        assert_like_transformers(results[str(files[name]), backend], files[name])


def test_quantizing_gives_the_same_logits_on_any_number_of_ranks(results, alone, files):
    dense = files["mistral"].with_name("dense")
    key = str(dense), "reference"
    torch.testing.assert_close(results[key], alone[key], atol=3e-4, rtol=0)
    assert not torch.allclose(results[key], models.oracle_logits(dense, tuple(TEXT)), atol=0.01)


@pytest.mark.parametrize("type", Type, ids=lambda type: type.name)
def test_random_blocks_decode_as_the_gguf_package_decodes_them(type):
    size = 9 * gguf.GGML_QUANT_SIZES[type][1]
    data = np.random.default_rng(0).integers(0, 256, (40, size), np.uint8)
    with np.errstate(all="ignore"):
        try:
            expected = torch.from_numpy(gguf.dequantize(data, type))
        except NotImplementedError:
            assert not can_decode(type.name)
            return
        assert can_decode(type.name)
        ours = decode(data, type.name)

    assert isinstance(ours, Quantized) == (type.name not in STORED_DTYPES)
    values = ours.dequantize() if isinstance(ours, Quantized) else ours.float()
    torch.testing.assert_close(values, expected, atol=0, rtol=0, equal_nan=True)


def test_the_header_is_what_the_gguf_package_reads(tmp_path):
    def add_every_type(writer):
        for type in gguf.GGUFValueType:
            if type.name not in ("STRING", "ARRAY"):
                value = -3 if type.name.startswith(("INT", "FLOAT")) else 1
                writer.add_key_value(type.name, value, type)
        writer.add_array("words", ["naïve", "", "🦙"])
        writer.add_custom_alignment(256)

    path = write_tiny("qwen2", tmp_path, edit=add_every_type)
    header, expected = read_header(path), gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in expected.fields.items()}
    assert header.metadata == {k: v for k, v in fields.items() if not k.startswith("GGUF.")}
    assert {name: (t.start, t.num_bytes, t.type) for name, t in header.tensors.items()} == {
        t.name: (t.data_offset, t.n_bytes, t.tensor_type.name) for t in expected.tensors
    }


@pytest.mark.parametrize("type", UNPACKERS)
def test_a_slice_stays_quantized_unless_it_cuts_a_group(tmp_path, type, monkeypatch):
    monkeypatch.setattr("llama_serve.quant.format.CHUNK_WEIGHTS", 10_000)
    checkpoint = open_model(write_tiny("llama2", tmp_path, [type])).checkpoint
    name, rows = "model.layers.1.mlp.down_proj.weight", range(5, 200)
    dense = open_model(tmp_path / "dense").checkpoint
    kept = checkpoint.read(name, rows, range(224, 544))
    assert kept.format == checkpoint.format_of(name) == find_format(type)
    assert torch.equal(kept.dequantize(), dense.read(name, rows, range(224, 544)))
    cut = range(240, 560)
    assert torch.equal(checkpoint.read(name, rows, cut), dense.read(name, rows, cut))


def test_no_part_of_the_file_stays_mapped(files):
    model = drive.load(files["qwen2"], "reference")
    assert str(files["qwen2"]) not in Path("/proc/self/maps").read_text()
    del model


@pytest.mark.parametrize(
    ("types", "dtype"),
    [(["F16"], torch.float16), (["F32"], torch.float32), (["F16", "Q8_0"], torch.bfloat16)],
)
def test_only_a_dense_file_keeps_its_dtype(tmp_path, types, dtype):
    assert open_model(write_tiny("qwen2", tmp_path, types)).checkpoint.dtype == dtype


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_widening_says_what_it_costs(tmp_path, caplog, quantize):
    # 2,062,336 weights, of 2.06 bits in the file and 3.63 in memory.
    checkpoint = open_quantized(write_tiny("llama2", tmp_path, ["IQ2_XXS"]), quantize)
    announce_weights(Settings(), checkpoint, drive.make_backend("reference"))
    (line,) = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "IQ2_XXS are widened without loss to IQ2: 0.9 MiB of memory for 0.5 MiB" in line


@pytest.mark.parametrize(
    ("family", "module", "stored", "scales"),
    [
        ("llama2", "up_proj", "ffn_up", [3]),
        ("qwen3_moe", "experts.1.up_proj", "ffn_up_exps", [2, 3]),
    ],
)
def test_an_nvfp4_matrix_is_multiplied_by_its_own_scale(tmp_path, family, module, stored, scales):
    def add_scales(writer):
        stack = writer.tensors[0][f"blk.1.{stored}.weight"].shape[:-2]
        writer.add_tensor("blk.0.attn_k.k_scale", np.float32([0.02]))
        for suffix in ("scale", "input_scale"):
            writer.add_tensor(f"blk.1.{stored}.{suffix}", np.resize(np.float32(scales), stack or 1))

    path = write_tiny(family, tmp_path, ["NVFP4"], edit=add_scales)
    ours, plain = (open_model(each).checkpoint for each in (path, path.with_name("dense")))
    name = f"model.layers.1.mlp.{module}.weight"
    assert torch.equal(ours.read(name).dequantize(), 3 * plain.read(name))


def test_gemma_4s_router_alone_applies_the_nvfp4_scale_that_it_shares(tmp_path):
    name = "gemma4_text-moe"
    changes = WIDE | {"moe_intermediate_size": 64}
    path = write(name, models.VARIANTS[name].gguf, tmp_path, ["NVFP4"], changes=changes)
    ours, plain = (open_model(each).checkpoint for each in (path, path.with_name("dense")))
    down = "model.layers.0.mlp.experts.1.down_proj.weight"
    assert torch.equal(ours.read(down).dequantize(), plain.read(down))


def test_a_file_goes_by_the_name_of_its_mixture_or_else_of_its_usual_type(tmp_path):
    def name_it(writer):
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)

    named = write_tiny("llama2", tmp_path / "named", ["Q5_0"], edit=name_it)
    assert open_model(named).checkpoint.quantization == "Q4_K_M"
    assert open_model(write_tiny("llama2", tmp_path, ["Q4_1"])).checkpoint.quantization == "Q4_1"


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(FatalError, match=r"^no-such-folder/x\.gguf is missing$"):
        locate("no-such-folder/x.gguf")


def test_a_split_model_is_found_by_any_part_and_by_its_folder(tmp_path):
    first = write_tiny("qwen3", tmp_path, split_max_tensors=9, small_first_shard=True)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 4
    assert {locate(str(path)).folder for path in (*parts, tmp_path)} == {first}
    assert locate(str(parts[2])).name == "model"
    assert_like_transformers(drive.all_logits(drive.load(first, "reference"), TEXT), first)

    parts[2].unlink()
    assert_refused(first, r"model-00003-of-00004\.gguf is missing")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "part of a model in 4 file")


def assert_refused(path, message):
    with pytest.raises(FatalError, match=message) as error:
        open_model(path)
    assert "\n" not in str(error.value)
    assert str(path.parent) in str(error.value)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"PK\3\4", "is not a GGUF file"),
        (b"tjgg", "older GGML format"),
        (b"version https", "Git LFS pointer"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<I", 1), "GGUF version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60), "damaged"),
    ],
)
def test_a_foreign_file_gets_one_line(files, tmp_path, start, message):
    (path := tmp_path / "x.gguf").write_bytes(start + files["qwen2"].read_bytes()[len(start) :])
    assert_refused(path, message)


def test_a_file_cut_anywhere_gets_one_line(files, tmp_path):
    (path := tmp_path / "x.gguf").write_bytes(files["qwen2"].read_bytes())
    for size in [path.stat().st_size - 1, *range(20_000, 100, -97), *range(100, 3, -1)]:
        os.truncate(path, size)
        assert_refused(path, "is truncated")
    os.truncate(path, 0)
    assert_refused(path, "it is empty")


def test_a_damaged_header_never_gets_a_traceback(files, tmp_path):
    whole = files["llama3.2"].read_bytes()
    (path := tmp_path / "x.gguf").write_bytes(whole)
    table = whole.index(b"rope_freqs")
    refusals = []
    with path.open("r+b", buffering=0) as file:
        for at in [*range(500), *range(table - 8, table + 200)]:
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1 << at % 8]), at)
            try:
                open_model(path)
            except FatalError as error:
                refusals.append(str(error))
            os.pwrite(file.fileno(), whole[at : at + 1], at)
    assert len(refusals) > 500
    assert all(len(line.splitlines()) == 1 and len(line) < 400 for line in refusals)


def extra(name, shape=(4,), dtype=np.float32):
    return lambda writer: writer.add_tensor(name, np.ones(shape, dtype))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba2"), "unknown architecture 'mamba2'"),
        (lambda w: w.add_type("adapter"), "not a whole model.*adapter"),
        (lambda w: w.add_expert_count(8), r"tensor blk\.0\.ffn_gate\.weight"),  # read as Mixtral
        (lambda w: w.add_causal_attention(False), "not causal"),
        (lambda w: w.add_rope_dimension_count(16), "partial rotary"),
        (lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "scaling 'longrope'"),
        (lambda w: w.add_rope_scaling_attn_factors(1.2), "attention factor"),
        (lambda w: w.add_head_count_kv([8, 4]), "head_count_kv"),
        (lambda w: w.add_block_count(3), "lacks the tensor model.layers.2"),
        (lambda w: w.add_feed_forward_length(512), "where the config implies"),
        (extra("blk.0.ffn_up.scale"), r"tensor blk\.0\.ffn_up\.scale"),
        (extra("blk.1.attn_q.bias", (256,)), r"tensor blk\.1\.attn_q\.bias"),
        (extra("blk.0.attn_q.bias", (256,)), r"lacks the tensor .*k_proj\.bias"),
        (lambda w: w.add_rope_freq_base_swa(7.0), "another RoPE base"),
        (lambda w: w.add_uint32("llama.rope.dimension_count_swa", 8), "partial rotary"),
        (extra("rope_freqs.weight"), "rope_freqs.weight does not fit"),
        (extra("rope_freqs.weight", (16,), np.int32), "I32, which cannot be decoded"),
    ],
)
def test_what_would_be_computed_wrongly_gets_one_line(tmp_path, edit, message):
    assert_refused(write_tiny("llama2", tmp_path, ["Q4_K"], edit), message)


def test_the_first_gemma_3_files_state_no_rope_base_for_their_sliding_layers(tmp_path):
    path = write_tiny(
        "gemma3_text", tmp_path, ["F16"], lambda w: w.kv_data[0].pop("gemma3.rope.freq_base_swa")
    )
    assert open_model(path).config.rope_of("sliding_attention", 16).rope_theta == 10_000


def test_as_in_llama_cpp_yarn_takes_no_attention_factor_from_a_file(tmp_path):
    """The converter also fills that key from `attn_factor`, which transformers does not read."""
    path = write_tiny(
        "qwen2.5-yarn", tmp_path, ["F16"], lambda w: w.add_rope_scaling_yarn_attn_factor(0.5)
    )
    ours, theirs = (open_model(each).config.rope for each in (path, path.with_name("dense")))
    assert ours.amplitude == theirs.amplitude > 1


@pytest.mark.parametrize(
    ("name", "expected"), [("qwen3", torch.float16), ("gemma3_text", torch.bfloat16)]
)
def test_an_f16_file_runs_in_float16_unless_its_family_overflows_that(tmp_path, name, expected):
    source = open_model(write_tiny(name, tmp_path, ["F16"]))
    assert choose_dtype(source, lacks_bfloat16=False) == expected


def test_experts_are_refused_in_an_architecture_that_has_none(tmp_path):
    path = write_tiny("qwen2", tmp_path, ["Q4_K"], lambda writer: writer.add_expert_count(8))
    assert_refused(path, "mixture of experts")
