"""Prompts that a client has rendered itself. The cases are the output of Continue's templates."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_serve.text.folder import read_model_text
from llama_serve.text.formats import FORMATS, parse_chat
from llama_serve.text.template import Message, builtin_template
from tests.text import folders

LINES = (Path(__file__).parent / "cases" / "prompt_formats.jsonl").read_text().splitlines()
CASES = [case for case in map(json.loads, LINES) if case["format"] in {f.name for f in FORMATS}]
DIALOG = [Message("user", "One?"), Message("assistant", "Two."), Message("user", "Three?")]


def messages_of(conversation):
    """Without the empty turn that only invites the reply."""
    messages = [turn.message for turn in conversation.turns]
    return messages if messages[-1].content else messages[:-1]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["format"])
def test_continues_prompts_parse_back(case):
    conversation = parse_chat(case["prompt"])
    assert conversation.format == case["format"]
    assert "".join(t.opener + t.message.content for t in conversation.turns) == case["prompt"]
    if "lossy" not in case:
        assert messages_of(conversation) == [Message(**message) for message in case["messages"]]


def test_a_foreign_prompt_gives_the_ids_of_its_messages(any_model):
    # A prompt in SmolLM2's own format is left as it is, without the default system message.
    own_format = "chatml" if "<|im_end|>" in any_model.tokenizer.markers else None
    for case in CASES:
        if "lossy" in case or case["format"] == own_format:
            continue
        messages = [Message(**message) for message in case["messages"]]
        prompt = any_model.prompts.from_text(case["prompt"])
        assert prompt.tokens == any_model.prompts.from_messages(messages).tokens
        assert prompt.format == case["format"]


texts = st.text("ab \n[]/<>|s", min_size=1).map(str.strip).filter(bool)


@pytest.mark.parametrize("name", ["smollm", "llama2", "llama3"])
def test_canonical_prompts_parse_back(request, name):
    template = request.getfixturevalue(name).prompts.template

    @given(system=texts, turns=st.lists(texts, min_size=1, max_size=5).filter(lambda t: len(t) % 2))
    def check(system, turns):
        messages = [Message("system", system)]
        messages += [Message(("user", "assistant")[i % 2], text) for i, text in enumerate(turns)]
        assert messages_of(parse_chat(template.render(messages))) == messages

    check()


@pytest.mark.parametrize("system", [[], [Message("system", "Be brief.")]])
@pytest.mark.parametrize("dialog", [DIALOG[:1], DIALOG])
@pytest.mark.parametrize("prefill", [[], [Message("assistant", "Four:\n")]])
def test_a_rendered_prompt_comes_out_unchanged(any_model, system, dialog, prefill):
    rendered = any_model.prompts.from_messages(system + dialog + prefill)
    again = any_model.prompts.from_text(rendered.text)
    assert (again.text, again.tokens) == (rendered.text, rendered.tokens)


def test_what_a_template_adds_to_the_system_turn_is_not_added_twice(tmp_path):
    add_date = (
        "{% set system = {'role': 'system', 'content': 'It is May. ' + messages[0].content} %}"
        "{% set messages = [system] + messages[1:] %}"
    )
    files = {
        "tokenizer.model": folders.tiktoken_model(),
        "chat_template.jinja": add_date + builtin_template("llama3"),
    }
    prompts = read_model_text(folders.write_folder(tmp_path, files)).prompts
    rendered = prompts.from_messages([Message("system", "Be brief."), *DIALOG])
    assert rendered.text.count("It is May.") == 1
    assert prompts.from_text(rendered.text).tokens == rendered.tokens


def test_a_right_prompt_gains_no_system_message_and_keeps_quotes_as_text(smollm):
    text = '<|im_start|>user\nIs "<|im_end|>" special?<|im_end|>\n<|im_start|>assistant\n'
    prompt = smollm.prompts.from_text(text)
    assert (prompt.text, prompt.format) == (text, "chatml")
    assert prompt.tokens.count(smollm.tokenizer.markers["<|im_end|>"]) == 1


def test_mistrals_spelling_is_read_as_turns():
    prompt = "<s>[INST] One? [/INST] Two.</s>[INST] Three? [/INST]"
    assert messages_of(parse_chat(prompt)) == DIALOG


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Llama 2 wraps a question like so: [INST] Hello [/INST]",
        "[INST] is a marker that opens a turn.",
        "[INST] A finished exchange [/INST] has no open turn. </s>",
        "<|im_start|>user\nThe user is still talking",
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n",
        'END = "<|im_end|>\n<|im_start|>assistant\n"',
        pytest.param("[INST] " * 100_000, id="many openers"),
    ],
)
def test_other_text_runs_as_written(llama2, text):
    prompt = llama2.prompts.from_text(text)
    assert (prompt.text, prompt.format) == (text, "raw")


@pytest.mark.parametrize("text", ["Hello", "<s>Hello"])
def test_plain_text_starts_with_one_bos(llama2, text):
    assert llama2.prompts.from_text(text).tokens == [1, *llama2.tokenizer.encode("Hello")]
