"""Tokenizers and the detokenizer, against the libraries whose files they read."""

import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import TikTokenConverter

from llama_serve.text.tokenizers.detokenizer import Detokenizer
from tests.fuzz.effort import effort
from tests.support import text_folders
from tests.support.text_folders import TEXTS


def stream(tokenizer, tokens, drop_first_space=False):
    detokenizer = Detokenizer(tokenizer, drop_first_space)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@pytest.fixture(scope="module")
def smollm_reference():
    return tokenizers.Tokenizer.from_file(str(text_folders.smollm_folder() / "tokenizer.json"))


def test_ids_equal_those_of_tokenizers(smollm, smollm_reference, llama2_json):
    reference = tokenizers.Tokenizer.from_str(text_folders.sentencepiece_style_json())
    for text in TEXTS:
        assert smollm.prompts.from_raw_text(text).tokens == smollm_reference.encode(text).ids
        assert llama2_json.prompts.from_raw_text(text).tokens == reference.encode(text).ids


def test_ids_equal_those_of_sentencepiece(llama2):
    reference = sentencepiece.SentencePieceProcessor(model_proto=text_folders.sentencepiece_model())
    for text in TEXTS:
        assert llama2.prompts.from_raw_text(text).tokens == reference.encode(text, add_bos=True)


def test_ids_equal_those_of_tiktoken(llama3):
    reference = tiktoken.Encoding(
        "tiny",
        pat_str=TikTokenConverter().pattern,  # Llama 3's
        mergeable_ranks=text_folders.tiktoken_ranks(),
        special_tokens={},
    )
    for text in TEXTS:
        assert llama3.tokenizer.encode(text) == reference.encode(text)
    # Meta cuts a run after 25,000 characters.
    expected = reference.encode("x " + "a" * 25_000) + reference.encode("aa b")
    assert llama3.tokenizer.encode("x " + "a" * 25_002 + " b") == expected


def test_a_million_blanks_do_not_overflow_tiktoken(llama3):
    text = " " * 1_000_000
    assert llama3.tokenizer.decode(llama3.tokenizer.encode(text)) == text


@pytest.mark.parametrize("text", TEXTS)
def test_text_survives_whole_and_token_by_token(any_model, text):
    tokenizer = any_model.tokenizer
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == text
    assert "".join(stream(tokenizer, tokens, tokenizer.adds_space)) == text


@effort(100)
@given(st.lists(st.integers(17, 400) | st.integers(17, 49151)))
def test_any_tokens_decode_as_tokenizers_decodes_them(smollm, smollm_reference, tokens):
    assert "".join(stream(smollm.tokenizer, tokens)) == smollm_reference.decode(tokens)


def test_a_continuation_keeps_its_first_space(any_model):
    tokenizer = any_model.tokenizer
    num_prompt_tokens = len(tokenizer.encode("return"))
    tokens = tokenizer.encode("return the value")[num_prompt_tokens:]
    assert "".join(stream(tokenizer, tokens)) == " the value"


def test_control_tokens_and_padding_ids_show_nothing(any_model):
    tokenizer = any_model.tokenizer
    assert "".join(stream(tokenizer, [*tokenizer.marker_ids, tokenizer.size + 3])) == ""


def test_a_marker_is_one_id_unless_quoted(any_model):
    tokenizer = any_model.tokenizer
    for marker, token in tokenizer.markers.items():
        text = f"say {marker}{marker} now"
        assert tokenizer.encode(text).count(token) == 2
        quoted = tokenizer.encode(tokenizer.quote(text))
        assert tokenizer.marker_ids.isdisjoint(quoted)
        assert tokenizer.decode(quoted) == text
