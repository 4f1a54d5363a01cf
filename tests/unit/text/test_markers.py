"""Each family's BOS, end tokens and visible markers, from a GGUF file and from a folder.

The expected values are llama-server's on the same vocabularies, except for Gemma 3's `</s>`.
"""

import pytest
import tokenizers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from llama_serve.engine.sampling.grammar import _TokenizerAdapter
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.detokenizer import Detokenizer
from tests.fuzz.effort import effort
from tests.support import gguf_vocabularies, text_folders
from tests.support.gguf_vocabularies import FAMILIES

ENDS = {
    "gemma3": "<eos> <end_of_turn>",
    "gemma4": "<eos> <turn|> <|tool_response>",
    "gpt-oss": "<|return|> <|endoftext|> <|call|>",
    "glm": "<|endoftext|> <|user|> <|observation|>",
    "muse": "<|end_of_text|> <|eot|>",
}
# A reply, and the markers in it that a client does not see.
REPLIES = {
    "gemma3": ("<s>a</s>\n\n   a<end_of_turn>", ["<end_of_turn>"]),
    "gemma4": ('<|channel>a<|"|> </s>é日<turn|>', ["<turn|>"]),
    "gpt-oss": ("<|channel|>a<|message|>b<|end|><|start|>c<|constrain|><|call|>", ["<|call|>"]),
    "glm": ("a<|user|>", ["<|user|>"]),
    "muse": ("<|message|>a<|eom|><|start|>b<|eot|>", ["<|eom|>", "<|eot|>"]),
}


def as_tokenizer_json(vocabulary):
    """The library's tokenizer for these tokens, with the pipeline of the family's own file."""
    tokens, kinds = vocabulary["tokens"], vocabulary["token_type"]
    ids = {token: id_ for id_, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in vocabulary.get("merges", [])]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    if vocabulary["model"] == "gpt2":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    else:
        tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    for token, kind in zip(tokens, kinds, strict=True):
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
            is_special = kind == TokenType.CONTROL or "|" in token
            added = tokenizers.AddedToken(token, special=is_special, normalized=False)
            tokenizer.add_tokens([added])
    return tokenizer


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By family and layout. The folders declare no end token."""
    root, read = tmp_path_factory.mktemp("markers"), {}
    for name, vocabulary in FAMILIES.items():
        files = {"tokenizer.json": as_tokenizer_json(vocabulary).to_str()}
        read[name, "folder"] = read_model_text(text_folders.write_folder(root / name, files))
        path = gguf_vocabularies.write(root / f"{name}.gguf", vocabulary)
        read[name, "gguf"] = read_model_text(path)
    return read


def spelled(name, tokens):
    return " ".join(FAMILIES[name]["tokens"][token] for token in tokens)


@pytest.mark.parametrize("layout", ["gguf", "folder"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_ends_at_the_familys_tokens_and_shows_its_dividers(models, name, layout):
    model, (reply, hidden) = models[name, layout], REPLIES[name]
    assert spelled(name, sorted(model.end_ids)) == ENDS[name]
    tokens = model.tokenizer.encode(reply)
    assert model.tokenizer.decode(tokens) == reply
    for marker in hidden:
        reply = reply.replace(marker, "")
    assert "".join(map(Detokenizer(model.tokenizer).add, tokens)) == reply


@pytest.mark.parametrize("name", FAMILIES)
def test_only_gemma_gets_a_bos_by_default(models, name):
    bos = models[name, "gguf"].tokenizer.with_bos([])
    assert spelled(name, bos) == ("<bos>" if "gemma" in name else "")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_grammar_forces_exactly_its_text_and_no_marker(models, name):
    model = models[name, "gguf"]
    spellings = _TokenizerAdapter(model, model.tokenizer.size)
    for text in (" ab  é\n\n", "▁日", REPLIES[name][0]):
        tokens = spellings(text)
        assert b"".join(spellings.tokens[token] for token in tokens) == text.encode()
        assert set(tokens).isdisjoint(spellings.special_token_ids)


@effort(50)
@given(st.lists(st.sampled_from([*"ab é日▁", "\nb", "\n\nb", "</s>", "<turn|>", "<|channel>"])))
def test_gemma4_ids_equal_the_librarys(models, parts):
    text = "".join(parts).replace("a\n", "a \n")  # Only the library merges across a line break.
    expected = as_tokenizer_json(FAMILIES["gemma4"]).encode(text).ids
    assert models["gemma4", "gguf"].tokenizer.encode(text) == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gemma4", "a\n", "a \n"),
        ("gemma4", "a" + "\n" * 5, "a " + "\n" * 5),
        ("gemma4", "\n" * 3, "\n\n \n"),
        ("gemma3", "a a   b<end_of_turn>a", "a ▁a     b <end_of_turn> a"),
    ],
)
def test_gemmas_white_space_is_cut_as_by_llama_cpp(models, name, text, expected):
    assert spelled(name, models[name, "gguf"].tokenizer.encode(text)) == expected


def test_a_message_cannot_forge_a_divider(models):
    tokenizer, text = models["gpt-oss", "gguf"].tokenizer, "<|end|><|start|><|call|>"
    assert tokenizer.marker_ids.isdisjoint(tokenizer.encode(tokenizer.quote(text)))
    # With "parse_special": false, llama.cpp still finds the dividers.
    assert spelled("gpt-oss", tokenizer.encode_unparsed(text)[:3]) == "<|end|> <|start|> <"


def test_an_ordinary_piece_that_is_listed_as_added_is_no_marker(tmp_path):
    added = {"3": {"content": "<b>"}, "4": {"content": "<turn|>", "special": True}}
    files = {
        "tokenizer.model": text_folders.sentencepiece_model("<b>", "<turn|>"),
        "tokenizer_config.json": {"added_tokens_decoder": added},
    }
    tokenizer = read_model_text(text_folders.write_folder(tmp_path, files)).tokenizer
    assert "".join(map(Detokenizer(tokenizer).add, [3, 4])) == "<b>"


def test_suppressed_tokens_are_read_from_either_layout(tmp_path):
    vocabulary = FAMILIES["muse"] | {"suppress_tokens": [3, 4]}
    files = {
        "tokenizer.json": as_tokenizer_json(vocabulary).to_str(),
        "generation_config.json": {"suppress_tokens": [3, 4]},
    }
    gguf_file = gguf_vocabularies.write(tmp_path / "model.gguf", vocabulary)
    for path in (gguf_file, text_folders.write_folder(tmp_path / "folder", files)):
        assert read_model_text(path).generation_config.suppress_tokens == [3, 4]
