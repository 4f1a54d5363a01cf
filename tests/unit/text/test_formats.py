"""Prompts that a client has rendered itself. The cases are the output of Continue's templates."""

import argparse
import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_serve.text.chat.foreign_formats import parse_chat
from llama_serve.text.chat.infill_formats import parse_infill
from llama_serve.text.chat.messages import Message
from llama_serve.text.chat.template import builtin_template
from llama_serve.text.load import read_model_text
from tests.fuzz.effort import effort
from tests.support import text_folders
from tests.support.text_folders import chat_prompt

LINES = (Path(__file__).parent / "cases" / "prompt_formats.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]
NAMES = list(dict.fromkeys(case["format"] for case in CASES))
DIALOG = [Message("user", "One?"), Message("assistant", "Two."), Message("user", "Three?")]


def messages_of(conversation):
    """Without the empty turn that only invites the reply."""
    messages = [turn.message for turn in conversation.turns]
    return messages if messages[-1].content else messages[:-1]


def cases(name, lossy):
    """Each case, with its messages. A twice-templated prompt is lossy in a way of its own."""
    for case in CASES:
        reason = case.get("lossy", "")
        kind = "twice" if "itself a prompt" in reason else bool(reason)
        if (case["format"], kind) == (name, lossy):
            yield case, [Message(**message) for message in case["messages"]]


@pytest.mark.parametrize("name", NAMES)
def test_continues_prompts_parse_back(name):
    assert len(NAMES) == 17
    for case, messages in cases(name, lossy=False):
        conversation = parse_chat(case["prompt"])
        assert conversation.format == name
        assert "".join(t.opener + t.message.content for t in conversation.turns) == case["prompt"]
        assert messages_of(conversation) == messages


@pytest.mark.parametrize("name", NAMES)
def test_a_lossy_prompt_keeps_every_text_that_it_holds_and_its_open_turn(name):
    for case, messages in cases(name, lossy=True):
        conversation = parse_chat(case["prompt"])
        assert conversation.format == name or "equals llama2" in case["lossy"]
        read = messages_of(conversation)
        assert read[-1].role == messages[-1].role
        assert read[-1].content.strip().endswith(messages[-1].content.strip())
        for message in messages:
            if (text := message.content.strip()) in case["prompt"]:
                roles = [turn.role for turn in read if text in turn.content]
                assert roles == [message.role] or (message.role, roles) == ("system", ["user"])


@pytest.mark.parametrize("name", NAMES)
def test_a_twice_templated_edit_is_unwrapped(name):
    [(case, _)] = cases(name, lossy="twice")
    *rules, request, prefill = messages_of(parse_chat(case["prompt"]))
    kept = [] if "dropped" in case["lossy"] else ["Prefer short names."]
    assert [message.content for message in rules] == kept
    assert request == Message("user", "Rename total to n.")
    end = {"codestral": "\n\n", "codellama-70b": ""}.get(name, "\n")  # they add one, and trim
    assert prefill == Message("assistant", "Done:\n```c" + end)


def pour(name, messages):
    """Write any conversation as Continue would, with the strings between the texts of its cases."""
    between = {}
    for case, known in cases(name, lossy=False):
        rest, role = case["prompt"], "start"
        for message in known:
            between[role, message.role], _, rest = rest.partition(message.content)
            role = message.role
        between[role, "end"] = rest
    roles = ["start", *(message.role for message in messages), "end"]
    gaps = [between.get(pair) for pair in pairwise(roles)]
    texts = [*(message.content for message in messages), ""]
    return None if None in gaps else "".join(map(str.__add__, gaps, texts))


# Pieces of every format's markers, and whitespace, but no whole boundary.
PIECES = ["a", "é🦙", " ", "\n", "\n\n", "\r\n", "### ", "<|", "|>", "<s>", "[INST]", "Answer: "]
PIECES += ["User: ", "<|im_start|>", "Source:", "``", "{{x}}"]
contents = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@pytest.mark.parametrize("name", NAMES)
@effort(60)
@given(data=st.data())
def test_any_conversation_parses_back(name, data):
    roles = ["user"]
    for _ in range(data.draw(st.integers(0, 3))):
        roles += data.draw(st.sampled_from([["user"], ["assistant", "user"]]))
    # A system message or a prefill is added if the format can carry it.
    for before, after in [(["system"], []), ([], ["assistant"])]:
        longer = before + roles + after
        if data.draw(st.booleans()) and pour(name, [Message(role, "") for role in longer]):
            roles = longer
    # Only a user's text may start with whitespace: elsewhere that is another spelling's.
    leads = ["" if role == "user" else "x" for role in roles]
    messages = [
        Message(role, f"{lead}{data.draw(contents)}x{data.draw(contents)}")
        for role, lead in zip(roles, leads, strict=True)
    ]
    conversation = parse_chat(pour(name, messages))
    if conversation:
        assert messages_of(conversation) == messages
    else:  # only for a prefill that could as well be the rest of a page
        after_prose = (name, roles[0]) == ("alpaca", "system")
        assert after_prose or name in ("granite", "neural-chat", "phind")
        assert roles[-1] == "assistant"
        assert re.search(r"\n### |\n\r?\n\S" if after_prose else "\n### ", messages[-1].content)


@pytest.mark.parametrize("name", ["alpaca", "granite", "neural-chat", "phind"])
@pytest.mark.parametrize("system", [[], [Message("system", "Be brief.")]])
@pytest.mark.parametrize(
    "prefill",
    [
        "## Plan\nFirst,",
        "Here:\n\n```python\nimport os\n\n# Paths\n",
        "Here:\n```md\n# Use\n\n```sh\n# as root\nmake\n```\n\n## Licence\n",
    ],
)
def test_a_prefill_may_open_with_a_heading_and_hold_anything_in_its_fence(name, system, prefill):
    messages = [*system, *DIALOG, Message("assistant", prefill)]
    assert messages_of(parse_chat(pour(name, messages))) == messages


def test_a_foreign_prompt_gives_the_ids_of_its_messages(any_model):
    # A prompt in SmolLM2's own format is left as it is, without the default system message.
    own_format = "chatml" if "<|im_end|>" in any_model.tokenizer.markers else None
    for case in CASES:
        if "lossy" in case or case["format"] == own_format:
            continue
        messages = [Message(**message) for message in case["messages"]]
        prompt = any_model.prompts.from_text(case["prompt"])
        assert prompt.tokens == chat_prompt(any_model.prompts, messages).tokens
        assert prompt.format == case["format"]


texts = st.text("ab \n[]/<>|s", min_size=1).map(str.strip).filter(bool)


@pytest.mark.parametrize("name", ["smollm", "llama2", "llama3"])
def test_canonical_prompts_parse_back(request, name):
    template = request.getfixturevalue(name).prompts.template

    @effort(100)
    @given(system=texts, turns=st.lists(texts, min_size=1, max_size=5).filter(lambda t: len(t) % 2))
    def check(system, turns):
        messages = [Message("system", system)]
        messages += [Message(("user", "assistant")[i % 2], text) for i, text in enumerate(turns)]
        assert messages_of(parse_chat(template.render(messages, str))) == messages

    check()


@pytest.mark.parametrize("system", [[], [Message("system", "Be brief.")]])
@pytest.mark.parametrize("dialog", [DIALOG[:1], DIALOG])
@pytest.mark.parametrize("prefill", [[], [Message("assistant", "Four:\n")]])
def test_a_rendered_prompt_comes_out_unchanged(any_model, system, dialog, prefill):
    rendered = chat_prompt(any_model.prompts, system + dialog + prefill)
    again = any_model.prompts.from_text(rendered.text)
    assert (again.text, again.tokens) == (rendered.text, rendered.tokens)


def test_what_a_template_adds_to_the_system_turn_is_not_added_twice(tmp_path):
    add_date = (
        "{% set system = {'role': 'system', 'content': 'It is May. ' + messages[0].content} %}"
        "{% set messages = [system] + messages[1:] %}"
    )
    files = {
        "tokenizer.model": text_folders.tiktoken_model(),
        "chat_template.jinja": add_date + builtin_template("llama3"),
    }
    prompts = read_model_text(text_folders.write_folder(tmp_path, files)).prompts
    rendered = chat_prompt(prompts, [Message("system", "Be brief."), *DIALOG])
    assert rendered.text.count("It is May.") == 1
    assert prompts.from_text(rendered.text).tokens == rendered.tokens


def test_a_reply_that_the_template_begins_is_not_begun_twice():
    template = builtin_template("chatml") + '{{ "<think>\\n" if add_generation_prompt }}'
    prompts = read_model_text(text_folders.smollm_folder(), chat_template=template).prompts
    rendered = chat_prompt(prompts, DIALOG)
    assert rendered.text.endswith("assistant\n<think>\n")
    assert prompts.from_text(rendered.text).tokens == rendered.tokens


@pytest.mark.parametrize("name", ["chatml", "gemma", "llama2", "llama3", "zephyr"])
def test_continues_spelling_of_the_models_own_format_becomes_the_templates(name):
    prompts = read_model_text(text_folders.smollm_folder(), chat_template=name).prompts
    for case, messages in cases(name, lossy=False):
        rendered = chat_prompt(prompts, messages).text
        # An <s> that the client left out is added as an id, for a model that has one.
        assert prompts.from_text(case["prompt"]).text in (rendered, rendered.removeprefix("<s>"))
        assert prompts.from_text(rendered).text == rendered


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
        "Question: What is 2 + 2?\nAnswer:",
        "An exam.\n\nQuestion:\nWhat is 2 + 2?\n\nAnswer:\n",
        "Question:\nWhich one has no answer yet?",
        "The log said:\n\nHuman: hello\n\nAssistant:",
        "Notes\n\n### Response:\nNone so far.",
        "# A data set\n\n### Instruction:\nAdd them.\n\n### Response:\n4\n\n## Licence\n",
        "Notes on the dataset.\n\nEach row looks so:\n\n### Instruction:\nAdd.\n\n"
        "### Response:\n2\n\n## Training\n\nWe trained for",
        "A row:\n\n### Instruction:\nAdd.\n\n### Response:\n2\n\nWe trained for",
        "### Instruction:\nAdd.\n\n### Response:\n2\n\n## Training\n```sh\n",
        "Question:\nHow do I install?\n\nAnswer:\nRun pip.\n\n## License\n\nThis project is",
        "Question:\nHow?\n\nAnswer:\n```sh\npip install\n```\n\n## License\n",
        "### User:\nHi\n### Assistant:\nHello\n\n## What went wrong\n",
        "Use this:\n```\nTask\n\n### Instruction:\nAdd them.\n\n### Response:\n",
        'PROMPT = """A task.\n\n### Instruction:\n{task}\n\n### Response:\n"""\n',
        "<|user|>\nPhi-3 ends its turns otherwise<|end|>\n<|assistant|>\n",
        pytest.param("[INST] " * 100_000, id="many openers"),
        pytest.param("\n\n### Instruction:\n" * 20_000, id="many headings"),
    ],
)
def test_other_text_runs_as_written(llama2, text):
    prompt = llama2.prompts.from_text(text)
    assert (prompt.text, prompt.format) == (text, "raw")


def test_no_beginning_of_a_real_document_or_source_file_is_taken_for_a_format():
    root = Path(__file__).parents[3]
    paths = [Path(argparse.__file__), *root.glob("*.md"), *root.glob("docs/*.md")]
    paths += [*root.glob("llama_serve/text/**/*.jinja"), *root.glob("llama_serve/text/**/*.py")]
    for path in paths:  # many of them quote the markers
        text = path.read_text(encoding="utf-8")[:12_000]
        for end in range(len(text), 0, -101):
            assert not parse_chat(text[:end]) and not parse_infill(text[:end]), (path, end)


@pytest.mark.parametrize("text", ["Hello", "<s>Hello"])
def test_plain_text_starts_with_one_bos(llama2, text):
    assert llama2.prompts.from_text(text).tokens == [1, *llama2.tokenizer.encode("Hello")]
