"""Text from GGUF files: against the libraries, and against answers recorded from llama.cpp.

`python -m conformance.tokens` compares far more text with llama-server itself.
"""

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from llama_serve.engine.sampling.grammar import _TokenizerAdapter
from llama_serve.errors import FatalError
from llama_serve.text.chat.messages import Message, Tool
from llama_serve.text.load import GenerationConfig, read_model_text
from llama_serve.text.tokenizers.gguf_splitters import SPLITTERS
from llama_serve.text.tools.hermes import HERMES
from tests.fuzz.effort import effort
from tests.support import gguf_vocabularies, text_folders
from tests.support.text_folders import chat_prompt
from tests.unit.text import coders
from tests.unit.text.tool_models import FAMILIES

HELLO = [Message("user", "Hi")]
PROBE = "I'M it's aÉtéCase 12345 e\u0301x 日本a (b=`;\n/ \n\n  y  "
# The words that llama-tokenize cuts it into.
WORDS = {
    "default": "I|'|M| it|'|s| aÉtéCase| |123|45| e|\u0301|x| 日本a| |(|b|=|`|;|\n|/| \n\n | y|  ",
    "falcon": "I|'|M| it|'|s| aÉtéCase| |123|45| e|\u0301|x| 日本a| |(|b|=`;|\n|/| \n\n | y|  ",
    "gpt-2": "I|'|M| it|'s| aÉtéCase| 12345| e|\u0301|x| 日本a| (|b|=`;|\n|/| \n\n | y|  ",
    "smollm": "I|'|M| it|'s| aÉtéCase| |1|2|3|4|5| e|\u0301|x| 日本a| (|b|=`;|\n|/| \n\n | y|  ",
    **dict.fromkeys(
        ["llama-bpe", "smaug-bpe", "glm4", "minicpm5"],
        "I|'M| it|'s| aÉtéCase| |123|45| e|\u0301x| 日本a| (|b|=`;\n|/| \n\n| | y|  ",
    ),
    "qwen2": "I|'M| it|'s| aÉtéCase| |1|2|3|4|5| e|\u0301x| 日本a| (|b|=`;\n|/| \n\n| | y|  ",
    "qwen35": "I|'M| it|'s| aÉtéCase| |1|2|3|4|5| e\u0301x| 日本a| (|b|=`;\n|/| \n\n| | y|  ",
    "seed-coder": "I|'M| it|'s| aÉtéCase| |1|2|3|4|5| e|\u0301x| 日本a| (|b|=`;|\n|/| \n\n| | y|  ",
    "tekken": "I|'M| it|'s| aÉté|Case| |1|2|3|4|5| e\u0301x| 日本a| (|b|=`;\n/| \n\n| | y|  ",
    "tekken-num3": "I|'M| it|'s| aÉté|Case| |12|345| e\u0301x| 日本a| (|b|=`;\n/| \n\n| | y|  ",
    "gpt-4o": "I'M| it's| aÉté|Case| |123|45| e\u0301x| 日本a| (|b|=`;\n/| \n\n| | y|  ",
    "deepseek-coder": "I|'|M| it|'|s| aÉtéCase| |1|2|3|4|5| e|\u0301|x| |日本|a| (|b|=`|;|\n|/"
    "| |\n|\n| | y|  ",
    "deepseek-llm": "I|'|M| it|'|s| a|É|t|é|Case| |12345| e|\u0301|x| |日本|a| (|b|=`;|\n|/"
    "| |\n|\n| | y|  ",
    "deepseek-v3": "I|'M| it|'s| aÉtéCase| |123|45| e\u0301x| |日本|a| (|b|=`;\n|/| \n\n| | y|  ",
    "bloom": "I'M| it's| aÉtéCase| 12345| e\u0301x| 日本a| (|b=`;|\n|/| \n\n | y|  ",
    "viking": "I'M| it's| aÉtéCase| |1|2|3|4|5| e\u0301x| 日本a| (|b=`;|\n|/| \n\n | y|  ",
}
TINY = gguf_vocabularies.tiny_sentencepiece()
BYTES = gguf_vocabularies.byte_level("qwen2", ["ab"], ["a b"])


@pytest.fixture
def read(tmp_path):
    def read(vocabulary, others=None, **flags):
        path = gguf_vocabularies.write(tmp_path / "model.gguf", vocabulary, others)
        return read_model_text(path, **flags)

    return read


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Our tokenizer from a GGUF file, and the library's from the file that it was made of."""

    def ours(vocabulary):
        path = tmp_path_factory.mktemp("twin") / "model.gguf"
        return read_model_text(gguf_vocabularies.write(path, vocabulary)).tokenizer

    byte_level = tokenizers.Tokenizer.from_file(
        str(text_folders.smollm_folder() / "tokenizer.json")
    )
    model = text_folders.sentencepiece_model()
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [
        (ours(gguf_vocabularies.smollm()), lambda text: byte_level.encode(text).ids),
        (ours(gguf_vocabularies.from_sentencepiece(model)), pieces.encode),
    ]


def spelled(vocabulary, tokens):
    return " ".join(vocabulary["tokens"][token] for token in tokens)


_PLAIN = st.text(st.characters(min_codepoint=32, max_codepoint=0xD7FF, exclude_characters="<▁"))


@effort(100)
@given(
    st.lists(_PLAIN | st.sampled_from([*text_folders.TEXTS, *text_folders.CORPUS[:400]])).map(
        "\n".join
    )
)
def test_ids_equal_those_of_the_libraries(twins, text):
    for tokenizer, reference in twins:
        tokens = tokenizer.encode(text)
        assert tokens == reference(text)
        # Like llama-server's /detokenize, it keeps sentencepiece's leading space.
        assert tokenizer.decode(tokens) == (f" {text}" if text and tokenizer.adds_space else text)


def test_a_byte_with_no_token_keeps_its_neighbours_apart(twins):
    (smollm, reference), _ = twins
    assert smollm.encode("!\x04!") == [17, 17] != reference("!\x04!")


@pytest.mark.parametrize(
    "pre", [*sorted({row.names.split()[0] for row in SPLITTERS.values()}), None]
)
def test_text_is_cut_where_llama_cpp_cuts_it(read, pre):
    tokenizer = read(gguf_vocabularies.every_stretch_of(PROBE) | {"pre": pre}).tokenizer
    words = (tokenizer.decode([token]) for token in tokenizer.encode(PROBE))
    assert "|".join(words) == WORDS[pre or "default"]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("llama-bpe", "<|bos|> abc"), ("tekken", "<|bos|> abc"), ("qwen2", "a bc")],
)
def test_the_splitters_name_decides_on_bos_and_on_whole_words(read, pre, expected):
    """One merge is listed twice, and one leads to no token."""
    vocabulary = gguf_vocabularies.byte_level(
        pre, ["ab", "bc", "abc"], ["b c", "a b", "b c", "x y"]
    )
    assert spelled(vocabulary, read(vocabulary).prompts.from_raw_text("abc").tokens) == expected


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("", {}, "<s>"),
        ("ab", {}, "<s> ▁ ab"),
        ("é", {}, "<s> ▁ <0xC3> <0xA9>"),
        # sentencepiece differs in these three: it adds one space, and undoes an unused piece.
        ("a[INST]a", {}, "<s> ▁a [INST] ▁a"),
        ("a<think>a", {}, "<s> ▁a <think> ▁a"),
        ("abbb", {}, "<s> ▁a bb b"),
        ("a[INST]a", {"add_space_prefix": False, "add_bos_token": False}, "a [INST] a"),
    ],
)
def test_sentencepiece_ids_equal_llama_cpps(read, text, changes, expected):
    assert spelled(TINY, read(TINY | changes).prompts.from_raw_text(text).tokens) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Llama", "<|user|> ▁▁ <0x0A> a </s> ▁ ▁a <s> ▁ ▁a"),
        ("Phi-3 Mini", "<|user|> ▁a </s> ▁a <s> ▁ ▁a"),
        ("Phi 3.5 Mini", "<|user|> ▁a </s> ▁a <s> ▁ ▁a"),  # as transformers; llama.cpp misses it
    ],
)
def test_only_phi3s_markers_swallow_white_space(read, name, expected):
    tokenizer = read(TINY, {"general.name": name}).tokenizer
    assert spelled(TINY, tokenizer.encode("<|user|> \na</s> a<s> a")) == expected


def test_each_kind_of_token_is_spelled_as_in_llama_cpp(read):
    pieces = map(read(TINY).tokenizer.piece, [0, 3, 4, 6, 8, 13 + 0xC3])
    assert list(pieces) == [b"<unk>", b"[INST]", b"<think>", b"", b" a", b"\xc3"]


def test_a_sentencepiece_vocabulary_may_be_untidy(read):
    tokens = ["<unk>", "<s>", "</s>", "", "a", "a", "▁", "x\0"]
    tokenizer = read({"model": "llama", "tokens": tokens}).tokenizer
    assert tokenizer.encode("az") == [6, 5, 0]


def test_a_message_cannot_forge_a_marker_of_any_kind(read):
    model, text = read(TINY, {"tokenizer.chat_template": "{{ messages[0].content }}"}), "<think>"
    text += "[INST]<|user|></s>"
    tokens = chat_prompt(model.prompts, [Message("user", text)]).tokens
    assert [token for token in tokens if token < 6] == [1, 4]  # BOS and <think>
    # With "parse_special": false, llama.cpp still finds all that are user-defined.
    assert [token for token in model.tokenizer.encode_unparsed(text) if token < 6] == [4, 5]


def test_a_grammar_forces_exactly_its_text(read):
    for vocabulary in (TINY, BYTES):
        model = read(vocabulary)
        spellings = _TokenizerAdapter(model, model.tokenizer.size)
        for text in ("ab é", " abbb", "a<think>a", "</s><|eos|>"):
            tokens = spellings(text)
            assert b"".join(spellings.tokens[token] for token in tokens) == text.encode()
            assert set(tokens).isdisjoint(spellings.special_token_ids)


def test_replies_end_at_declared_and_at_well_known_tokens(read):
    control = ("<|bos|>", "<|eos|>", "<|turn|>", "<|message|>", "<|other|>", "<|file_sep|>")
    vocabulary = gguf_vocabularies.byte_level("qwen2", ["<|end|>"], ["a b"], control)
    model = read(vocabulary | {"eot_token_id": 2, "eom_token_id": 3, "fim_pad_token_id": 99999})
    expected = "<|eos|> <|turn|> <|message|> <|file_sep|> <|end|>"
    assert spelled(vocabulary, sorted(model.end_ids)) == expected


@pytest.mark.parametrize("name", ["qwen", "starcoder", "deepseek", "codellama", "codestral"])
def test_infill_is_that_of_the_models_folder(read, tmp_path, name):
    files = coders.FILES[name]()
    if "tokenizer.json" in files:
        vocabulary = gguf_vocabularies.from_json(files["tokenizer.json"], "gpt-2")
    else:
        vocabulary = gguf_vocabularies.from_sentencepiece(files["tokenizer.model"])
    ours, twin = read(vocabulary), read_model_text(coders.write_coder(name, tmp_path))
    gap = ("def add(a, b):\n", "\n# <fim_middle>\n", [("a.py", "x = 1\n")])
    assert ours.prompts.from_infill(*gap) == twin.prompts.from_infill(*gap)
    assert ours.end_ids == twin.end_ids


@pytest.mark.parametrize("roles", ["fim_pre fim_suf fim_mid", "prefix suffix middle"])
def test_infill_markers_of_any_spelling_may_be_declared(read, roles):
    control = ("<|bos|>", "<|eos|>", "[p]", "[s]", "[m]")
    vocabulary = gguf_vocabularies.byte_level("qwen2", [], ["a b"], control)
    assert not read(vocabulary).prompts.can_infill
    declared = {f"{role}_token_id": id_ for id_, role in enumerate(roles.split(), 2)}
    prompt = read(vocabulary | declared).prompts.from_infill("a", "b")
    assert spelled(vocabulary, prompt.tokens) == "[p] a [s] b [m]"


@pytest.mark.parametrize(
    ("adds_bos", "start", "expected"),
    [(True, "", "<|bos|> "), (True, "{{ bos_token }}", "<|bos|> "), (False, "", "")],
)
def test_a_chat_starts_with_one_bos_if_the_file_asks(read, adds_bos, start, expected):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content + eos_token }}"}
    prompt = chat_prompt(read(BYTES | {"add_bos_token": adds_bos}, template).prompts, HELLO)
    assert spelled(BYTES, prompt.tokens) == expected + "H i <|eos|>"


def test_a_byte_order_mark_that_the_converter_has_kept_is_dropped(read):
    assert read(BYTES, {"tokenizer.chat_template": "\ufeffplain"}).prompts.render(HELLO) == "plain"


def test_tools_use_their_own_template(read):
    templates = {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": FAMILIES["mistral"][0],
    }
    template, tools = read(BYTES, templates).prompts.template, [Tool("save", "Save.", {})]
    assert template.render(HELLO, str) == "plain"
    assert "[INST]" in template.render(HELLO, str, tools)
    assert template.tool_syntax != HERMES


def test_a_tool_use_template_is_used_even_if_it_writes_no_calls(read):
    templates = {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.rag": "documents",
        "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}: {{ messages | length }}",
    }
    prompts = read(BYTES, templates).prompts
    assert prompts.render(HELLO) == "plain"
    assert prompts.render(HELLO, [Tool("save", "Save.", {})]) == "save: 1"


@pytest.mark.parametrize(
    ("marker", "source", "expected"),
    [
        ("<|im_end|>", None, "<|im_start|>user\nHi"),
        ("<|eot_id|>", None, "user<|end_header_id|>\n\nHi"),
        ("<s>", None, "[INST] Hi [/INST]"),
        ("<|other|>", None, "User: Hi"),
        ("<s>", "chatml", "<|im_start|>user\nHi"),
    ],
)
def test_a_file_without_a_template_gets_one_for_its_markers(read, marker, source, expected):
    vocabulary = gguf_vocabularies.byte_level("qwen2", [], ["a b"], ("<|bos|>", marker))
    model = read(vocabulary, {"tokenizer.chat_template": source})
    assert expected in chat_prompt(model.prompts, HELLO).text


def test_sampling_defaults_come_from_the_file(read):
    values = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    model = read(BYTES, {f"general.sampling.{key}": value for key, value in values.items()})
    assert model.generation_config == GenerationConfig(None, 0.6, 20, 0.95, 0.05, 1.1)


def test_flags_replace_what_the_file_holds(read, smollm):
    path, broken = text_folders.smollm_folder(), {"tokenizer.chat_template": "{% if %}"}
    flags = {"tokenizer_path": path, "chat_template": "chatml"}
    for vocabulary in (gguf_vocabularies.smollm() | {"pre": "novel"}, {"model": "no_vocab"}):
        model = read(vocabulary, broken, **flags)
        prompt = chat_prompt(model.prompts, HELLO)
        assert prompt.text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        assert prompt.tokens == smollm.tokenizer.encode(prompt.text)
        assert 2 in model.end_ids
    with pytest.raises(FatalError, match="is another model's"):
        read(BYTES, **flags)


@pytest.mark.parametrize(
    ("changes", "others", "expected"),
    [
        ({"pre": "novel"}, {}, "'novel', is not known.*--tokenizer_path"),
        ({"model": "bert"}, {}, "model is 'bert'.*--tokenizer_path"),
        ({"model": None}, {}, "no tokenizer.ggml.model.*--tokenizer_path"),
        ({"tokens": None}, {}, "no tokenizer.ggml.tokens.*--tokenizer_path"),
        ({"merges": None}, {}, "no tokenizer.ggml.merges.*--tokenizer_path"),
        ({"tokens": [1, 2]}, {}, "Expected `str`.*tokenizer.ggml.tokens"),
        ({"token_type": [1, 1]}, {}, "token_type covers 2 of 259 tokens"),
        ({"eos_token_id": "two"}, {}, "eos_token_id is not an integer"),
        ({}, {"general.sampling.top_p": 7.0}, "general.sampling.top_p"),
        ({}, {"tokenizer.chat_template": "{% if %}"}, "chat template.*--chat_template"),
    ],
)
def test_bad_metadata_gets_one_line(read, changes, others, expected):
    with pytest.raises(FatalError, match=r"\A[^\n]*model\.gguf[^\n]*\Z") as caught:
        read(BYTES | changes, others)
    assert caught.match(expected)
