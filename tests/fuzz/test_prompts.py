"""The parsers of what clients send: prompt formats, markers, GBNF and schemas."""

import contextlib
import json
import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from llama_serve.errors import InputError
from llama_serve.text.chat.foreign_formats import parse_chat
from llama_serve.text.chat.infill_formats import FORMATS
from llama_serve.text.chat.messages import Message, Tool
from llama_serve.text.grammar.compile import from_gbnf
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.base import any_of
from llama_serve.text.tools.grammar import reply_grammar
from llama_serve.text.tools.parser import ReplyForm
from llama_serve.text.tools.qwen_xml import QWEN_XML
from llama_serve.text.tools.registry import SYNTAXES
from tests.fuzz import strategies as ours
from tests.fuzz.effort import effort
from tests.support.text_folders import chat_prompt
from tests.unit.text import coders
from tests.unit.text.test_gbnf import accepts

BYTES = LLTokenizer("byte")
VOCABULARIES = st.sampled_from(["qwen", "codellama", "codellama-hf"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coders")
    return cache(lambda name: read_model_text(coders.write_coder(name, folder)))


@effort(100)
@given(data=st.data(), boundaries=st.sampled_from(ours.BOUNDARIES))
def test_a_conversation_accounts_for_its_prompt(data, boundaries):
    """Only a second wrapping and a trailer may be left out, and they stand at the ends."""
    parts = st.builds(str.__add__, st.sampled_from(boundaries), ours.texts)
    prompt = boundaries[0] + "".join(data.draw(st.lists(parts, max_size=5)))
    if conversation := parse_chat(prompt):
        turns = conversation.turns
        assert turns[-1].message.role == "assistant"
        assert prompt.startswith(turns[0].opener)
        rest = prompt
        for turn in turns:
            assert turn.message.content in rest
            rest = rest[rest.index(turn.message.content) + len(turn.message.content) :]


@effort(150)
@given(data=st.data(), row=st.sampled_from(FORMATS))
def test_an_infill_prompt_is_its_markers_around_its_texts(data, row):
    texts = ours.texts_of([*ours.GAPS[FORMATS.index(row)], *ours.ODD], max_size=4)
    body = f"{row.opener}{data.draw(texts)}{row.divider}{data.draw(texts)}{row.closer}"
    if infill := row.parse(body):
        first, second = (infill.prefix, infill.suffix)[:: -1 if row.suffix_first else 1]
        assert f"{row.opener}{first}{row.divider}{second}{row.closer}" == body
    else:
        assert row.absent and row.absent in body


@effort(200)
@given(name=VOCABULARIES, text=ours.prompts)
def test_any_text_becomes_a_prompt_of_known_ids(models, name, text):
    model = models(name)
    assert all(0 <= token < model.tokenizer.size for token in model.prompts.from_text(text).tokens)


@effort(150)
@given(name=VOCABULARIES, text=ours.texts_of([*ours.ODD, *ours.MARKERS, *coders.QWEN]))
def test_no_message_or_fragment_can_spell_a_control_token(models, name, text):
    model = models(name)
    control_ids = model.tokenizer.marker_ids

    def controls(content):
        tokens = chat_prompt(model.prompts, [Message("user", content)]).tokens
        return [token for token in tokens if token in control_ids]

    assert controls(text) == controls("Hi")
    assert control_ids.isdisjoint(model.tokenizer.encode_fragment(text))


@effort(100)
@given(literals=st.lists(st.text("ab.|", max_size=4), max_size=6), text=st.text("ab.|"))
def test_any_of_finds_what_a_plain_alternation_does(literals, text):
    plain = "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))
    assert any_of(literals).findall(text) == (re.findall(plain, text) if literals else [])


@effort(200)
@given(source=ours.grammars)
def test_any_gbnf_is_refused_or_can_be_started(source):
    with contextlib.suppress(InputError):
        matcher = LLMatcher(BYTES, from_gbnf(source, "grammar"), log_level=0)
        assert not matcher.is_error() or "<" in source  # Only the engine knows the markers.


def _compound(inner):
    """Each expression is a pair: in GBNF, and as a regular expression."""
    signs = st.sampled_from(["*", "+", "?", "{2}", "{0,2}", "{1,}"])
    return st.builds(
        lambda one, sign: [f"({each}){sign}" for each in one], inner, signs
    ) | st.builds(
        lambda one, sign, other: [f"({a}{sign}{b})" for a, b in zip(one, other, strict=True)],
        inner,
        st.sampled_from(["", "|"]),
        inner,
    )


LETTERS = 'a"]\né'
_literals = st.text(LETTERS, max_size=2).map(lambda text: (json.dumps(text), re.escape(text)))
_sets = st.sampled_from([r"[a\]]", r"[^\n]", r"[\x22-a]"]).map(lambda text: (text, text))


@effort(40)
@given(
    expression=st.recursive(_literals | _sets, _compound, max_leaves=4),
    texts=st.lists(st.text(LETTERS, max_size=3), min_size=4, max_size=8),
)
def test_gbnf_without_recursion_means_what_the_regular_expression_does(expression, texts):
    source, pattern = expression
    grammar = from_gbnf(f"root ::= {source}", "grammar")
    for text in texts:
        assert accepts(grammar, text) == bool(re.fullmatch(pattern, text))


@effort(120)
@given(
    schema=ours.schemas,
    syntax=st.sampled_from([*SYNTAXES, *[QWEN_XML] * 4]),
    is_strict=st.booleans(),
)
def test_only_a_strict_tool_is_ever_refused_for_its_schema(schema, syntax, is_strict):
    tools = {"save": Tool("save", "", schema, is_strict)}
    try:
        assert reply_grammar(ReplyForm(syntax=syntax, tools=tools, needs_call=True), {})
    except InputError as error:
        assert is_strict, error
