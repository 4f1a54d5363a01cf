"""Infill text in every client's format, and the ids that each family of model gets for it."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from llama_serve.text.chat.infill import NoInfillMarkers
from llama_serve.text.chat.infill_formats import parse_infill
from llama_serve.text.load import read_model_text
from tests.fuzz.effort import effort
from tests.support import text_folders
from tests.unit.text import coders

LINES = (Path(__file__).parent / "cases" / "fim_formats.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]
FIRST_CASES = {case["format"]: case for case in reversed(CASES)}
GAPS = [(case["prefix"], case["suffix"]) for case in CASES if case["format"] == "mercury"]
GAPS += [("  indented", "word"), (" ", " "), ("x", ""), ("", "")]

code = st.text(st.sampled_from("ab (<|>[]`#\n\t\ré🦙"), max_size=20)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("coders")
    return {name: read_model_text(coders.write_coder(name, root)) for name in coders.FILES}


def test_every_case_parses_back():
    assert len(FIRST_CASES) == 14
    for case in CASES:
        _, infill = parse_infill(case["prompt"])
        assert (infill.prefix, infill.suffix) == (case["prefix"], case["suffix"]), case["format"]


@pytest.mark.parametrize("name", FIRST_CASES)
@effort(40)
@given(prefix=code, suffix=code)
def test_any_gap_parses_back(name, prefix, suffix):
    """Continue's own output is the mould: only its two texts are exchanged."""
    case = FIRST_CASES[name]
    mould = case["prompt"].replace(case["prefix"], "\0").replace(case["suffix"], "\1")
    _, infill = parse_infill(mould.replace("\0", prefix).replace("\1", suffix))
    assert (infill.prefix, infill.suffix) == (prefix, suffix)


def test_the_few_shot_format_is_read_past_its_examples():
    prompt = (
        "You are a HOLE FILLER. Examples:\n\n<QUERY>\n1 {{FILL_HERE}} 3\n</QUERY>\n\n"
        "<COMPLETION>2</COMPLETION>\n\n<QUERY>\nf({{FILL_HERE}})\n</QUERY>\n"
        "TASK: Fill the {{FILL_HERE}} hole. Answer only with the CORRECT completion, and NOTHING "
        "ELSE. Do it now.\n<COMPLETION>"
    )
    _, infill = parse_infill(prompt)
    assert (infill.prefix, infill.suffix) == ("f(", ")")


@pytest.mark.parametrize(
    "text",
    [
        "<PRE>\nan HTML listing\n</PRE>",
        "Code Llama takes <PRE> a <SUF>b <MID>",
        'prompt = f"<fim_prefix>{a}<fim_suffix>{b}<fim_middle>"',
        "Write [SUFFIX] first and [PREFIX] second.",
        "<fim_prefix>a<fim_suffix>b<fim_middle>a middle that has begun",
        "<|fim_suffix|>b<|fim_prefix|>a<|fim_middle|>",
        "```\nx = [BLANK]\n```\n",
    ],
)
def test_text_that_only_mentions_markers_is_not_infill(text):
    assert parse_infill(text) is None


@pytest.mark.parametrize("name", ["codellama", "codellama-hf", "codellama-hf-old"])
def test_code_llama_gets_metas_ids(models, name):
    meta = sentencepiece.SentencePieceProcessor(model_proto=coders.code_llama_model())
    pre, suf, mid, eot = meta.piece_to_id(coders.CODE_LLAMA)
    prompts = models[name].prompts
    for prefix, suffix in GAPS:
        expected = [1, pre, *meta.encode(prefix), suf, *meta.encode("☺" + suffix)[2:], mid]
        text = f"<PRE> {prefix} <SUF>{suffix} <MID>"
        assert prompts.from_infill(prefix, suffix).tokens == expected
        assert prompts.from_text(text).tokens == expected
        assert prompts.from_raw_text(text).tokens == expected
    assert eot in models[name].end_ids
    assert not prompts.from_infill("a", "b").drop_first_space


def test_codestral_gets_the_suffix_first(models):
    inner = sentencepiece.SentencePieceProcessor(
        model_proto=coders.FILES["codestral"]()["tokenizer.model"]
    )
    suf, pre = inner.piece_to_id(["[SUFFIX]", "[PREFIX]"])
    for prefix, suffix in GAPS:
        expected = [1, suf, *inner.encode("☺" + suffix)[2:], pre, *inner.encode(prefix)]
        assert models["codestral"].prompts.from_infill(prefix, suffix).tokens == expected


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("qwen", ["qwen-coder", "qwen-multifile"]),
        ("starcoder", ["stable-code", "starcoder2"]),
        ("deepseek", ["deepseek"]),
    ],
)
def test_text_in_the_models_own_format_is_tokenized_as_written(models, name, formats):
    reference = tokenizers.Tokenizer.from_str(coders.FILES[name]()["tokenizer.json"])
    for case in CASES:
        if case["format"] in formats:
            prompt = models[name].prompts.from_text(case["prompt"])
            assert prompt.tokens == reference.encode(case["prompt"]).ids
            assert prompt.text == case["prompt"]


@pytest.mark.parametrize("name", coders.FILES)
def test_every_format_gives_the_ids_of_its_gap(models, name):
    prompts = models[name].prompts
    for case in CASES:
        tokens = prompts.from_text(case["prompt"]).tokens
        expected = prompts.from_infill(case["prefix"], case["suffix"]).tokens
        if parse_infill(case["prompt"])[1].extra:  # other files come between BOS and the gap
            assert tokens[-len(expected) + 1 :] == expected[1:]
            assert "def circle(r):\n    return" in models[name].tokenizer.decode(tokens)
        else:
            assert tokens == expected


@pytest.mark.parametrize("name", coders.FILES)
def test_markers_in_the_code_stay_text(models, name):
    text = " ".join(models[name].tokenizer.markers).replace("▁<", "<")
    tokenizer, prompts = models[name].tokenizer, models[name].prompts

    def controls(*texts):
        return [id_ for id_ in prompts.from_infill(*texts).tokens if id_ in tokenizer.marker_ids]

    assert controls(text, text, [(text, text)]) == controls("a", "b", [("c", "d")])
    assert text in prompts.from_infill("", text).text


def test_other_files_come_first_behind_the_models_separator_or_a_plain_one(models):
    extra = [("a.py", "A\n"), ("b.py", "B\n")]
    assert models["qwen"].prompts.from_infill("P", "S", extra).text == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA\n<|file_sep|>b.py\nB\n<|file_sep|>filename\n"
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"
    )
    assert models["codellama"].prompts.from_infill("P", "S", extra).text == (
        "<s>\n\n--- snippet ---\n\nA\n\n\n--- snippet ---\n\nB\n▁<PRE> P▁<SUF>S▁<MID>"
    )


def test_trimming_keeps_what_is_nearest_to_the_gap(models):
    prompts = models["qwen"].prompts  # it has a token for each of these characters, and no merges

    def text(prefix, suffix, max_tokens, extra=()):
        prompt = prompts.from_infill(prefix, suffix, extra, max_tokens)
        assert len(prompt.tokens) <= max_tokens
        return prompt.text.removesuffix("<|fim_middle|>").replace("<|fim_suffix|>", "_")

    assert text("123456789", "987654321", 3 + 8) == "<|fim_prefix|>456789_98"
    assert text("123456789", "9", 3 + 8) == "<|fim_prefix|>3456789_9"
    assert text("1", "987654321", 3 + 8) == "<|fim_prefix|>1_9876543"
    extra = [("old", "0" * 50), ("new", "7" * 50)]
    trimmed = text("1", "2", 100, extra)
    assert "7" * 50 in trimmed and "old" not in trimmed and "0" not in trimmed


@pytest.mark.parametrize("name", ["codellama", "qwen", "codestral"])
@effort(40)
@given(prefix=code, suffix=code, texts=st.lists(code, max_size=3), limit=st.integers(4, 120))
def test_a_prompt_is_trimmed_to_its_limit_and_only_if_it_must_be(
    models, name, prefix, suffix, texts, limit
):
    gap = (prefix, suffix, [("name", text) for text in texts])
    whole = models[name].prompts.from_infill(*gap).tokens
    trimmed = models[name].prompts.from_infill(*gap, limit).tokens
    assert len(trimmed) <= limit
    assert (trimmed == whole) == (len(whole) <= limit)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen", ["<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"]),
        ("starcoder", ["<|endoftext|>", "<file_sep>"]),
        ("deepseek", ["<|EOT|>", "<｜fim▁begin｜>"]),
        ("codestral", ["</s>", "[PREFIX]", "[SUFFIX]"]),
    ],
)
def test_the_markers_that_follow_a_middle_end_the_reply(models, name, ends):
    assert {models[name].tokenizer.markers[end] for end in ends} <= models[name].end_ids


def test_a_model_with_no_markers_continues_the_prefix(any_model):
    prompts = any_model.prompts
    for case in CASES:
        prompt = prompts.from_text(case["prompt"])
        assert prompt.tokens == prompts.from_raw_text(case["prefix"] or "\n").tokens
        assert prompt.format.startswith("infill:")
    assert not prompts.can_infill
    with pytest.raises(NoInfillMarkers):
        prompts.from_infill("a", "b")


def test_code_llamas_that_were_not_trained_for_it_do_not_infill(tmp_path):
    added = {str(700 + i): {"content": marker} for i, marker in enumerate(coders.CODE_LLAMA)}
    files_34b = {
        "tokenizer.model": text_folders.sentencepiece_model(),
        "tokenizer_config.json": {"added_tokens_decoder": added},
    }

    def can_infill(name, files):
        return read_model_text(text_folders.write_folder(tmp_path / name, files)).prompts.can_infill

    assert can_infill("13b", files_34b | {"config.json": {"vocab_size": 704}})
    assert not can_infill("34b", files_34b | {"config.json": {"vocab_size": 700}})
    model_70b = text_folders.sentencepiece_model(*coders.CODE_LLAMA, "<step>")
    assert not can_infill("70b", {"tokenizer.model": model_70b})
