"""The text side of one model of each kind, read as the server reads it."""

import pytest

from llama_serve.text.load import read_model_text
from tests.support import text_folders


@pytest.fixture(scope="session")
def smollm():
    return read_model_text(text_folders.smollm_folder())


@pytest.fixture(scope="session")
def llama2(tmp_path_factory):
    model = text_folders.sentencepiece_model()
    return read_model_text(text_folders.meta_folder(tmp_path_factory.mktemp("llama2"), model))


@pytest.fixture(scope="session")
def llama2_json(tmp_path_factory):
    files = {"params.json": {}, "tokenizer.json": text_folders.sentencepiece_style_json()}
    return read_model_text(text_folders.write_folder(tmp_path_factory.mktemp("llama2_json"), files))


@pytest.fixture(scope="session")
def codellama_70b(tmp_path_factory):
    model = text_folders.sentencepiece_model("<step>")
    return read_model_text(text_folders.meta_folder(tmp_path_factory.mktemp("70b"), model))


@pytest.fixture(scope="session")
def llama3(tmp_path_factory):
    model = text_folders.tiktoken_model()
    return read_model_text(text_folders.meta_folder(tmp_path_factory.mktemp("llama3"), model))


@pytest.fixture(
    scope="session", params=["smollm", "llama2", "llama2_json", "codellama_70b", "llama3"]
)
def any_model(request):
    return request.getfixturevalue(request.param)
