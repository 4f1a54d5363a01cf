"""A model that loads while serving leaves no cached words behind in the threads that used it."""

import ctypes
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

from llama_serve.api.core import model_loader
from llama_serve.api.core.catalog import ServedModel
from llama_serve.api.core.embedding import EncoderModel
from llama_serve.command_line import parse_flags
from llama_serve.ipc.messages import Load, Ready, Vocabulary
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.pairs import EncoderText
from tests.support import forks, gguf_vocabularies
from tests.support.text_folders import smollm_folder

# Some tokenizers take a whole line as a word.
TEXT = "\n".join(map("".join, itertools.product("abcdefghij", repeat=4)))


class Mallinfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = [
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    ]


def count_heap_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    found = mallinfo()
    return found.mapped + found.in_use


def load_while_serving(path, kind):
    """Return the `encode` of a model that the real loader has loaded, with no ranks or worker."""
    settings, text = parse_flags([]), read_model_text(path)
    loader = model_loader.ModelLoader(SimpleNamespace(ask=lambda _: mock.Mock(Ready)), 0, print)
    common = {"name": "m", "settings": settings, "folder": "", "limits": None, "link": None}
    if kind == "embedding":
        tokenizer = EncoderText(Vocabulary((path / "tokenizer.json").read_text()))
        in_worker = EncoderModel(role=kind, encoder=tokenizer, **common)
    else:
        tokenizer, in_worker = text.tokenizer, ServedModel(role="chat", text=text, **common)
    loader.start_worker = lambda *_: in_worker
    found = model_loader.Found(Load("m", str(path)), settings, text if kind == "decoder" else None)
    loader.load(found, False, False, bool)
    return tokenizer.encode


def count_bytes_kept(path, kind):
    encode = load_while_serving(path, kind)
    encode("a b\n" * len(TEXT))  # Whatever does not depend on the words is allocated now.
    before = count_heap_bytes()
    encode(TEXT)
    return count_heap_bytes() - before


@pytest.fixture(scope="module")
def quiet():
    """A process in which nothing else allocates."""
    with forks.helper(TOKENIZERS_PARALLELISM="false") as process:
        yield process


@pytest.mark.parametrize("kind", ["decoder", "causal", "embedding"])
def test_a_folders_tokenizer(quiet, kind):
    assert quiet.submit(count_bytes_kept, smollm_folder(), kind).result() < 200_000


@pytest.mark.parametrize("vocabulary", [gguf_vocabularies.smollm, gguf_vocabularies.gemma4])
def test_a_gguf_files_tokenizer(quiet, tmp_path, vocabulary):
    path = gguf_vocabularies.write(tmp_path / "model.gguf", vocabulary())
    assert quiet.submit(count_bytes_kept, path, "decoder").result() < 200_000
