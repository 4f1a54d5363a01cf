"""The parsers of an operator's files. A damaged one is read, or refused in one line."""

import json
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_serve.config.file import TOP_KEYS, read_settings
from llama_serve.errors import FatalError
from llama_serve.files.gguf_header import read_header
from llama_serve.text.load import read_model_text
from tests.fuzz import strategies as ours
from tests.fuzz.effort import effort
from tests.support import gguf_vocabularies

CONFIG = {
    "port": 8080,
    "api_key": ["a"],
    "database": "usage.db",
    "temperature": 0.5,
    "chat_template_kwargs": {"a": True},
    "models": {
        "chat": {"model": "./chat", "aliases": "a,b", "chat_template": "t.jinja", "enabled": True},
        "far": {"upstreams": ["http://127.0.0.1:9"], "role": "chat", "upstream_timeout": 9},
    },
}
TOML = b"""port = 8080
chat_template_kwargs = { day = "2024-05-01" }
[models."a.b"]
model = "~/chat"
aliases = ["a"]
"""
paths = ours.texts_of(["~", "/", ".", "a", "\x00", "[", "]", ",", "null", "sqlite:///", "a" * 300])
counts = st.sampled_from([0, 1, 8, 9, 255, 2**31, 2**32 - 1]).map(struct.Struct("<I").pack)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def read_or_refused(read, *arguments):
    try:
        return read(*arguments)
    except FatalError as error:
        assert str(error)
        return None


@pytest.fixture(scope="module")
def small_gguf(folder):
    writer = gguf.GGUFWriter(folder / "small.gguf", "llama")
    writer.add_array("words", ["a", "é"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_uint32("general.alignment", 32)
    writer.add_uint16("split.count", 1)
    writer.add_tensor("a", np.zeros((2, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert read_header(folder / "small.gguf").tensors["a"].shape == (2, 4)
    return (folder / "small.gguf").read_bytes()


@effort(150)
@given(data=st.data())
def test_a_damaged_gguf_header_places_no_tensor_outside_its_file(folder, small_gguf, data):
    path = folder / "damaged.gguf"
    size = path.write_bytes(data.draw(ours.damaged(small_gguf, counts | st.binary(max_size=8))))
    if header := read_or_refused(read_header, path):
        assert all(t.start + t.num_bytes <= size for t in header.tensors.values())


def test_a_tensor_with_a_size_too_long_to_print_is_refused(folder):
    entry = struct.pack("<Q1sI", 1, b"a", 300) + b"\xff" * 8 * 300 + struct.pack("<IQ", 0, 0)
    (folder / "wide.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1, 0) + entry)
    with pytest.raises(FatalError, match="a has 300 dimensions"):
        read_header(folder / "wide.gguf")


_VOCABULARIES = [
    gguf_vocabularies.tiny_sentencepiece() | {"eos_token_id": 2},
    gguf_vocabularies.byte_level("llama-bpe", ["ab"], ["a b"]),
]
_values = st.sampled_from([None, True, -1, 0, 3, 999, 0.5, "a", "gpt2", "llama", "{{", [1], [0.5]])
_values |= st.lists(st.sampled_from(["", "a", "a b", "b a c", "<s>", "<0xZZ>"]), min_size=1)
_keys = "model pre tokens token_type scores merges add_bos_token bos_token_id fim_pre_token_id"


@effort(40)
@given(
    vocabulary=st.sampled_from(_VOCABULARIES),
    changes=st.dictionaries(st.sampled_from(_keys.split()), _values, min_size=1, max_size=2),
)
def test_a_gguf_files_odd_vocabulary_is_refused_or_makes_prompts(folder, vocabulary, changes):
    path = gguf_vocabularies.write(folder / "odd.gguf", vocabulary | changes)
    if model := read_or_refused(read_model_text, path):
        assert model.prompts.from_text("[INST] ab é [/INST]").format == "llama2"


@effort(120)
@given(ours.mutants(CONFIG, st.tuples(st.sampled_from(TOP_KEYS), ours.numbers | paths), paths))
def test_a_changed_config_file(folder, config):
    (folder / "team.json").write_text(json.dumps(config))
    read_or_refused(read_settings, {"config": str(folder / "team.json")})


@effort(50)
@given(ours.damaged(TOML, st.sampled_from([b'"', b"[", b"\n", b".", b"\xff", b"\\u0000", b""])))
def test_a_damaged_config_file(folder, data):
    (folder / "team.toml").write_bytes(data)
    read_or_refused(read_settings, {"config": str(folder / "team.toml")})
